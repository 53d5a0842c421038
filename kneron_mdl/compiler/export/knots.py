"""A model's CPU knots as ONNX nodes."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.compiler._onnx import model_proto, node_proto, onnx
from kneron_mdl.compiler.export.float_graph import Writer
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.cpu_ops import KnotOperator
from kneron_mdl.cpu_ops.views import AxisMap
from kneron_mdl.graph import Operator, Value


def write_knot(writer: Writer, name: str, form: KnotOperator, inputs: Sequence[str]) -> list[str]:
    """Add the knot's nodes, and return its float results. All tensors have the NPU's shapes."""
    if form.domain:
        raise UnsupportedError(f"{name} ({form.op_type}) is a custom routine, which ONNX lacks")
    viewed = [_from_npu(writer, x, view) for x, view in zip(inputs, form.input_views, strict=True)]
    values = {x: Value(view.shape) for x, view in zip(viewed, form.input_views, strict=True)}
    operands = []
    for operand in form.operands:
        if isinstance(operand, np.ndarray):
            operands.append(writer.constant(operand))
            values[operands[-1]] = Value(
                operand.shape, "float32" if operand.dtype.kind == "f" else operand.dtype.name
            )
        else:
            operands.append("" if operand is None else viewed[operand])
    results = tuple(f"{name}/result_{index}" for index in range(len(form.output_views)))
    node = node_proto(
        Operator(f"{name}/{form.op_type}", tuple(operands), results, form.op_type, form.attributes)
    )
    alone = model_proto([node], values, dict.fromkeys(results), {}, {"": form.opset})
    if form.opset != writer.opsets[""]:
        alone = onnx.version_converter.convert_version(alone, writer.opsets[""])
    inferred = onnx.shape_inference.infer_shapes(alone).graph
    for own in inferred.node:  # the converter numbers the values it adds from 0 each time
        for names in (own.input, own.output):
            names[:] = [x if x in (*values, *results, "") else f"{name}/{x}" for x in names]
    writer.nodes += inferred.node
    return [
        _to_npu(writer, result, view)
        for result, view in zip(inferred.output, form.output_views, strict=True)
    ]


def _from_npu(writer: Writer, x: str, view: AxisMap) -> str:
    if list(view.axes) != sorted(view.axes):
        x = writer.node("Transpose", x, perm=view.axes)
    elif view.shape == view.npu_shape:
        return x
    return writer.node("Reshape", x, np.array(view.shape, np.int64))


def _to_npu(writer: Writer, result: onnx.ValueInfoProto, view: AxisMap) -> str:
    x, described = result.name, result.type.tensor_type
    if described.elem_type != onnx.TensorProto.FLOAT:
        x = writer.node("Cast", x, to=onnx.TensorProto.FLOAT)
    transposed = [view.npu_shape[axis] for axis in view.axes]
    if [size.dim_value for size in described.shape.dim] != transposed:
        x = writer.node("Reshape", x, np.array(transposed, np.int64))
    if list(view.axes) != sorted(view.axes):
        x = writer.node("Transpose", x, perm=np.argsort(view.axes).tolist())
    return x
