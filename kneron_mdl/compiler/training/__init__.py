"""Quantisation-aware fine-tuning, on PyTorch."""
