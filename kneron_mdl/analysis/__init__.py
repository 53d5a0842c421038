"""Describing, checking, comparing and measuring compiled models."""
