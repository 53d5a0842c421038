"""Weights in the order in which the C kernels read them, and the bounds that allow short cuts.

A kernel reads a *tap* at a time: four bytes of input, which it multiplies by one vector of weights.
Any grouping of inputs into blocks can be written as a list of taps, with zero weights for the bytes
of a tap that belong to another block or to no channel.
"""

import math
from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import Conv
from kneron_mdl.native.library import InstructionSet
from kneron_mdl.native.plan import Tensor
from kneron_mdl.npu_sim.engines.fusion import Products

FLAG_SCALED = 1


class Filter(NamedTuple):
    """The arrays of a convolution or dense step; src/plan.h has their layouts."""

    weights: np.ndarray
    tap_offsets: np.ndarray
    block_ends: np.ndarray
    block_flags: np.ndarray
    table: np.ndarray
    group_vectors: int
    group_pitch: int


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def channel_table(rows: tuple[np.ndarray, ...], lanes: int, dtype: type) -> np.ndarray:
    """Per-channel rows, each filled up with zeros to whole vectors."""
    table: np.ndarray = np.zeros((len(rows), round_up(len(rows[0]), lanes)), dtype)
    table[:, : len(rows[0])] = rows
    return table


def pack_filter(head: Products, source: Tensor, kernels: InstructionSet) -> Filter:
    """For a `source` that is padded, and widened to int16 where the kernels need that."""
    layer, lanes, size = head.layer, kernels.lanes, source.element_bytes
    if isinstance(layer, Conv):
        groups, shape = layer.groups, layer.weights.shape[1:]
    else:
        groups, shape = 1, (source.channels, source.rows, source.columns)
    weights, joined = _join_groups(head.weights, groups, lanes)
    channels, rows, columns = np.ogrid[: shape[0] * joined, : shape[1], : shape[2]]
    within_row = columns * source.pixel_pitch + channels * size
    starts = (rows * source.row_pitch + within_row // 4 * 4).ravel()
    slots = np.broadcast_to(within_row % 4 // size, (len(channels), *shape[1:])).ravel()

    # Sorting by block and then by address numbers the taps.
    span = int(starts.max()) + 1
    keys = np.tile(head.block_of, joined).astype(np.int64) * span + starts
    taps, tap_of = _distinct(keys)
    block_ends = np.searchsorted(taps, span * np.arange(1, head.blocks + 1))
    spread = _spread(weights, tap_of * (4 // size) + slots, len(taps) * 4 // size, lanes)
    packed = _by_vector(spread.astype(f"i{size}", copy=False), lanes)

    shift = channel_table((head.sum_shift,), lanes, np.int64)[0]
    flags = np.zeros((len(packed), head.blocks), np.uint8)
    if head.narrowed and kernels.unsigned_bytes and size == 1:
        scaled = _fits_scaled(packed, block_ends, shift, head.input_range[1])
        flags[scaled] |= FLAG_SCALED
    return Filter(
        packed,
        (taps % span).astype(np.int32),
        block_ends.astype(np.int32),
        flags,
        _narrowing_table(shift, 31 if fits_int32(head) else 62),
        len(packed) if joined == groups else len(weights) // groups * joined // lanes,
        shape[0] * joined * size,
    )


def fits_int32(head: Products) -> bool:
    """Whether block sums, rounded and added to a total, stay within the vector kernels' lanes."""
    return not head.narrowed or head.reach << max(-int(head.sum_shift.min()), 0) < 1 << 30


def _distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct keys in order, and each key's place among them."""
    ordered = np.sort(keys)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    return distinct, np.searchsorted(distinct, keys)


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
    return np.ascontiguousarray(taps.transpose(0, 2, 1))


def _narrowing_table(shift: np.ndarray, longest_shift: int) -> np.ndarray:
    right = np.clip(shift, 0, longest_shift)
    scale = 0x10001 << (16 - np.clip(shift, 2, 16))
    return np.array([(1 << right) >> 1, np.maximum(-shift, 0), right, scale]).astype(np.int32)


def _fits_scaled(
    packed: np.ndarray, block_ends: np.ndarray, shift: np.ndarray, largest_input: int
) -> np.ndarray:
    """For each vector: whether every rounded block sum of inputs from 0 is an int16."""
    vectors, _, lanes = packed.shape
    shift = shift.reshape(vectors, lanes)
    limit = 32767 << np.clip(shift, 0, 16)
    allowed = (shift >= 2) & (shift <= 16)
    starts = np.append(0, block_ends[:-1])
    worst = int((block_ends - starts).max()) * 4 * 128 * largest_input
    doubtful = allowed.all(axis=1) & (limit < worst).any(axis=1)
    if doubtful.any():
        weights = packed[doubtful].view(np.int8)
        for side in (np.maximum(weights, 0), np.minimum(weights, 0)):
            sums = np.add.reduceat(side, starts, axis=1, dtype=np.int32)
            sums = sums[..., 0::4] + sums[..., 1::4] + sums[..., 2::4] + sums[..., 3::4]
            allowed[doubtful] &= (
                np.abs(sums).max(axis=1) * np.int64(largest_input) <= limit[doubtful]
            )
    return allowed.all(axis=1)


def is_depthwise(head: Products, source: Tensor) -> bool:
    """Whether the layer suits the 3x3 depthwise kernel."""
    layer = head.layer
    if not isinstance(layer, Conv) or head.narrowed or source.element_bytes != 1:
        return False
    small = max(layer.weights.shape[2:]) <= 3 and layer.strides[1] <= 2
    return small and layer.weights.shape[:2] == (layer.groups, 1)


def pack_depthwise(weights: np.ndarray, lanes: int, halves: bool) -> np.ndarray:
    """A tap for each of three columns; with `halves`, each weight is split between two such sets."""
    channels, _, rows, columns = weights.shape
    taps = np.zeros((round_up(channels, lanes), 3, 4), np.int8)
    taps[:channels, :columns, :rows] = weights[:, 0].transpose(0, 2, 1)
    if halves:
        taps = np.concatenate([taps >> 1, taps - (taps >> 1)], axis=1)
    return _by_vector(taps.reshape(len(taps), -1), lanes)
