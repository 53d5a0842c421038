"""From a `Graph` to ONNX."""

from kneron_mdl.compiler.export.float_graph import to_onnx

__all__ = ["to_onnx"]
