"""The KL520 NPU."""
