"""Shape inference, and the checks that go with it."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.graph.graph import Graph, Value
from kneron_mdl.graph.layers import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Layer,
    MaxPool,
    Pass,
    Slice,
)


def build_graph(
    inputs: Mapping[str, Value],
    layers: Iterable[Layer],
    outputs: Iterable[str],
    known: Mapping[str, Value] | None = None,
    constants: Mapping[str, np.ndarray] | None = None,
) -> Graph:
    """A graph with every value inferred. `known` gives operators' results and any quantisation."""
    known, constants = known or {}, constants or {}
    layers, outputs = tuple(layers), tuple(outputs)
    values = {name: Value(array.shape, array.dtype.name) for name, array in constants.items()}
    values.update({name: known[name] for name in constants if name in known}, **inputs)
    for layer in layers:
        for name in layer.inputs:
            if name and name not in values:
                raise InputError(f"layer {layer.name}: nothing before it makes its input {name!r}")
        for name in filter(None, layer.outputs):
            values[name] = known.get(name) or infer_value(layer, [values[n] for n in layer.inputs])
    for name in outputs:
        if name not in values:
            raise InputError(f"no layer makes the output {name!r}")
    return Graph(tuple(inputs), outputs, layers, values, constants)


def infer_value(layer: Layer, operands: Sequence[Value]) -> Value:
    """The shape and type of a layer's result."""
    shapes = [operand.shape for operand in operands]
    if not shapes or any(len(shape) != 4 for shape in shapes):
        raise InputError(f"layer {layer.name}: expected (1, C, H, W) inputs, got {shapes}")
    shape = (shapes[0][0], *_result_shape(layer, shapes))
    if min(shape) < 1:
        raise InputError(f"layer {layer.name}: an input of {shapes[0]} leaves no result")
    if not isinstance(layer, Conv | Dense | Add | Pass):
        return Value(shape, operands[0].dtype)
    if isinstance(layer.finish, FixedFinish):
        pooled, dtype = layer.finish.global_sum is not None, f"int{layer.finish.bits}"
    else:
        pooled, dtype = layer.finish.global_average, "float32"
    return Value((*shape[:2], 1, 1) if pooled else shape, dtype)


def window_count(size: int, kernel: int, stride: int, before: int, after: int) -> int:
    """How many windows fit along one axis."""
    return (size + before + after - kernel) // stride + 1


def multiply_accumulates(graph: Graph, layer: Layer) -> int:
    """The products that a layer needs for one input."""
    if isinstance(layer, Conv):
        _, rows, columns = _result_shape(layer, [graph.values[layer.inputs[0]].shape])
        return layer.weights.size * rows * columns
    return layer.weights.size if isinstance(layer, Dense) else 0


def _result_shape(layer: Layer, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    _, channels, rows, columns = shapes[0]

    def expect(holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"layer {layer.name}: expected {what}, got {list(shapes)}")

    if isinstance(layer, Conv | MaxPool):
        if isinstance(layer, Conv):
            wanted = layer.weights.shape[1] * layer.groups
            expect(channels == wanted, f"{wanted} input channels")
            channels, kernel = layer.weights.shape[0], layer.weights.shape[2:]
        else:
            kernel = layer.kernel
        top, left, bottom, right = layer.pads
        return (
            channels,
            window_count(rows, kernel[0], layer.strides[0], top, bottom),
            window_count(columns, kernel[1], layer.strides[1], left, right),
        )
    if isinstance(layer, Dense):
        expect(
            math.prod(shapes[0][1:]) == layer.weights.shape[1], f"{layer.weights.shape[1]} inputs"
        )
        return layer.weights.shape[0], 1, 1
    if isinstance(layer, Concat):
        expect(all(shape[2:] == (rows, columns) for shape in shapes), "equal rows and columns")
        return sum(shape[1] for shape in shapes), rows, columns
    if isinstance(layer, Slice):
        expect(0 <= layer.start < layer.stop <= channels, f"channels up to {layer.stop}")
        return layer.stop - layer.start, rows, columns
    if isinstance(layer, Add):
        expect(len(shapes) == 2 and shapes[0] == shapes[1], "two inputs of one shape")
    elif not isinstance(layer, Pass):
        raise InputError(f"layer {layer.name}: the shape of an operator's result must be given")
    return channels, rows, columns
