"""What each layer means: the plain, slow evaluation that the fast engines must equal."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph.arithmetic import TIES_UP, Shift, Shifts, rnd, sat8, sat16
from kneron_mdl.graph.graph import Graph
from kneron_mdl.graph.layers import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    FloatFinish,
    Layer,
    MaxPool,
    Multiplier,
    Operator,
    Pads,
    Pass,
    Slice,
)

RunOperator = Callable[[Operator, list[np.ndarray | None]], Sequence[np.ndarray]]


def evaluate(
    graph: Graph, inputs: Sequence[np.ndarray], run_operator: RunOperator | None = None
) -> dict[str, np.ndarray]:
    """Every value of the graph, by name, for a batch of inputs."""
    arrays = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    for layer in graph.layers:
        if isinstance(layer, Operator) and run_operator:
            results = run_operator(layer, [arrays.get(name) for name in layer.inputs])
            arrays.update(zip(layer.outputs, results, strict=False))
        else:
            arrays[layer.outputs[0]] = evaluate_layer(layer, [arrays[n] for n in layer.inputs])
    return arrays


def evaluate_layer(layer: Layer, operands: Sequence[np.ndarray]) -> np.ndarray:
    if isinstance(layer, Conv | Dense | Add | Pass):
        if isinstance(layer.finish, FixedFinish):
            return finish_fixed(layer.finish, accumulate(layer.finish, block_sums(layer, operands)))
        return finish_float(layer.finish, sum(block_sums(layer, operands), np.zeros(())))
    x = operands[0]
    if isinstance(layer, MaxPool):
        lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        padded = pad(x, layer.pads, 0 if layer.zero_padding else lowest)
        return windows(padded, layer.kernel, layer.strides).max(axis=(-2, -1))
    if isinstance(layer, Concat):
        return np.concatenate(operands, axis=1)
    if isinstance(layer, Slice):
        return x[:, layer.start : layer.stop]
    raise UnsupportedError(f"layer {layer.name} runs on a CPU, and no routine for it was given")


def pad(x: np.ndarray, pads: Pads, fill: float = 0) -> np.ndarray:
    """Pad the last two axes, or crop them where a pad is negative."""
    top, left, bottom, right = (max(amount, 0) for amount in pads)
    rows, columns = x.shape[-2:]
    padded = np.full((*x.shape[:-2], top + rows + bottom, left + columns + right), fill, x.dtype)
    padded[..., top : top + rows, left : left + columns] = x
    top, left, bottom, right = (max(-amount, 0) for amount in pads)
    return padded[..., top : padded.shape[-2] - bottom, left : padded.shape[-1] - right]


def windows(x: np.ndarray, kernel: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A view with the two axes of each window added at the end."""
    every = sliding_window_view(x, tuple(kernel), axis=(-2, -1))  # type: ignore[call-overload]
    return every[..., :: strides[0], :: strides[1], :, :]


def block_sums(
    layer: Conv | Dense | Add | Pass, operands: Sequence[np.ndarray]
) -> Iterator[np.ndarray]:
    """The sums of each block in turn, as float64, which holds integer sums exactly."""
    x = operands[0].astype(np.float64)
    step = 256 if operands[0].dtype == np.int8 else 1
    if isinstance(layer, Conv):
        yield from _conv_sums(layer, x)
    elif isinstance(layer, Dense):
        flat = x.reshape(len(x), -1)
        parts = np.zeros(flat.shape[1], np.int32) if layer.parts is None else layer.parts
        members = (parts == part for part in range(layer.part_count))
        yield np.stack([flat[:, m] @ layer.weights[:, m].T for m in members], axis=2)[..., None]
    elif isinstance(layer, Add):
        yield step * (sat8(x + operands[1]) if layer.saturate else x + operands[1])
    else:
        yield step * x


def _conv_sums(layer: Conv, x: np.ndarray) -> Iterator[np.ndarray]:
    channels, group_inputs, *kernel = layer.weights.shape
    taps = windows(pad(x, layer.pads), kernel, layer.strides)
    batch, _, rows, columns = taps.shape[:4]
    taps = taps.reshape(batch, layer.groups, group_inputs, *taps.shape[2:])
    weights = layer.weights.reshape(layer.groups, -1, group_inputs, *kernel).astype(np.float64)
    passes = np.zeros(kernel, np.int32) if layer.passes is None else layer.passes
    block = layer.block_channels or group_inputs
    for number in range(passes.max() + 1):
        ky, kx = np.nonzero(passes == number)
        for first in range(0, group_inputs, block):
            chosen = slice(first, first + block)
            w = weights[:, :, chosen][..., ky, kx].reshape(*weights.shape[:2], -1)
            patches = np.moveaxis(taps[:, :, chosen][..., ky, kx], -1, 3)
            sums = w @ patches.reshape(batch, layer.groups, -1, rows * columns)
            yield sums.reshape(batch, channels, rows, columns)


def _each(per_channel: np.ndarray) -> np.ndarray:
    wide = np.float64 if per_channel.dtype.kind == "f" else np.int64
    return per_channel.astype(wide)[:, None, None]


def _multiply(v: np.ndarray, by: Multiplier, shift: Shift) -> np.ndarray:
    return sat16(shift(v * _each(by.factor), _each(by.shift)))


def accumulate(
    finish: FixedFinish,
    sums: Iterable[np.ndarray],
    shifts: Shifts = TIES_UP,
    start: np.ndarray | int = 0,
) -> np.ndarray:
    """The running int16 total after the last block, as int64."""
    total = np.asarray(start, np.int64)
    for block in sums:
        total = sat16(total + shifts.block(block.astype(np.int64), _each(finish.sum_shift)))
    return total


def finish_fixed(finish: FixedFinish, v: np.ndarray, shifts: Shifts = TIES_UP) -> np.ndarray:
    """Every step after `accumulate`."""
    v = sat16(v << _each(finish.sum_gain))
    v = sat16(rnd(v + _each(finish.bias), _each(finish.bias_shift)))
    if finish.scale:
        v = _multiply(v, finish.scale, shifts.scale)
    if finish.slope:
        v = np.where(v < 0, _multiply(v, finish.slope, shifts.slope), v)
    v = _limit(v, finish)
    if finish.gain is not None:
        v = sat16(v << _each(finish.gain))
    if finish.global_sum:
        total = shifts.total(v.sum(axis=(-2, -1), keepdims=True), _each(finish.global_sum.shift))
        v = _multiply(total, finish.global_sum.multiplier, shifts.average)
    return v.astype(np.int16) if finish.bits == 16 else sat8(shifts.store(v, 8)).astype(np.int8)


def finish_float(finish: FloatFinish, v: np.ndarray) -> np.ndarray:
    if finish.scale is not None:
        v = v * _each(finish.scale)
    if finish.bias is not None:
        v = v + _each(finish.bias)
    if finish.slope is not None:
        v = np.where(v < 0, v * _each(finish.slope), v)
    v = _limit(v, finish)
    if finish.global_average:
        v = v.mean(axis=(-2, -1), keepdims=True)
    return v.astype(np.float32)


def _limit(v: np.ndarray, finish: FixedFinish | FloatFinish) -> np.ndarray:
    if finish.low is not None:
        v = np.maximum(v, _each(finish.low))
    return v if finish.high is None else np.minimum(v, _each(finish.high))
