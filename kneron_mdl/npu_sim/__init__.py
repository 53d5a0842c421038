"""The NPU simulator."""
