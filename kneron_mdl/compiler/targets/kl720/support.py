"""Which layer shapes the KL720 can run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.compiler.targets.kernels import result_size
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.cpu_ops.upsampling import NEAREST, ZERO_FILL, upsampling
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    Layer,
    MaxPool,
    Operator,
    Pass,
    Resample,
    Slice,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.npu_sim.kl720 import sizes
from kneron_mdl.npu_sim.steps import Shape

MAX_SIDE = 8191  # as on the KL520; the fields hold more, but nothing larger has been seen
MAX_PAD = 28  # the field holds 31, and filling a kernel up to 3x3 takes the rest
MAX_AVERAGE = 16384
MAX_INTERLEAVING = 15  # what `s` of a view holds
STRIDES = (1, 2, 4)
_MAX_KERNEL = 63

_REASONS: LayerTable[str | None] = LayerTable("the KL720")


class Repetition(NamedTuple):
    """How an axis is resampled: each sample `factor` times, or once and then zeros; then padded."""

    factor: int
    spaced: bool
    before: int  # a negative pad crops
    after: int


def shape_refusal(layer: Layer, input_shapes: Sequence[Sequence[int]]) -> str | None:
    """Why the NPU cannot run a layer of this shape, or None if it can. Numbers play no part."""
    if layer not in _REASONS:
        return f"the NPU has no such operation as {layer.kind}"
    for shape in input_shapes:
        if len(shape) != 4 or shape[0] != 1:
            return f"the NPU takes tensors of shape (1, C, H, W), not {tuple(shape)}"
    shapes = [tuple(shape) for shape in input_shapes]
    for shape in (*(shape[1:] for shape in shapes), layer.result_shape(shapes)):
        if max(shape) > MAX_SIDE:
            return f"a tensor of {shape} exceeds {MAX_SIDE} channels, rows or columns"
    return _REASONS(layer, shapes[0][1:])


def as_resample(layer: Operator, before: Sequence[int], after: Sequence[int]) -> Layer:
    """The layer for one of the KL520's upsampling knots. Any other operator stays as it is."""
    nearest = layer.op_type == NEAREST and layer.attributes.get("mode", "nearest") == "nearest"
    if not (nearest or layer.op_type == ZERO_FILL) or len(before) != 4:
        return layer
    picks = upsampling(layer.op_type, before, after)
    return replace(picks, name=layer.name, inputs=layer.inputs[:1], outputs=layer.outputs)


def repetition(picks: np.ndarray, size: int) -> Repetition:
    """How to make these picks from an axis of this size."""
    places = np.flatnonzero(picks >= 0)
    if len(places):
        first, gap = int(places[0]), int(np.diff(places).max(initial=1))
        runs = np.unique(picks[places], return_counts=True)[1]
        factor = gap if gap > 1 else int(runs.max())
        while size == 1 and not is_repetition(factor):
            factor += 1  # all copies are alike, so more may be made and cropped
        missing = factor - int(runs[0]) if gap == 1 and len(runs) > 1 else 0
        before = first - factor * int(picks[first]) - missing
        source, phase = np.divmod(np.arange(len(picks)) - before, factor)
        real = (source >= 0) & (source < size) & ((phase == 0) | (gap == 1))
        if np.array_equal(picks, np.where(real, source, -1)):
            return Repetition(factor, gap > 1, before, len(picks) - before - factor * size)
    raise UnsupportedError("the NPU repeats or spaces rows and columns by whole ratios only")


def is_repetition(factor: int) -> bool:
    """Whether interleavings, one after another, can repeat a column this often."""
    return max(prime_factors(factor), default=1) <= MAX_INTERLEAVING


def is_stride(step: int) -> bool:
    """Whether the chip's strides, one after another, can make this step."""
    return set(prime_factors(step)) <= set(sizes.STRIDES)


def skipping(picks: np.ndarray) -> int:
    """The step of picks that take every so many samples of an axis, or else 1."""
    steps = set(np.diff(picks).tolist())
    return max(steps.pop(), 1) if len(steps) == 1 and picks.min() >= 0 else 1


def prime_factors(number: int) -> list[int]:
    """In rising order."""
    least = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [least, *prime_factors(number // least)] if least else []


@_REASONS.register(Concat, Slice, Dense)
def _no_reason(layer: Layer, shape: Shape) -> None:
    return None


@_REASONS.register(Add, Pass)
def _average_reason(layer: Add | Pass | Conv, shape: Shape) -> str | None:
    count = math.prod(layer.result_shape([(1, *shape)] * 2)[1:])
    if layer.finish.pools and count > MAX_AVERAGE:
        return f"it averages {count} values; the NPU's limit is {MAX_AVERAGE}"
    return None


@_REASONS.register(Conv)
def _conv_reason(layer: Conv, shape: Shape) -> str | None:
    if max(layer.kernel) > _MAX_KERNEL and layer.kernel != shape[1:]:
        return f"its kernel is over {_MAX_KERNEL} rows or columns"
    if max(layer.pads) > MAX_PAD:
        return f"it pads by {max(layer.pads)}; the limit is {MAX_PAD}"
    return _stride_reason(layer, shape) or _average_reason(layer, shape)


@_REASONS.register(MaxPool)
def _stride_reason(layer: Conv | MaxPool, shape: Shape) -> str | None:
    steps = zip(layer.strides, result_size(layer, shape), strict=True)
    if any(count > 1 and not is_stride(stride) for stride, count in steps):
        return f"its strides are {tuple(layer.strides)}; the NPU can do products of 2 and 3"
    return None


@_REASONS.register(Resample)
def _resample_reason(layer: Resample, shape: Shape) -> str | None:
    """Nearest resizing as the KL520's firmware does it runs at any ratio, in stretches."""
    nearest = upsampling(NEAREST, shape, (len(layer.rows), len(layer.columns)))
    if np.array_equal(layer.rows, nearest.rows) and np.array_equal(layer.columns, nearest.columns):
        return None
    return whole_ratio_refusal(layer, shape)


def whole_ratio_refusal(layer: Resample, shape: Shape) -> str | None:
    """Why one repetition or one stride along each axis cannot make these picks."""
    axes = layer.rows, layer.columns
    if not all(is_stride(skipping(picks)) for picks in axes):
        return "the NPU skips rows and columns in steps that are products of 2 and 3"
    try:
        rows, columns = (
            repetition(picks, size) if skipping(picks) == 1 else Repetition(1, False, 0, 0)
            for picks, size in zip(axes, shape[1:], strict=True)
        )
    except UnsupportedError as error:
        return str(error)
    if not is_repetition(columns.factor):
        return f"the NPU cannot repeat columns {columns.factor} times"
    if layer.fill and min(layer.rows.min(), layer.columns.min()) < 0:
        return "the NPU fills with zeros only"
    if max(rows.before, rows.after, columns.before, columns.after) > MAX_PAD:
        return f"it pads by more than {MAX_PAD}"
    return None
