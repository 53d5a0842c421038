"""Weights in the order in which the C kernels read them, and the bounds that allow short cuts.

A kernel reads a *tap* at a time: four bytes of input, which it multiplies by one vector of weights.
Any grouping of inputs into blocks can be written as a list of taps, with zero weights for the bytes
of a tap that belong to another block or to no channel.
"""

import math
from typing import NamedTuple

import numpy as np

from kneron_mdl.engines.fusion import WeightedSums
from kneron_mdl.graph import Conv
from kneron_mdl.native.library import KernelSet
from kneron_mdl.native.plan import BufferTensor, aligned_copy, flag_taps

SUM_LIMIT = 1 << 29  # leaves an int32 lane room for a block's sum on top of a total
MOST_SPLIT_TAPS = 0.2  # beyond this share, widening a signed input is quicker than raising it


class Filter(NamedTuple):
    """The arrays of a convolution or dense step, under its field names."""

    weights: np.ndarray
    tap_offsets: np.ndarray
    block_ends: np.ndarray
    tap_flags: np.ndarray | None
    block_starts: np.ndarray | None
    table: np.ndarray | None


class Groups(NamedTuple):
    vectors: int  # of output channels, in each
    pitch: int  # in bytes, from one's input channels to the next's


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def channel_table(rows: tuple[np.ndarray, ...], lanes: int, dtype: type) -> np.ndarray:
    """Per-channel rows as (vector, row, lane), with zeros after the last channel."""
    table: np.ndarray = np.zeros((len(rows), round_up(len(rows[0]), lanes)), dtype)
    table[:, : len(rows[0])] = rows
    return table.reshape(len(rows), -1, lanes).transpose(1, 0, 2)


def fits_int32(head: WeightedSums) -> bool:
    """Whether the vector kernels' lanes hold the layer's sums and totals."""
    if not head.narrowed:
        return True
    shift = head.sum_shift
    block = head.sum_bound << max(-int(shift.min()), 0)
    # A total that would need more bits than a lane has must be unable to saturate.
    total = head.blocks * (head.sum_bound + (1 << int(shift.max(initial=0))))
    return block < SUM_LIMIT and (shift.max() <= 14 or total < SUM_LIMIT)


def input_form(head: WeightedSums, element_bytes: int, kernels: KernelSet) -> tuple[int, int]:
    """The bytes an element in which the kernel reads its input, and the amount it is raised by."""
    low, high = head.input_range
    if element_bytes == 2 or not fits_int32(head):
        return 2, 0
    if low >= 0 or not kernels.unsigned_bytes:
        return 1, 0
    weights = head.layer.weights
    if isinstance(head.layer, Conv):
        if weights.shape[1] <= 4:
            return 2, 0
        sample = weights[:: max(len(weights) // 32, 1), :128].astype(np.int16)
        saturating = np.abs(sample[:, 1:] + sample[:, :-1]) > 32767 // (max(high, 0) - low)
        if np.count_nonzero(saturating) / saturating.size * 4 * kernels.lanes > MOST_SPLIT_TAPS:
            return 2, 0
    return 1, -low


def pack_filter(
    head: WeightedSums, source: BufferTensor, raised_by: int, start: np.ndarray, kernels: KernelSet
) -> tuple[Filter, Groups]:
    """For a `source` that is padded, and has the form that `input_form` asks for.

    Sums that are not narrowed begin at `start`.
    """
    layer, lanes, size = head.layer, kernels.lanes, source.element_bytes
    if isinstance(layer, Conv):
        groups, shape = layer.groups, layer.weights.shape[1:]
    else:
        groups, shape = 1, (source.channels, source.rows, source.columns)
    weights, joined = _join_groups(head.weights, groups, lanes)
    offsets, block_ends, places = _taps(head, source, (shape[0] * joined, *shape[1:]))
    spread = _spread(weights, places, len(offsets) * 4 // size, lanes)
    packed = _by_vector(spread.astype(f"i{size}", copy=False), lanes)

    flags = starts = table = None
    if kernels.unsigned_bytes and size == 1 and isinstance(layer, Conv):
        flags = flag_taps(packed, block_ends, max(head.input_range[1], 0) + raised_by)
    if head.narrowed:
        table = channel_table(_narrowing_rows(head.sum_shift), lanes, np.int32)
    if raised_by or not head.narrowed or head.sum_shift.min() < 0:
        starts = channel_table((start,), lanes, np.int32).repeat(head.blocks, axis=1)
        if raised_by:
            for block, members in enumerate(np.split(spread, 4 * block_ends[:-1], axis=1)):
                sums = np.einsum("ij->i", members, dtype=np.int32)
                starts[:, block] -= raised_by * sums.reshape(-1, lanes)
    vectors = len(packed) if joined == groups else len(weights) // groups * joined // lanes
    return (
        Filter(packed, offsets, block_ends, flags, starts, table),
        Groups(vectors, shape[0] * joined * size),
    )


def _taps(
    head: WeightedSums, source: BufferTensor, shape: tuple[int, ...]
) -> tuple[np.ndarray, ...]:
    """Each tap's offset, each block's end, and each weight's place among the taps' elements."""
    size = source.element_bytes
    within_row = np.add.outer(np.arange(shape[0]) * size, np.arange(shape[2]) * source.pixel_pitch)
    within_row = within_row[:, None].repeat(shape[1], axis=1)
    starts = ((within_row & -4) + np.arange(shape[1])[:, None] * source.row_pitch).ravel()

    # Sorting by block and then by address numbers the taps.
    span = int(starts[-1]) + 1
    block_of = np.tile(head.block_of, len(starts) // len(head.block_of))
    taps, tap_of = np.unique(block_of.astype(np.int64) * span + starts, return_inverse=True)
    block_ends = np.searchsorted(taps, span * np.arange(1, head.blocks + 1, dtype=np.int64))
    places = (4 * tap_of + (within_row.ravel() & 3)) // size
    return (taps % span).astype(np.int32), block_ends.astype(np.int32), places


def _join_groups(weights: np.ndarray, groups: int, lanes: int) -> tuple[np.ndarray, int]:
    """Join neighbouring groups, with zeros between them, until they fill whole vectors."""
    outputs, inputs = len(weights) // groups, weights.shape[1]
    joined = min(lanes // math.gcd(outputs, lanes), groups)
    if joined == 1:
        return weights, 1
    diagonal = np.zeros((groups, outputs, joined, inputs), np.int8)
    group = np.arange(groups)
    diagonal[group, :, group % joined] = weights.reshape(groups, outputs, inputs)
    return diagonal.reshape(len(weights), -1), joined


def _spread(weights: np.ndarray, places: np.ndarray, width: int, lanes: int) -> np.ndarray:
    """The columns moved to `places`, among zeros, with rows for whole vectors."""
    outputs, inputs = weights.shape
    in_order = np.array_equal(places, np.arange(inputs))
    if in_order and width == inputs and outputs % lanes == 0:
        return np.ascontiguousarray(weights)
    padded = np.zeros((round_up(outputs, lanes), width if in_order else inputs + 1), np.int8)
    padded[:outputs, :inputs] = weights
    if in_order:
        return padded
    origins = np.full(width, inputs)
    origins[places] = np.arange(inputs)
    return padded.take(origins, axis=1)


def _by_vector(weights: np.ndarray, lanes: int) -> np.ndarray:
    """From a row for each channel to int32 (vector, tap, lane)."""
    taps = weights.view(np.int32).reshape(len(weights) // lanes, lanes, -1)
    return aligned_copy(taps.transpose(0, 2, 1))


def _narrowing_rows(sum_shift: np.ndarray) -> tuple[np.ndarray, ...]:
    """The table that src/convolution.h describes."""
    right = np.maximum(sum_shift, 0)
    unit = 1 << np.minimum(right, 30)
    middle = 32768 << np.minimum(right, 14)
    return middle + unit // 2, unit // 2, -unit, 2 * middle - 1, right - sum_shift, right


def is_depthwise(head: WeightedSums, source: BufferTensor) -> bool:
    """Whether the layer suits the 3x3 depthwise kernel."""
    layer = head.layer
    if not isinstance(layer, Conv) or head.narrowed or source.element_bytes != 1:
        return False
    small = max(layer.kernel) <= 3 and layer.strides[1] <= 2
    return small and layer.is_depthwise


def pack_depthwise(weights: np.ndarray, lanes: int, halves: bool) -> np.ndarray:
    """A tap for each of three columns; `halves` splits each weight between two such sets."""
    channels, _, rows, columns = weights.shape
    taps = np.zeros((round_up(channels, lanes), 3, 4), np.int8)
    taps[:channels, :columns, :rows] = weights[:, 0].transpose(0, 2, 1)
    if halves:
        taps = np.concatenate([taps >> 1, taps - (taps >> 1)], axis=1)
    return _by_vector(taps.reshape(len(taps), -1), lanes)
