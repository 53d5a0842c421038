"""A compiled model as an ONNX model with float inputs and outputs."""

from collections.abc import Iterable, Sequence

import numpy as np

from kneron_mdl import cpu_ops, dram_formats, npu_sim
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import INPUT_RADIX, model_proto, node_proto, onnx
from kneron_mdl.compiler.export.dequantize import dequantize, tensor_factor
from kneron_mdl.compiler.export.exact import EXACT_NODES, without_bit_0
from kneron_mdl.compiler.export.float_graph import DEFAULT_OPSET, Writer
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.cpu_ops import KnotOperator
from kneron_mdl.cpu_ops.views import AxisMap
from kneron_mdl.dram_formats.layouts import place
from kneron_mdl.graph import Operator, Value
from kneron_mdl.parser import Knot, Model, Tensor

MODES = ("float", "plain", "exact")


def export_onnx(model: Model, mode: str = "float") -> onnx.ModelProto:
    """The model's layers and knots in ONNX, with inputs and outputs as `Session.run` has them.

    "float" has dequantised weights and keeps the saturations that can occur, "plain" drops them,
    and "exact" reproduces the chip's integer arithmetic.
    """
    if mode not in MODES:
        raise InputError(f"unknown export mode {mode!r}; choose from {', '.join(MODES)}")
    graph = npu_sim.lift(model)
    if mode == "exact":
        writer = Writer(graph, EXACT_NODES)
    else:
        ports = zip((*graph.inputs, *graph.outputs), (*model.inputs, *model.outputs), strict=True)
        # A graph knows scales only along the channels of (1, C, H, W) values.
        factors = {x: tensor_factor(t) for x, t in ports if len(t.shape) != 4}
        writer = Writer(dequantize(graph, mode == "float", model.cpu_knots, factors))
    return _Exporter(model, writer, mode).run()


class _Exporter:
    def __init__(self, model: Model, writer: Writer, mode: str) -> None:
        self._model, self._writer, self._mode = model, writer, mode

    def run(self) -> onnx.ModelProto:
        model, writer = self._model, self._writer
        graph = writer.graph
        forms = [cpu_ops.knot_operator(knot, model.target) for knot in model.cpu_knots]
        writer.opsets[""] = max([DEFAULT_OPSET, *(form.opset for form in forms)])
        inputs = []
        for name, tensor in zip(graph.inputs, model.inputs, strict=True):
            writer.begin(name)
            inputs.append(f"{name}/real" if self._mode != "plain" else name)
            if self._mode != "plain":
                writer.name_result(self._stored(inputs[-1], tensor), name)
        knots = zip(model.cpu_knots, forms, strict=True)
        for layer in graph.layers:
            if isinstance(layer, Operator):
                self._knot(layer, *next(knots))
            else:
                writer.write(layer)
        outputs: list[str] = []
        for name, tensor in zip(graph.outputs, model.outputs, strict=True):
            writer.begin(name)
            real = self._real(name, tensor)
            shared = real in (*inputs, *outputs, *graph.constants)
            outputs.append(writer.node("Identity", real) if shared else real)
        exported = self._named(inputs, outputs)
        if [(tensor.layout, tensor.scale) for tensor in model.inputs] == [("4W4C8B", (1.0,))]:
            # From this, compiling it again knows what the pixels stand for.
            onnx.helper.set_model_props(exported, {INPUT_RADIX: str(model.inputs[0].radix[0])})
        return exported

    def _stored(self, x: str, tensor: Tensor) -> str:
        """What is left of real values once `tensor` holds them; if exact, its integers."""
        node, factor = self._writer.node, tensor_factor(tensor)
        if self._mode == "plain" or tensor.layout == "RAW_FLOAT":
            return x
        limits = np.iinfo(dram_formats.stored_dtype(tensor))
        low, high = np.array(limits.min, np.float32), np.array(limits.max, np.float32)
        if self._mode == "float" and factor.size == 1:
            return node("Clip", x, np.asarray(low / factor), np.asarray(high / factor))
        if self._mode == "float":
            return node("Min", node("Max", x, low / factor), high / factor)
        x = node("Round", node("Clip", node("Mul", x, factor), low, high))
        has_no_bit_0 = place(tensor, self._model.target).even_only
        return without_bit_0(self._writer, x) if has_no_bit_0 else x

    def _real(self, x: str, tensor: Tensor) -> str:
        exact = self._mode == "exact" and tensor.layout != "RAW_FLOAT"
        return self._writer.node("Div", x, tensor_factor(tensor)) if exact else x

    def _knot(self, layer: Operator, knot: Knot, form: cpu_ops.KnotOperator) -> None:
        writer, inputs = self._writer, list(layer.inputs)
        writer.begin(layer.name)
        if not form.moves_bytes:
            inputs = list(map(self._real, inputs, knot.inputs))
        results = _write_knot(writer, layer.name, form, inputs)
        for result, tensor, name in zip(results, knot.outputs, layer.outputs, strict=True):
            writer.name_result(result if form.moves_bytes else self._stored(result, tensor), name)

    def _named(self, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.ModelProto:
        """The model, with the file's names for its inputs and outputs where it has any."""
        writer, names = self._writer, Names()
        renamed: dict[str, str] = {}
        sides: list[dict[str, Value]] = [{}, {}]
        ports = ((inputs, self._model.inputs, "input"), (outputs, self._model.outputs, "output"))
        for side, (inner, tensors, role) in zip(sides, ports, strict=True):
            for index, (name, tensor) in enumerate(zip(inner, tensors, strict=True)):
                renamed[name] = names.fresh(tensor.name or f"{role}_{index}")
                side[renamed[name]] = Value(tensor.shape)
        _rename(writer.nodes, renamed, names)
        constants = {
            name: array.astype(np.float32) for name, array in writer.graph.constants.items()
        }
        constants = {
            renamed[n]: a for n, a in (constants | writer.constants).items() if n in renamed
        }
        return model_proto(writer.nodes, sides[0], sides[1], constants, writer.opsets)


def _rename(nodes: Iterable[onnx.NodeProto], renamed: dict[str, str], names: Names) -> None:
    """Apply `renamed`, adding to it a name for every other value that does not clash with those."""

    def new(name: str) -> str:
        if name and name not in renamed:
            renamed[name] = names.fresh(name)
        return renamed.get(name, name)

    for node in nodes:
        node.input[:], node.output[:] = map(new, list(node.input)), map(new, list(node.output))
        for attribute in node.attribute:
            _rename(attribute.g.node, renamed, names)
            for port in (*attribute.g.input, *attribute.g.output):
                port.name = new(port.name)


def _write_knot(writer: Writer, name: str, form: KnotOperator, inputs: Sequence[str]) -> list[str]:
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
