"""The KL720 NPU."""
