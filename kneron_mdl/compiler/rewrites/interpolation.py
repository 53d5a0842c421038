"""Bilinear resizing: a nearest upsampling, averaged over the width of one source sample."""

import math
from dataclasses import dataclass

import numpy as np

from kneron_mdl.compiler.float_layers import Interpolate, depthwise
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.rewrites.resampling import nearest, picked
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Add, FloatFinish, Layer, Pass

_MAX_STRIDE = 8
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
    x = picked(walk, f"{layer.name}/nearest", x, down.grid, across.grid)
    x = _filtered(walk, layer.name, _filtered(walk, layer.name, x, down, 0), across, 1)
    return in_place_of(layer, Pass("", (), (), FloatFinish()), x)


def interpolate_on_a_grid(layer: Interpolate, walk: Fitting) -> Layer:
    """Nearest upsampling to a finer grid, then depthwise convolutions with a stride."""
    x, error = layer.inputs[0], 0.0
    for axis, places in ((1, layer.columns), (0, layer.rows)):
        shape = walk.shape(x)
        width = _FINE if math.prod(shape) * _FINE <= _MOST_FINE_ELEMENTS else _COARSE
        size = shape[2 + axis]
        chosen = _exact_filter(places, size) or _close_filter(places, size, width)
        grids = [np.arange(shape[2]), np.arange(shape[3])]
        grids[axis], error = chosen.grid, max(error, chosen.error)
        x = _filtered(walk, layer.name, picked(walk, f"{layer.name}/grid", x, *grids), chosen, axis)
    walk.approximated(f"its sampling places are off by up to {error:.2f} of a pixel")
    return in_place_of(layer, Pass("", (), (), FloatFinish()), x)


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


def _box(
    places: np.ndarray, size: int, samples: int, stride: int, start: float, width: float
) -> _Filter | None:
    """The mean of a grid from `start` to `start + width`; None if the grid is too short."""
    starts = stride * np.arange(len(places))
    first, end = math.floor(start + _EXACT), math.ceil(start + width - _EXACT)
    if places[0] > -_EXACT and places[-1] < size - 1 + _EXACT:  # the border plays no part
        first, end = max(first, 0), min(end, samples - int(starts[-1]))
    if starts[-1] >= samples or end <= first:
        return None
    offsets, grid = np.arange(first, end), nearest(size, samples)
    taps = np.minimum(offsets + 1, start + width) - np.maximum(offsets, start)
    taps /= taps.sum()
    reached = grid[(starts[:, None] + offsets).clip(0, samples - 1)] @ taps
    error = float(np.abs(reached - places.clip(0, size - 1)).max())
    return _Filter(grid, taps, first, stride, len(places), error)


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
