"""The chips that we compile for."""
