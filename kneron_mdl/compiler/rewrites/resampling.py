"""Rewrites for layers that move whole rows and columns.

Each takes one step that the target has, and leaves the rest as another `Resample`.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.cpu_ops.upsampling import NEAREST, upsampling
from kneron_mdl.graph import Add, FloatFinish, Layer, Pass, Resample
from kneron_mdl.graph.shapes import window_count

_FINER_GRIDS = (1, 2, 4, 8)  # samples of an upsampling for each one that is kept
_SIZES_TRIED = 40  # for each of those


def nearest(size: int, count: int) -> np.ndarray:
    """The picks of the chips' nearest upsampling along one axis."""
    return upsampling(NEAREST, (1, size), (1, count)).columns


def within(line: np.ndarray, size: int) -> np.ndarray:
    """Picks that give zeros wherever the places lie outside of an axis."""
    return np.where((line >= 0) & (line < size), line, -1)


def picked(walk: Fitting, name: str, x: str, rows: np.ndarray, columns: np.ndarray) -> str:
    """A value's rows and columns, as a new value unless they are all of them."""
    layer = Resample("", (x,), (), rows, columns)
    return x if _is_idle(layer, walk) else walk.insert(layer, name, x)


def then_pick(
    whole: Layer, walk: Fitting, step: Layer, rows: np.ndarray, columns: np.ndarray
) -> Layer:
    """What stands for a layer that is a step, followed by picking from that step's result."""
    sizes = step.infer([walk.values[name] for name in step.inputs]).shape[2:]
    if all(map(np.array_equal, (rows, columns), map(np.arange, sizes))):
        return in_place_of(whole, step, *step.inputs)
    x = walk.insert(step, f"{whole.name}/step", *step.inputs)
    return Resample(whole.name, (x,), whole.outputs, rows, columns)


def _axes(layer: Resample, walk: Fitting) -> list[tuple[np.ndarray, int]]:
    return list(zip((layer.rows, layer.columns), walk.shape(layer.inputs[0])[2:], strict=True))


def _is_idle(layer: Resample, walk: Fitting) -> bool:
    return all(np.array_equal(picks, np.arange(size)) for picks, size in _axes(layer, walk))


def _line(picks: np.ndarray, size: int) -> tuple[int, int] | None:
    """The start and the step of picks that are evenly spaced, and zero only beyond the input."""
    inside = np.flatnonzero(picks >= 0)
    if not len(inside):
        return None
    step = int(picks[inside[1]] - picks[inside[0]]) if len(inside) > 1 else 1
    start = int(picks[inside[0]] - step * inside[0])
    even = step > 0 and np.array_equal(picks, within(start + step * np.arange(len(picks)), size))
    return (start, step) if even else None


@dataclass(frozen=True)
class _Window:
    """One axis of a convolution with a single tap, and the picks that are left after it."""

    rest: np.ndarray
    tap: int = 0
    kernel: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0

    @classmethod
    def towards(cls, picks: np.ndarray, size: int, walk: Fitting) -> "_Window":
        if not (found := _line(picks, size)):
            return cls(picks)
        (start, step), target = found, walk.target
        line = start + step * np.arange(len(picks))
        stride, overhang = 2 - step % 2, int(line[-1]) - (size - 1)
        first = min(max(start, -target.max_pad), target.max_kernel - 1)
        first -= (start - first) % stride * (1 if first > 0 else -1)
        tap, before = max(first, 0), max(-first, 0)
        kernel = min(tap + 1 + max(-overhang - (stride - 1), 0), target.max_kernel)
        after = min(max(overhang, 0), target.max_pad)
        count = window_count(size, kernel, stride, before, after)
        return cls(within((line - first) // stride, count), tap, kernel, stride, before, after)

    @property
    def works(self) -> bool:
        return (self.kernel, self.stride, self.before, self.after) != (1, 1, 0, 0)


def skip_pixels(layer: Resample, walk: Fitting) -> Layer | None:
    """A depthwise convolution with stride 2."""
    for picks, size in _axes(layer, walk):
        step = 1 if len(picks) == size else 2
        if not 0 <= picks[0] < step or not np.array_equal(picks, np.arange(picks[0], size, step)):
            return None
    return shift_window(layer, walk)


def shift_window(layer: Resample, walk: Fitting) -> Layer | None:
    """Depthwise convolutions with a single tap, which crop, pad and skip."""
    if _is_idle(layer, walk):
        return Pass(layer.name, layer.inputs, layer.outputs, FloatFinish())
    down, across = (_Window.towards(*axis, walk) for axis in _axes(layer, walk))
    if not (down.works or across.works):
        return None
    taps = np.zeros((down.kernel, across.kernel))
    taps[down.tap, across.tap] = 1
    step = depthwise(
        taps,
        walk.shape(layer.inputs[0])[1],
        *layer.inputs,
        strides=(down.stride, across.stride),
        pads=(down.before, across.before, down.after, across.after),
    )
    return then_pick(layer, walk, step, down.rest, across.rest)


def pad_afterwards(layer: Resample, walk: Fitting) -> Layer | None:
    """The pixels first, and then their border of zeros."""
    inner, rest = [], []
    for picks, _ in _axes(layer, walk):
        inside = np.flatnonzero(picks >= 0)
        if not len(inside):
            return None
        inner.append(picks[inside[0] : inside[-1] + 1])
        rest.append(within(np.arange(len(picks)) - inside[0], len(inner[-1])))
    if min(map(min, rest)) >= 0:
        return None
    return then_pick(layer, walk, replace(layer, rows=inner[0], columns=inner[1]), *rest)


def spaced(size: int, stride: int) -> np.ndarray:
    """Picks that put the samples of an axis `stride` apart, with zeros between them."""
    places = np.arange((size - 1) * stride + 1)
    return np.where(places % stride, -1, places // stride)


def space_by_two(layer: Resample, walk: Fitting) -> Layer | None:
    """Zeros between all rows and columns, as often as needed, and then the right ones of those."""
    axes = _axes(layer, walk)
    strides = [(len(picks) - 1) // (size - 1) if size > 1 else 1 for picks, size in axes]
    even = all(
        stride and np.array_equal(picks, spaced(size, stride))
        for (picks, size), stride in zip(axes, strides, strict=True)
    )
    if not even or max(strides) == 1:
        return None
    if min(strides) > 2 and strides[0] != strides[1]:  # their later steps differ
        rows_only = replace(layer, columns=np.arange(axes[1][1]))
        return then_pick(layer, walk, rows_only, np.arange(len(layer.rows)), layer.columns)
    sizes = [max(size, 2) for _, size in axes]  # firmware cannot space out a single sample
    x = layer.inputs[0]
    longer = (within(np.arange(n), size) for n, (_, size) in zip(sizes, axes, strict=True))
    x = picked(walk, f"{layer.name}/padded", x, *longer)
    step = Resample("", (x,), (), spaced(sizes[0], 2), spaced(sizes[1], 2))
    if reason := walk.refusal(step):
        raise NotOnNpu(reason)
    rest = []
    for (picks, size), stride in zip(axes, strides, strict=True):
        if stride % 2 and stride > 3:
            raise NotOnNpu("the chip spaces samples by powers of two, or three times those")
        odd = (2 * np.arange(len(picks)) + stride // 2) // stride  # each zero twice, for 3
        rest.append(odd if stride % 2 else spaced(2 * size - 1, stride // 2))
    return then_pick(layer, walk, step, *rest)


def double_first(layer: Resample, walk: Fitting) -> Layer | None:
    """Nearest upsampling by 2 at a time."""
    axes = _axes(layer, walk)
    factors = [len(picks) // size for picks, size in axes]
    for (picks, size), factor in zip(axes, factors, strict=True):
        if factor % 2 or not np.array_equal(picks, np.arange(size).repeat(factor)):
            return None
    rows, columns = (np.arange(size).repeat(2) for _, size in axes)
    step = Resample("", layer.inputs, (), rows, columns)
    rest = (
        np.arange(len(p)) // (factor // 2) for (p, _), factor in zip(axes, factors, strict=True)
    )
    return None if walk.refusal(step) else then_pick(layer, walk, step, *rest)


def add_border(layer: Resample, walk: Fitting) -> Layer | None:
    """A border of zeros, to which each mirrored or repeated row or column is added."""
    (x,), axes = layer.inputs, _axes(layer, walk)
    axis = int(np.array_equal(layer.rows, np.arange(axes[0][1])))
    picks, size = axes[axis]
    starts = range(min(len(picks) - size, walk.target.max_pad) + 1)
    start = next((i for i in starts if np.array_equal(picks[i : i + size], np.arange(size))), None)
    if start is None or size == 1 or len(picks) - size - start > walk.target.max_pad:
        return None
    places = np.arange(len(picks))

    def shifted(x: str, line: np.ndarray) -> str:
        both = [np.arange(size) for size in walk.shape(x)[2:]]
        both[axis] = within(line, len(both[axis]))
        return picked(walk, f"{layer.name}/shifted", x, *both)

    def summed(a: str, b: str) -> str:
        return walk.insert(Add("", (), (), FloatFinish()), f"{layer.name}/sum", a, b)

    negation = Pass("", (), (), FloatFinish(np.full(walk.shape(x)[1], -1, np.float32)))
    total = shifted(x, places - start)
    for place in np.flatnonzero(picks != within(places - start, size)):
        # Cutting out one row takes a layer for every few rows. Two masked copies differ by it.
        inward = places - place if place < start else place - places
        copy = shifted(total, np.where(inward >= 0, places - place + picks[place] + start, -1))
        rest = shifted(copy, np.where(inward > 0, places, -1))
        total = summed(total, summed(copy, walk.insert(negation, f"{layer.name}/minus", rest)))
    if axis == 0:
        total = picked(walk, f"{layer.name}/columns", total, places, layer.columns)
    return in_place_of(layer, Pass("", (), (), FloatFinish()), total)


def upsample_and_skip(layer: Resample, walk: Fitting) -> Layer:
    """Nearest upsampling to a finer grid, of which every second, fourth or eighth pixel stays."""
    axes = _axes(layer, walk)
    grids = [list(itertools.islice(_grids(*axis), 4)) for axis in axes]
    reason = "no upsampling, crop or stride of the chip picks these pixels"
    for (rows, row_rest), (columns, column_rest) in itertools.product(*grids):
        step = Resample("", layer.inputs, (), rows, columns)
        if not _is_idle(step, walk):
            if not (refusal := walk.refusal(step)):
                return then_pick(layer, walk, step, row_rest, column_rest)
            reason = refusal
    raise NotOnNpu(reason)


def _grids(picks: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Upsamplings of an axis that hold the picks at an even step, and the places where they do."""
    steps, span = len(picks) - 1, int(picks[-1] - picks[0])
    if picks.min() < 0 or span < 0:
        return
    for fineness in _FINER_GRIDS:
        line = fineness * np.arange(len(picks))
        least = max(size, int(line[-1]) + 1)
        # The picks tell their own spacing only to within a sample at either end.
        likely = {fineness * len(picks), size * fineness * steps // max(span, 1)}
        tried = {
            max(n + extra, least) for n in likely for extra in range(-_SIZES_TRIED, _SIZES_TRIED)
        }
        for count in sorted(tried):
            grid = nearest(size, count)
            starts = np.flatnonzero(grid[: count - line[-1]] == picks[0])
            start = next((s for s in starts if np.array_equal(grid[s + line], picks)), None)
            if start is not None:
                yield grid, start + line
                break
