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
    PadChannels,
    Pass,
    Rearrange,
    Resample,
    Slice,
    SummingLayer,
    Value,
)
from kneron_mdl.graph.dispatch import LayerTable

MAX_ELEMENTS = 1 << 27  # in one tensor, padding included
MAX_BYTES = (1 << 31) - 1  # of all tensors that an engine holds
MAX_FACTOR = 1 << 23  # with the lowest shift, a product then still fits into 64 bits
LOWEST_SHIFT, HIGHEST_SHIFT = -24, 62
MAX_ADD_FACTOR = 256  # float32 then holds the sum of two int16
_WIDTHS = {False: (16, 24), True: (16,)}  # by whether a finish has a global sum


Requirements = Iterator[tuple[object, str]]  # what must hold, and how to say it
_requirements: LayerTable[Requirements] = LayerTable("the fast engine")


def has_kernel(layer: Layer, graph: Graph) -> bool:
    """Whether the fast engines compute such a layer themselves."""
    finish = getattr(layer, "finish", None)
    if isinstance(finish, FixedFinish) and (finish.width not in _WIDTHS[finish.pools]):
        return False
    if type(layer) is Add and layer.factors is not None:
        return _within([layer.factors], -MAX_ADD_FACTOR, MAX_ADD_FACTOR)
    if type(layer) in (Rearrange, Resample, PadChannels):  # they also move floats, of any rank
        return all(_is_integer_tensor(graph.values.get(name)) for name in layer.inputs)
    return layer in _requirements


def _is_integer_tensor(value: Value | None) -> bool:
    return bool(
        value and value.dtype in ("int8", "int16") and len(value.shape) == 4 and value.shape[0] == 1
    )


def stored_shape(value: Value) -> tuple[int, ...]:
    """A value's channels, rows and columns. A rearranged one of another form is all channels."""
    return value.shape[1:] if _is_integer_tensor(value) else (math.prod(value.shape), 1, 1)


def check_graph(graph: Graph) -> None:
    """Raise unless the layers that have kernels are fixed point, and all sizes agree."""
    known = {*graph.inputs, *graph.constants}
    for name, array in graph.constants.items():
        value = graph.values[name]
        if (array.shape, array.dtype.name) != (value.shape, value.dtype):
            raise InputError(f"constant {name}: its array is not {value}")
    for layer in graph.layers:
        for holds, what in _all_requirements(graph, layer, known):
            if not holds:
                raise InputError(f"layer {layer.name}: expected {what}")
        known.update(layer.outputs)
    for name in graph.outputs:
        if name not in known:
            raise InputError(f"no layer makes the output {name!r}")


def check_memory(size: int) -> None:
    """Raise if an engine would hold too many bytes of tensors."""
    if size > MAX_BYTES:
        raise UnsupportedError(f"the graph's tensors need more than the limit of {MAX_BYTES} bytes")


def _checked_value(graph: Graph, name: str) -> Value:
    value = graph.values[name]
    if not _is_integer_tensor(value):
        raise UnsupportedError(
            f"value {name}: the fast engines take int8 or int16 (1, C, H, W), "
            f"not {value.dtype} {value.shape}"
        )
    _check_size(f"value {name}", value.shape)
    return value


def _check_size(place: str, shape: tuple[int, ...]) -> None:
    if min(shape, default=1) < 1 or math.prod(shape) > MAX_ELEMENTS:
        raise UnsupportedError(f"{place}: {shape} is outside the limit of {MAX_ELEMENTS} elements")


def _all_requirements(graph: Graph, layer: Layer, known: set[str]) -> Requirements:
    yield known.issuperset(filter(None, layer.inputs)), "inputs that are made before it"
    yield known.isdisjoint(layer.outputs), "outputs with new names"
    if not has_kernel(layer, graph):
        return
    yield len(layer.outputs) == 1, "one output"
    operands = [_checked_value(graph, name) for name in layer.inputs]
    yield from _requirements(layer, operands)
    value, inferred = graph.values[layer.outputs[0]], layer.infer(operands)
    _check_size(f"value {layer.outputs[0]}", value.shape)
    yield (value.shape, value.dtype) == (inferred.shape, inferred.dtype), f"to make {inferred}"
    if isinstance(layer, SummingLayer) and isinstance(layer.finish, FixedFinish):
        yield from _finish_requirements(layer.finish, value.shape[1])


@_requirements.register(Pass, Slice, PadChannels)
def _one_input(layer: Layer, operands: list[Value]) -> Requirements:
    yield len(operands) == 1, "one input"


@_requirements.register(Concat, Rearrange)
def _like_inputs(layer: Layer, operands: list[Value]) -> Requirements:
    yield len({operand.dtype for operand in operands}) == 1, "inputs of one type"


@_requirements.register(Add)
def _add(layer: Add, operands: list[Value]) -> Requirements:
    yield from _like_inputs(layer, operands)
    if (factors := layer.factors) is not None:
        per_channel = factors.shape == (2, operands[0].shape[1]) and factors.dtype.kind == "i"
        yield per_channel, "two integer factors for each channel"


@_requirements.register(Resample)
def _resample(layer: Resample, operands: list[Value]) -> Requirements:
    yield from _one_input(layer, operands)
    limits = np.iinfo(operands[0].dtype)
    yield limits.min <= layer.fill <= limits.max, f"a fill that is an {operands[0].dtype}"


@_requirements.register(MaxPool)
def _window(layer: Conv | MaxPool, operands: list[Value], outputs: int = 1) -> Requirements:
    yield from _one_input(layer, operands)
    yield 1 <= min(layer.strides) <= max(layer.strides) <= MAX_ELEMENTS, "strides from 1"
    yield min(layer.kernel) >= 1, "a window of at least one pixel"
    _, channels, rows, columns = operands[0].shape
    top, left, bottom, right = map(abs, layer.pads)
    padded = (max(channels, outputs), top + rows + bottom, left + columns + right)
    _check_size(f"layer {layer.name}", padded)


@_requirements.register(Conv)
def _conv(layer: Conv, operands: list[Value]) -> Requirements:
    yield _is_int8(layer.weights, rank=4), "int8 weights"
    yield from _window(layer, operands, len(layer.weights))
    yield layer.groups >= 1 and len(layer.weights) % layer.groups == 0, "groups of equal size"
    yield (layer.block_channels or 1) >= 1, "blocks of at least one channel"
    yield _numbers(layer.passes, layer.kernel, 1 << 16), "a pass for each tap"


@_requirements.register(Dense)
def _dense(layer: Dense, operands: list[Value]) -> Requirements:
    yield from _one_input(layer, operands)
    yield _is_int8(layer.weights, rank=2), "int8 weights"
    yield _numbers(layer.parts, layer.weights.shape[1:], layer.part_count), "a part an input"
    yield layer.part_count == 1 or layer.finish.pools, "a global sum over its parts"
    _check_size(f"layer {layer.name}", (len(layer.weights), layer.part_count))


def _is_int8(weights: np.ndarray, rank: int) -> bool:
    return weights.dtype == np.int8 and weights.ndim == rank and weights.size > 0


def _numbers(array: np.ndarray | None, shape: tuple[int, ...], count: int) -> bool:
    return array is None or (array.shape == shape and array.min() >= 0 and array.max() < count)


def _finish_requirements(finish: FixedFinish, channels: int) -> Requirements:
    gains, shifts = [finish.sum_gain], [finish.sum_shift, finish.bias_shift]
    if finish.gain is not None:
        shifts.append(-finish.gain)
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
    yield 0 <= finish.dropped_bits <= highest, f"a store shift of 0 to {highest}"
    if factors := [by.factor for by in multipliers]:
        yield _within(factors, -MAX_FACTOR, MAX_FACTOR), f"factors of at most {MAX_FACTOR}"
    yield _within(gains, 0, -lowest), f"gains of 0 to {-lowest}"


def _within(arrays: list[np.ndarray], low: int, high: int) -> bool:
    joined = np.concatenate(arrays)
    return bool(low <= joined.min() and joined.max() <= high)
