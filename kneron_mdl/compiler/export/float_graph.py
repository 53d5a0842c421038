"""A float `Graph` as a standard ONNX model."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import model_proto, node_proto, onnx
from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.support import is_upsample
from kneron_mdl.compiler.weights import own_finish, with_scale_folded
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FloatFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    PadChannels,
    Pass,
    Rearrange,
    Resample,
    Slice,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import Pads

DEFAULT_OPSET = 13

# Each routine adds a layer's nodes to a `Writer`, and returns the name of their result.
FLOAT_NODES: LayerTable[str] = LayerTable("the ONNX exporter")


def to_onnx(graph: Graph, outputs: Iterable[str] | None = None) -> onnx.ModelProto:
    """The ONNX form of a float graph. `outputs` may name any of its values."""
    writer = Writer(graph)
    for layer in graph.layers:
        writer.write(layer)
    return writer.model(graph.outputs if outputs is None else outputs)


class Writer:
    """Collects the nodes of one layer after another. They are valid from opset 11 on."""

    def __init__(self, graph: Graph, routines: LayerTable[str] = FLOAT_NODES) -> None:
        self.graph, self._routines = graph, routines
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.opsets: dict[str, int] = {}
        self._names = Names.beside(graph)
        self._node_names = Names()
        self._layer = ""

    def model(self, outputs: Iterable[str]) -> onnx.ModelProto:
        """The nodes so far as a model with these outputs."""
        values = self.graph.values
        results = {name: values[name] for name in outputs}
        wanted = {*results, *(name for layer in self.graph.layers for name in layer.inputs)}
        kept = {name: array for name, array in self.graph.constants.items() if name in wanted}
        inputs = {name: values[name] for name in self.graph.inputs}
        opsets = {"": DEFAULT_OPSET, **self.opsets}
        return model_proto(self.nodes, inputs, results, {**kept, **self.constants}, opsets)

    def node(self, op_type: str, *operands: str | np.ndarray, **attributes: Any) -> str:
        """Add a node to the current layer and return its result. Arrays become constants."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        result = self._names.fresh(f"{self._layer}/{op_type}")
        name = self._node_names.fresh(self._layer)
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [result], name, **attributes))
        return result

    def begin(self, name: str) -> None:
        """Name the nodes that follow after this layer or value."""
        self._layer = name

    def name_result(self, result: str, name: str) -> None:
        """Give a value that nothing reads yet its name in the graph."""
        if not self.nodes or self.nodes[-1].output != [result]:
            self.node("Identity", result)
        self.nodes[-1].output[0] = name

    def write(self, layer: Layer) -> None:
        """Add the nodes of a layer."""
        self.begin(layer.name)
        if isinstance(layer, Operator) and not is_upsample(layer):
            self.opsets[layer.domain] = max(layer.opset, self.opsets.get(layer.domain, 1))
            self.nodes.append(node_proto(layer))
            self.nodes[-1].name = self._node_names.fresh(layer.name)
            return
        first = len(self.nodes)
        result = self._routines(layer, self)
        if len(self.nodes) == first:
            self.node("Identity", result)
        self.nodes[-1].output[0] = layer.outputs[0]

    def constant(self, array: np.ndarray) -> str:
        """Add an array to the model, floats as float32, and return its name."""
        name = self._names.fresh(f"{self._layer}/constant")
        self.constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name


def _parameters(layer: Conv | Dense) -> list[np.ndarray]:
    """The weights with the scale folded in, and the bias if there is one."""
    finish, weights = own_finish(layer), with_scale_folded(layer).weights
    return [weights] if finish.bias is None else [weights, finish.bias]


@FLOAT_NODES.register(Conv)
def _conv(layer: Conv, writer: Writer) -> str:
    x, pads = _pad(writer, layer.inputs[0], layer.pads, True, 0)
    window = {"kernel_shape": layer.weights.shape[2:], "strides": layer.strides, "pads": pads}
    x = writer.node("Conv", x, *_parameters(layer), group=layer.groups, **window)
    return _activate(writer, own_finish(layer), x)


@FLOAT_NODES.register(Dense)
def _dense(layer: Dense, writer: Writer) -> str:
    x = writer.node("Gemm", writer.node("Flatten", layer.inputs[0]), *_parameters(layer), transB=1)
    return _activate(writer, own_finish(layer), writer.node("Reshape", x, int64s(0, -1, 1, 1)))


@FLOAT_NODES.register(Add)
def _add(layer: Add, writer: Writer) -> str:
    return write_finish(writer, own_finish(layer), writer.node("Add", *layer.inputs))


@FLOAT_NODES.register(Pass)
def _pass(layer: Pass, writer: Writer) -> str:
    return write_finish(writer, own_finish(layer), layer.inputs[0])


@FLOAT_NODES.register(MaxPool)
def _max_pool(layer: MaxPool, writer: Writer) -> str:
    inside = not layer.zero_padding and max(layer.pads) < min(layer.kernel)
    fill = 0 if layer.zero_padding else -np.inf
    x, pads = _pad(writer, layer.inputs[0], layer.pads, inside, fill)
    if layer.zero_padding and max(layer.pads) > 0:
        # Or older ONNX Runtimes fold the zeros into the pool, which ignores them.
        x = writer.node("Max", x, np.array(-np.inf, np.float32))
    return writer.node("MaxPool", x, kernel_shape=layer.kernel, strides=layer.strides, pads=pads)


@FLOAT_NODES.register(Concat)
def _concat(layer: Concat, writer: Writer) -> str:
    return writer.node("Concat", *layer.inputs, axis=1)


@FLOAT_NODES.register(Slice)
def _slice(layer: Slice, writer: Writer) -> str:
    return writer.node("Slice", layer.inputs[0], int64s(layer.start), int64s(layer.stop), int64s(1))


@FLOAT_NODES.register(Curve)
def _curve(layer: Curve, writer: Writer) -> str:
    known: dict[str, str | np.ndarray] = {
        **layer.constants,
        layer.argument: layer.inputs[0],
        "": "",
    }
    for step in layer.steps:
        if step.opset > DEFAULT_OPSET:
            writer.opsets[""] = max(step.opset, writer.opsets.get("", 1))
        result = writer.node(step.op_type, *(known[x] for x in step.inputs), **step.attributes)
        known[step.outputs[0]] = result
    return result


@FLOAT_NODES.register(Product)
def _product(layer: Product, writer: Writer) -> str:
    return writer.node("Mul", *layer.inputs)


@FLOAT_NODES.register(PadChannels)
def _pad_channels(layer: PadChannels, writer: Writer) -> str:
    return writer.node("Pad", layer.inputs[0], int64s(0, 0, 0, 0, 0, layer.count, 0, 0))


@FLOAT_NODES.register(Rearrange)
def _rearrange(layer: Rearrange, writer: Writer) -> str:
    indices, size = layer.indices, math.prod(writer.graph.values[layer.inputs[0]].shape)
    if np.array_equal(indices.ravel(), np.arange(size)):
        return writer.node("Reshape", layer.inputs[0], int64s(*indices.shape))
    parts: list[str | np.ndarray] = [writer.node("Reshape", x, int64s(-1)) for x in layer.inputs]
    parts += [np.zeros(1, np.float32)] if indices.min() < 0 else []  # Gather's -1 is the last one
    joined = writer.node("Concat", *parts, axis=0) if parts[1:] else parts[0]
    return writer.node("Gather", joined, indices.astype(np.int64))


@FLOAT_NODES.register(Resample)
def _resample(layer: Resample, writer: Writer) -> str:
    _, channels, *sizes = writer.graph.values[layer.inputs[0]].shape
    strides = list(map(_spacing, (layer.rows, layer.columns), sizes))
    if min(strides) > 0 and max(strides) > 1:  # as such, any target can compile it again
        ends = [(len(x) - 1) % n for x, n in zip((layer.rows, layer.columns), strides, strict=True)]
        ones = np.ones((channels, 1, 1, 1), np.float32)
        window = {"group": channels, "strides": strides, "output_padding": ends}
        return writer.node("ConvTranspose", layer.inputs[0], ones, **window)
    has_zeros = int(min(layer.rows.min(), layer.columns.min()) < 0)  # Gather's -1 is the last one
    x, _ = _pad(writer, layer.inputs[0], (0, 0, has_zeros, has_zeros), False, 0)
    x = writer.node("Gather", x, layer.columns.astype(np.int64), axis=3)
    return writer.node("Gather", x, layer.rows.astype(np.int64), axis=2)


def _spacing(picks: np.ndarray, size: int) -> int:
    """How far apart these picks put all samples of an axis, with zeros between; else 0."""
    stride = math.ceil(len(picks) / size)
    sample, phase = np.divmod(np.arange(len(picks)), stride)
    is_spaced = sample[-1] == size - 1 and np.array_equal(picks, np.where(phase, -1, sample))
    return stride if is_spaced else 0


@FLOAT_NODES.register(Operator)
def _upsample(layer: Operator, writer: Writer) -> str:
    """`Writer.write` has taken care of every other operator."""
    nothing, sizes = np.zeros(0, np.float32), int64s(*writer.graph.values[layer.outputs[0]].shape)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return writer.node("Resize", layer.inputs[0], nothing, nothing, sizes, mode="nearest", **modes)


def _pad(writer: Writer, x: str, pads: Pads, inside: bool, fill: float) -> tuple[str, Pads]:
    """The input and the pads that are left to the operator itself."""
    if not any(pads) or (inside and min(pads) >= 0):
        return x, pads
    if max(pads) > 0:
        top, left, bottom, right = (max(amount, 0) for amount in pads)
        amounts = int64s(0, 0, top, left, 0, 0, bottom, right)
        x = writer.node("Pad", x, amounts, np.array(fill, np.float32))
    if min(pads) < 0:  # some ONNX Runtimes go wrong on a negative Pad before a Conv
        starts = int64s(*(max(-amount, 0) for amount in pads[:2]))
        ends = int64s(*(amount if amount < 0 else 1 << 30 for amount in pads[2:]))
        x = writer.node("Slice", x, starts, ends, int64s(2, 3))
    return x, (0, 0, 0, 0)


def write_finish(writer: Writer, finish: FloatFinish, x: str) -> str:
    """Add the nodes of all the steps of a finish, and return their result."""
    for op_type, amounts in (("Mul", finish.scale), ("Add", finish.bias)):
        if amounts is not None:
            x = writer.node(op_type, x, amounts[:, None, None])
    return _activate(writer, finish, x)


def _activate(writer: Writer, finish: FloatFinish, x: str) -> str:
    node, low, high = writer.node, finish.low, finish.high
    if finish.slope is not None and _is_uniform(finish.slope):
        x = node("LeakyRelu", x, alpha=float(finish.slope[0]))
    elif finish.slope is not None:
        x = node("PRelu", x, finish.slope[:, None, None])
    if low is not None and high is not None and _is_uniform(low) and _is_uniform(high):
        x = node("Clip", x, np.array(low[0], np.float32), np.array(high[0], np.float32))
    else:
        if low is not None:
            x = node("Max", x, low[:, None, None]) if low.any() else node("Relu", x)
        if high is not None:
            x = node("Min", x, high[:, None, None])
    return node("GlobalAveragePool", x) if finish.global_average else x


def _is_uniform(array: np.ndarray) -> bool:
    return bool((array == array[0]).all())


def int64s(*numbers: int) -> np.ndarray:
    """A constant of the type that ONNX has for shapes and axes."""
    return np.array(numbers, np.int64)
