"""Joins the passes of a convolution into one kernel, placed on the whole input tensor."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import BytewiseConv, Conv
from kneron_mdl.graph.shapes import window_count
from kneron_mdl.npu_sim.lifting.memory import Window
from kneron_mdl.npu_sim.lifting.nodes import NotLiftable, channel_count, same
from kneron_mdl.npu_sim.steps import Compute

KernelPass = tuple[Compute, Conv, Window]  # a step, its kernel and what it reads
_Taps = bytes  # row by row, 1 for each tap of a kernel that has a weight
_Corner = tuple[int, int]  # the row and column of a first tap

MAX_KERNEL_SIDE = 64


class Sweep(NamedTuple):
    """How a kernel moves along one axis of the whole input."""

    start: int  # of its first tap for the first result; negative inside the padding
    stride: int
    count: int  # type: ignore[assignment]


def end_padding(size: int, kernel: int, sweep: Sweep) -> int:
    """The padding after `size` samples that gives the sweep its count: none, if that will do."""
    needed = sweep.start + (sweep.count - 1) * sweep.stride + kernel - size
    return 0 if -sweep.stride < needed < 0 else needed


def check_edges(window: Window, axis: int, sweep: Sweep, taps: range, present: range) -> None:
    """Padding that a tap meets must lie outside the whole tensor, and not just outside a band."""
    if not taps:
        return
    if sweep.start + taps[0] < present.start and present.start:
        raise NotLiftable("it pads inside a tensor")
    if sweep.start + (sweep.count - 1) * sweep.stride + taps[-1] >= present.stop:
        if axis == 0:
            window.close(present.stop)
        elif present.stop != window.width:
            raise NotLiftable("it pads inside a tensor")


@lru_cache(maxsize=64)
def _spans(taps: _Taps, columns: int) -> tuple[range, ...]:
    """From the first to the last row that has a tap in use, and the same for the columns."""
    places = [divmod(index, columns) for index, is_used in enumerate(taps) if is_used]
    if not places:
        return range(0), range(0)
    return tuple(range(min(along), max(along) + 1) for along in zip(*places, strict=True))


def _place_pass(
    layer: Conv,
    crop: tuple[slice, slice],
    keep: tuple[slice, slice],
    window: Window,
    taps: _Taps,
) -> list[Sweep]:
    size = layer.kernel
    sweeps, spans = [], _spans(taps, size[1])
    for axis in (0, 1):
        step, origin = window.steps[axis], window.origin[axis]
        present = range(origin, origin + window.size[axis] * step, step)[crop[axis]]
        kernel, before, after = size[axis], layer.pads[axis], layer.pads[axis + 2]
        if step > 1 and (kernel, before, after) != (1, 0, 0):
            raise NotLiftable("it applies a kernel to a view that skips rows or columns")
        kept = range(window_count(len(present), kernel, 1, before, after))[keep[axis]]
        sweep = Sweep(present.start - before + kept.start * step, kept.step * step, len(kept))
        check_edges(window, axis, sweep, spans[axis], present)
        sweeps.append(sweep)
    return sweeps


def _known_inputs(layer: Conv, window: Window) -> np.ndarray:
    """The weights without those of padding channels, which must be 0."""
    known = channel_count(window.runs)
    if known == layer.weights.shape[1] * layer.groups:
        return layer.weights
    if layer.groups > 1 or layer.weights[:, known:].any():
        raise NotLiftable("its result depends on padding channels or on stale memory")
    return layer.weights[:, :known]


def join_passes(passes: Sequence[KernelPass]) -> tuple[Conv, list[Sweep]]:
    """One unpadded convolution that does the work of all the passes, and where it sweeps."""
    if passes[-1][2].high_byte is not None:
        return _join_terms(passes)
    last, final, window = passes[-1]
    tiles, used, places = [], [], []
    for step, layer, own in passes:
        if (
            own.runs != window.runs
            or (own.steps, own.high_byte) != (window.steps, None)
            or (step.mode, layer.weights.shape) != (last.mode, final.weights.shape)
            or not same(step.finish.sum_shift, last.finish.sum_shift)
        ):
            raise NotLiftable("the passes of one layer differ in their input or their shift")
        tiles.append(_known_inputs(layer, own))
        pointwise = tiles[-1].shape[2:] == (1, 1)
        used.append(b"\1" if pointwise else _used_taps(tiles[-1]))
        places.append(_place_pass(layer, step.crop, last.keep, own, used[-1]))
    weights, numbers, sweeps = tiles[0], final.passes, places[0]
    if len(passes) > 1:
        corners = tuple((rows.start, columns.start) for rows, columns in places)
        weights, numbers, corner = _lay_out(tiles, used, corners)
        sweeps = [sweep._replace(start=at) for sweep, at in zip(sweeps, corner, strict=True)]
    strides = sweeps[0].stride, sweeps[1].stride
    joined = replace(final, weights=weights, passes=numbers, strides=strides, pads=(0, 0, 0, 0))
    return joined, sweeps


def _join_terms(passes: Sequence[KernelPass]) -> tuple[Conv, list[Sweep]]:
    """For 15-bit values, where each pass is made several times, on one of their bytes each."""

    def place(each: KernelPass) -> object:
        step, layer, window = each
        return step.crop, layer.pads, layer.weights.shape, window._replace(high_byte=None)

    def role(each: KernelPass) -> object:
        return each[2].high_byte, each[0].finish.sum_shift.tobytes()

    groups = [list(terms) for _, terms in groupby(passes, place)]
    roles = {tuple(map(role, terms)) for terms in groups}
    if len(roles) > 1 or any(window.high_byte is None for *_, window in passes):
        raise NotLiftable("the passes of one layer differ in their input or their shift")
    stacked = []  # the terms as further output channels, so that all get one plan of passes
    for terms in groups:
        step, layer, window = terms[-1]
        weights = np.concatenate([own.weights for _, own, _ in terms])
        stacked.append((step, replace(layer, weights=weights), window._replace(high_byte=None)))
    joined, sweeps = join_passes(stacked)
    weights = np.stack(np.split(joined.weights, len(groups[0])), axis=1)
    layer = BytewiseConv(
        **{**vars(joined), "weights": weights[:, 0]},
        term_weights=weights,
        term_shifts=np.stack([step.finish.sum_shift for step, *_ in groups[0]], axis=1),
        high=tuple(bool(window.high_byte) for *_, window in groups[0]),
    )
    return layer, sweeps


def _used_taps(weights: np.ndarray) -> _Taps:
    first = weights[0].any(axis=0).tobytes()
    if 0 not in first:  # the first output mostly uses them all
        return first
    if weights.size > 256:  # numpy is slow at reducing to a short last axis
        weights = weights.reshape(len(weights), -1).any(axis=0).reshape(1, *weights.shape[1:])
    return np.asarray(weights.any(axis=(0, 1))).tobytes()


def _lay_out(
    tiles: Sequence[np.ndarray], used: Sequence[_Taps], corners: tuple[_Corner, ...]
) -> tuple[np.ndarray, np.ndarray, _Corner]:
    """The whole kernel, each tap's pass, and where the kernel's first tap is."""
    rows, columns = tiles[0].shape[2:]
    numbers, corner = _pass_numbers(b"".join(used), (len(used), rows, columns), corners)
    weights = np.zeros((*tiles[0].shape[:2], *numbers.shape), np.int8)
    for tile, (y, x) in zip(tiles, corners, strict=True):
        top, left = y - corner[0], x - corner[1]
        weights[:, :, top : top + rows, left : left + columns] += tile
    return weights, numbers.copy(), corner


@lru_cache(maxsize=16)  # the chunks of a band have the same passes
def _pass_numbers(
    used_bytes: bytes, shape: tuple[int, ...], corners: tuple[_Corner, ...]
) -> tuple[np.ndarray, _Corner]:
    used, places = np.frombuffer(used_bytes, bool).reshape(shape), np.array(corners)
    corner = places.min(axis=0)
    size = places.max(axis=0) - corner + shape[1:]
    if size.max() > MAX_KERNEL_SIDE and size.prod() > used.size:
        raise NotLiftable("the passes of one layer lie too far apart to be one kernel")
    numbers, taken = np.zeros(size, np.int32), np.zeros(size, bool)
    for number, (taps, (y, x)) in enumerate(zip(used, (places - corner).tolist(), strict=True)):
        area = np.s_[y : y + taps.shape[0], x : x + taps.shape[1]]
        if np.count_nonzero(taken[area] & taps):
            raise NotLiftable("two passes of one layer use the same tap")
        numbers[area][~taken[area]] = number
        taken[area] |= taps
    return numbers, (int(corner[0]), int(corner[1]))


def without_filling(layer: Conv) -> Conv:
    """A kernel without the last rows and columns of zeros that filled it up to whole passes."""
    if layer.passes is None or isinstance(layer, BytewiseConv):
        return layer
    spans = _spans(_used_taps(layer.weights), layer.kernel[1])
    rows, columns = (max(spans[axis].stop, layer.kernel[axis] - 2) for axis in (0, 1))
    numbers = layer.passes[:rows, :columns]
    in_use = np.cumsum(np.bincount(numbers.ravel()) > 0) - 1
    passes = in_use[numbers].astype(np.int32)
    return replace(layer, weights=layer.weights[:, :, :rows, :columns], passes=passes)
