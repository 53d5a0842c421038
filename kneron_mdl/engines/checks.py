"""What a graph must satisfy before an engine lays out memory for it."""

import math
from collections.abc import Iterator

import numpy as np

from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    Pass,
    Value,
    infer_value,
)

MAX_ELEMENTS = 1 << 27  # in one tensor, padding included
MAX_BYTES = (1 << 31) - 1  # of all tensors that an engine holds
MAX_FACTOR = 1 << 23  # with the lowest shift, a product then still fits into 64 bits
LOWEST_SHIFT, HIGHEST_SHIFT = -24, 62


def check_graph(graph: Graph) -> None:
    """Raise unless the graph is fixed point, has no operators, and its sizes agree."""
    known: dict[str, Value] = {}
    for name in (*graph.inputs, *graph.constants):
        known[name] = _checked_value(graph, name)
    for name, array in graph.constants.items():
        if (array.shape, array.dtype.name) != (known[name].shape, known[name].dtype):
            raise InputError(f"constant {name}: its array is not {known[name]}")
    for layer in graph.layers:
        _check_layer(graph, layer, known)
    for name in graph.outputs:
        if name not in known:
            raise InputError(f"no layer makes the output {name!r}")


def check_memory(size: int) -> None:
    if size > MAX_BYTES:
        raise UnsupportedError(f"the graph's tensors need more than the limit of {MAX_BYTES} bytes")


def _checked_value(graph: Graph, name: str) -> Value:
    value = graph.values[name]
    if value.dtype not in ("int8", "int16") or len(value.shape) != 4 or value.shape[0] != 1:
        raise UnsupportedError(
            f"value {name}: the fast engines take int8 or int16 (1, C, H, W), "
            f"not {value.dtype} {value.shape}"
        )
    _check_size(f"value {name}", value.shape)
    return value


def _check_size(place: str, shape: tuple[int, ...]) -> None:
    if min(shape) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"{place}: {shape} is outside the limit of {MAX_ELEMENTS} elements")


def _check_layer(graph: Graph, layer: Layer, known: dict[str, Value]) -> None:
    if isinstance(layer, Operator):
        raise UnsupportedError(f"layer {layer.name}: {layer.op_type} does not run on the NPU")

    def expect(holds: object, what: str) -> None:
        if not holds:
            raise InputError(f"layer {layer.name}: expected {what}")

    expect(all(name in known for name in layer.inputs), "inputs that are made before it")
    expect(len(layer.inputs) == 1 or isinstance(layer, Add | Concat), "one input")
    expect(len(layer.outputs) == 1 and layer.outputs[0] not in known, "one output with a new name")
    for holds, what in _requirements(layer):
        expect(holds, what)
    operands = [known[name] for name in layer.inputs]
    value, inferred = _checked_value(graph, layer.outputs[0]), infer_value(layer, operands)
    expect((value.shape, value.dtype) == (inferred.shape, inferred.dtype), f"to make {inferred}")
    if isinstance(layer, Concat):
        expect(all(operand.dtype == value.dtype for operand in operands), "inputs of one type")
    if isinstance(layer, Conv | MaxPool):
        _, channels, rows, columns = operands[0].shape
        top, left, bottom, right = map(abs, layer.pads)
        padded = (max(channels, value.shape[1]), top + rows + bottom, left + columns + right)
        _check_size(f"layer {layer.name}", padded)
    if isinstance(layer, Dense):
        _check_size(f"layer {layer.name}", (len(layer.weights), layer.part_count))
    if isinstance(layer, Conv | Dense | Add | Pass) and isinstance(layer.finish, FixedFinish):
        for holds, what in _finish_requirements(layer.finish, value.shape[1]):
            expect(holds, what)
    known[layer.outputs[0]] = value


def _requirements(layer: Layer) -> Iterator[tuple[object, str]]:
    if isinstance(layer, Conv | Dense):
        rank = 4 if isinstance(layer, Conv) else 2
        weights = layer.weights
        yield weights.dtype == np.int8 and weights.ndim == rank and weights.size, "int8 weights"
    if isinstance(layer, Conv | MaxPool):
        yield 1 <= min(layer.strides) <= max(layer.strides) <= MAX_ELEMENTS, "strides from 1"
    if isinstance(layer, MaxPool):
        yield min(layer.kernel) >= 1, "a window of at least one pixel"
    if isinstance(layer, Conv):
        yield layer.groups >= 1 and len(layer.weights) % layer.groups == 0, "groups of equal size"
        yield (layer.block_channels or 1) >= 1, "blocks of at least one channel"
        taps = layer.weights.shape[2:]
        yield _numbers(layer.passes, taps, 1 << 16), "a pass for each tap"
    if isinstance(layer, Dense):
        yield _numbers(layer.parts, layer.weights.shape[1:], layer.part_count), "a part an input"
        summed = isinstance(layer.finish, FixedFinish) and layer.finish.global_sum
        yield layer.part_count == 1 or summed, "a global sum over its parts"


def _numbers(array: np.ndarray | None, shape: tuple[int, ...], count: int) -> bool:
    return array is None or (array.shape == shape and array.min() >= 0 and array.max() < count)


def _finish_requirements(finish: FixedFinish, channels: int) -> Iterator[tuple[object, str]]:
    gains = [finish.sum_gain] if finish.gain is None else [finish.sum_gain, finish.gain]
    shifts = [finish.sum_shift, finish.bias_shift]
    multipliers = [by for by in (finish.scale, finish.slope) if by]
    if finish.global_sum:
        shifts.append(finish.global_sum.shift)
        multipliers.append(finish.global_sum.multiplier)
    shifts += [by.shift for by in multipliers]
    limits = [limit for limit in (finish.low, finish.high) if limit is not None]
    arrays = [*gains, *shifts, *limits, finish.bias, *(by.factor for by in multipliers)]
    per_channel = all(array.shape == (channels,) and array.dtype.kind == "i" for array in arrays)
    yield per_channel, f"an integer for each of its {channels} channels in every field"
    lowest, highest = LOWEST_SHIFT, HIGHEST_SHIFT
    yield _within(shifts, lowest, highest), f"shifts of {lowest} to {highest}"
    if factors := [by.factor for by in multipliers]:
        yield _within(factors, -MAX_FACTOR, MAX_FACTOR), f"factors of at most {MAX_FACTOR}"
    yield _within(gains, 0, -lowest), f"gains of 0 to {-lowest}"


def _within(arrays: list[np.ndarray], low: int, high: int) -> bool:
    joined = np.concatenate(arrays)
    return bool(low <= joined.min() and joined.max() <= high)
