"""ONNX operators in numpy. Operands are positional, and attributes are keyword-only."""
