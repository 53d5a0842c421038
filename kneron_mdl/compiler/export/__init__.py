"""From a `Graph` or a compiled model to ONNX."""

from kneron_mdl.compiler.export.float_graph import to_onnx
from kneron_mdl.compiler.export.models import export_onnx

__all__ = ["export_onnx", "to_onnx"]
