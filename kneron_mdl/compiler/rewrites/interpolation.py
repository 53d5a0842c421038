"""Bilinear resizing: a nearest upsampling, averaged over the width of one source sample."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from kneron_mdl.compiler.float_layers import Interpolate, depthwise
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.rewrites.resampling import nearest, picked
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Add, FloatFinish, Layer, Pass

_MAX_STRIDE = 8
_WHOLE_GRID_STRIDES = (1, 2, 3, 4, 6, 8, 12, 16)
_CLOSE, _MOST_PARTS = 0.07, 4  # of a pixel; stretches of an axis with a phase of their own
_EXACT = 1e-3  # of a pixel; float32 places are not much better
# Samples of the fine grid to a source pixel; a place is off by half of one at most. The finer grid
# is for tensors that stay under the size in elements.
_FINE, _COARSE, _MOST_FINE_ELEMENTS = 16, 8, 1 << 21


@dataclass(frozen=True)
class _Filter:
    """One axis: `taps` from sample `first` of a grid on, and so for every `stride` samples."""

    grid: np.ndarray  # the picks of a nearest upsampling
    taps: np.ndarray
    first: int
    stride: int
    count: int
    error: float = 0.0  # the most by which a place is off, in source pixels
    part: slice | None = None  # the results that it is meant for, if not all

    @property
    def overhang(self) -> int:
        """The samples that the last window needs beyond the grid."""
        return self.first + (self.count - 1) * self.stride + len(self.taps) - len(self.grid)


def interpolate_exactly(layer: Interpolate, walk: Fitting) -> Layer | None:
    """Nearest upsampling, then depthwise convolutions that blend neighbours."""
    x = layer.inputs[0]
    down, across = map(_exact_filter, (layer.rows, layer.columns), walk.shape(x)[2:])
    if down is None or across is None:
        return None

    def both(walk: Fitting) -> str:
        grid = picked(walk, f"{layer.name}/nearest", x, down.grid, across.grid)
        return _filtered(walk, layer.name, _filtered(walk, layer.name, grid, down, 0), across, 1)

    if not walk.manages(x, both):
        return None
    return in_place_of(layer, Pass("", (), (), FloatFinish()), both(walk))


def interpolate_on_a_grid(layer: Interpolate, walk: Fitting) -> Layer:
    """Nearest upsampling to a finer grid, then depthwise convolutions with a stride."""
    x, error = layer.inputs[0], 0.0
    for axis, places in ((1, layer.columns), (0, layer.rows)):
        filters = _filters(places, walk.shape(x)[2 + axis], math.prod(walk.shape(x)))
        way = partial(_along_axis, layer.name, x, axis)
        chosen = next((boxes for boxes in filters if walk.manages(x, partial(way, boxes))), None)
        if chosen is None:
            raise NotOnNpu("no upsampling and stride of the chip come near this ratio")
        x, error = way(chosen, walk), max(error, *(box.error for box in chosen))
    walk.approximated(f"its sampling places are off by up to {error:.2f} of a pixel")
    return in_place_of(layer, Pass("", (), (), FloatFinish()), x)


def _along_axis(name: str, x: str, axis: int, boxes: Sequence[_Filter], walk: Fitting) -> str:
    """Filters on one grid, each of which gives its part of the rows (0) or the columns (1)."""

    def along(role: str, x: str, picks: np.ndarray) -> str:
        both = [np.arange(size) for size in walk.shape(x)[2:]]
        both[axis] = picks
        return picked(walk, f"{name}/{role}", x, *both)

    grid, total = along("grid", x, boxes[0].grid), ""
    for box in boxes:
        results = np.arange(box.count)
        wanted = np.where(np.isin(results, results[box.part or slice(None)]), results, -1)
        x = along("part", _filtered(walk, name, grid, box, axis), wanted)
        total = walk.insert(Add("", (), (), FloatFinish()), f"{name}/sum", total, x) if total else x
    return total


def _filters(places: np.ndarray, size: int, elements: int) -> Iterator[Sequence[_Filter]]:
    """The ways to resize one axis of a tensor with so many elements, the best first."""
    width = _FINE if elements * _FINE <= _MOST_FINE_ELEMENTS else _COARSE
    if exact := _exact_filter(places, size):
        yield [exact]
    yield [_close_filter(places, size, width)]

    def rank(boxes: Sequence[_Filter]) -> tuple[float, int]:
        return max(_CLOSE, *(round(box.error, 2) for box in boxes)), len(boxes)

    yield from sorted(_filters_on_whole_grids(places, size, 2 * width + 1), key=rank)


def _step(places: np.ndarray) -> float:
    return float(places[-1] - places[0]) / (len(places) - 1) if len(places) > 1 else 1.0


def _exact_filter(places: np.ndarray, size: int) -> _Filter | None:
    """Exact wherever a source pixel can be a whole number of samples wide."""
    if size == 1:
        return _Filter(np.zeros(len(places), int), np.ones(1), 0, 1, len(places))
    for stride in range(1, _MAX_STRIDE + 1):
        width = max(round(stride / max(_step(places), 1 / len(places))), 1)
        box = _box(places, size, size * width, stride, places[0] * width, width)
        if box and box.error < _EXACT:
            return box
    return None


def _close_filter(places: np.ndarray, size: int, least_width: int) -> _Filter:
    step = max(_step(places), 1 / len(places))
    stride = 2 ** max(round(math.log2(least_width * step)), 0)
    width = stride / step
    boxes = (
        _box(places, size, round(size * width) + extra, stride, places[0] * width + shift, width)
        for extra in range(-1, 3)
        for shift in (0, 0.25, 0.5, 0.75)  # the grid's cells begin half a sample late on average
    )
    return min(filter(None, boxes), key=lambda box: box.error)


def _filters_on_whole_grids(
    places: np.ndarray, size: int, most_width: int
) -> Iterator[Sequence[_Filter]]:
    """For a target that only repeats each sample equally often.

    Such a ratio drifts away from the wanted one, so each part of the axis gets a phase of its own.
    """
    step, count = max(_step(places), 1 / len(places)), len(places)
    for stride, cuts in itertools.product(_WHOLE_GRID_STRIDES, range(min(_MOST_PARTS, count))):
        ends = np.linspace(0, count, cuts + 2).astype(int).tolist()
        ideal = round(stride / step)
        for width in range(max(ideal - 1, 1), ideal + 2):
            starts = places * width - stride * np.arange(count)
            boxes = [
                _box(places, size, size * width, stride, starts[part].mean(), width, part)
                for part in itertools.starmap(slice, itertools.pairwise(ends))
            ]
            if all(boxes) and (width <= most_width or stride == 1):
                yield list(filter(None, boxes))


def _box(
    places: np.ndarray,
    size: int,
    samples: int,
    stride: int,
    start: float,
    width: float,
    part: slice | None = None,
) -> _Filter | None:
    """The mean of a grid from `start` to `start + width`; None if the grid is too short."""
    starts = stride * np.arange(len(places))
    first, end = math.floor(start + _EXACT), math.ceil(start + width - _EXACT)
    inside = places[0] > -_EXACT and places[-1] < size - 1 + _EXACT
    if inside and part is None:  # the border plays no part
        first, end = max(first, 0), min(end, samples - int(starts[-1]))
    if starts[-1] >= samples or end <= first:
        return None
    offsets, grid = np.arange(first, end), nearest(size, samples)
    taps = np.minimum(offsets + 1, start + width) - np.maximum(offsets, start)
    taps /= taps.sum()
    reached = grid[(starts[:, None] + offsets).clip(0, samples - 1)] @ taps
    error = float(np.abs(reached - places.clip(0, size - 1))[part or slice(None)].max())
    return _Filter(grid, taps, first, stride, len(places), error, part)


def _filtered(walk: Fitting, name: str, x: str, box: _Filter, axis: int) -> str:
    """Apply a filter along the rows (0) or the columns (1) of a value that is on its grid."""

    def convolve(role: str, x: str, taps: np.ndarray, first: int, count: int, stride: int) -> str:
        _, channels, *sizes = walk.shape(x)
        strides, pads = [1, 1], [0, 0, 0, 0]
        strides[axis], pads[axis] = stride, -first
        pads[axis + 2] = first + (count - 1) * stride + len(taps) - sizes[axis]
        if (len(taps), stride, *pads) == (1, 1, 0, 0, 0, 0) and taps[0] == 1:
            return x
        window = {"strides": tuple(strides), "pads": tuple(pads)}
        layer = depthwise(np.expand_dims(taps, 1 - axis), channels, **window)
        return walk.insert(layer, f"{name}/{role}", x)

    if box.first >= 0 and box.overhang <= 0:
        return convolve("blend", x, box.taps, box.first, box.count, box.stride)
    # The chip pads with zeros, where the border should repeat. For the differences between
    # neighbours that is the same thing, so add a blend of those to the nearest sample.
    first, end = min(box.first, 0), max(box.first + len(box.taps), 1)
    taps = np.pad(box.taps, (box.first - first, end - box.first - len(box.taps)))
    weights = (np.arange(first, end - 1) >= 0) - np.cumsum(taps)[:-1]
    differences = convolve("differences", x, np.array([-1, 1]), 0, len(box.grid) - 1, 1)
    change = convolve("blend", differences, weights, first, box.count, box.stride)
    base = convolve("nearest", x, np.ones(1), 0, box.count, box.stride)
    return walk.insert(Add("", (), (), FloatFinish()), f"{name}/sum", base, change)
