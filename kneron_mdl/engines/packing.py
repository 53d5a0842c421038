"""Weights in the order in which the C kernels read them, and the bounds that allow short cuts.

A kernel reads a *tap* at a time: four bytes of input, which it multiplies by one vector of weights.
Any grouping of inputs into blocks can be written as a list of taps, with zero weights for the bytes
of a tap that belong to another block or to no channel. In a *diagonal* tap each output reads a byte
of its own instead, which suits the sparse matrices that add up ramps. For a large depthwise kernel
the input is first *spread*, so that each output finds three columns of its channel side by side.
"""

import math
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.alignment import round_up
from kneron_mdl.engines.sums import LANE_BITS, WeightedSums
from kneron_mdl.graph import Conv
from kneron_mdl.native.library import KernelSet
from kneron_mdl.native.plan import BufferTensor, Form, aligned_copy
from kneron_mdl.native.weights import PackedWeights, Taps, pack

MOST_SPLIT_TAPS = 0.2  # beyond this share, widening a signed input is quicker than raising it
SPARSE_SHARE = 0.13  # of weights that are not 0; above it, nearly every tap has some
SAMPLED_OUTPUTS = 32  # the rest of a sparse matrix has the same pattern
SPREAD_COLUMNS = 3
VNNI_SPREAD_READERS = 3  # with VNNI, spreading costs about what it saves one or two kernels
DIAGONAL_COST = 1.5  # in ordinary taps; between the figures with VNNI and without


class Reading(NamedTuple):
    """How a kernel reads its input."""

    form: Form
    raised_by: int = 0  # added to every byte, to make it unsigned
    widest: int = 2  # vectors of outputs that share a tap

    @property
    def element_bytes(self) -> int:
        return 2 if self.form == Form.WORDS else 1


def channel_table(rows: tuple[np.ndarray, ...], lanes: int, dtype: type) -> np.ndarray:
    """Per-channel rows as (vector, row, lane), with zeros after the last channel."""
    table: np.ndarray = np.zeros((len(rows), round_up(len(rows[0]), lanes)), dtype)
    table[:, : len(rows[0])] = rows
    return table.reshape(len(rows), -1, lanes).transpose(1, 0, 2)


def choose_reading(
    head: WeightedSums,
    element_bytes: int,
    places: np.ndarray | None,
    kernels: KernelSet,
    readers: int,
) -> Reading:
    """For an input of so many filters, whose channels are at `places` if they have gaps."""
    layer, (low, high) = head.layer, head.input_range
    widest = 2 if isinstance(layer, Conv) and head.fits_int32 else 1
    if element_bytes == 2 or not head.fits_int32:
        return Reading(Form.WORDS, 0, widest)
    if isinstance(layer, Conv) and layer.is_depthwise:
        has_vnni = kernels.unsigned_bytes and not kernels.saturating_bytes
        pays = not has_vnni or readers >= VNNI_SPREAD_READERS
        if layer.kernel[1] < SPREAD_COLUMNS or layer.strides[1] > 1 or not pays:
            return Reading(Form.DIAGONALS)
        return Reading(Form.OWN_BYTES, max(-low, 0) * kernels.unsigned_bytes)
    if isinstance(layer, Conv) and layer.groups == 1 and _is_sparse(head.weights):
        diagonal, alone, shared = _sparse_costs(head, layer, places, kernels.lanes)
        is_thin = np.count_nonzero(head.weights) < SPARSE_SHARE * head.weights.size
        if diagonal < min(alone, shared) and is_thin:
            return Reading(Form.DIAGONALS)
        widest = 1 if alone < shared else 2
    if low >= 0 or not kernels.unsigned_bytes:
        return Reading(Form.BYTES, 0, widest)
    if kernels.saturating_bytes and isinstance(layer, Conv):
        sample = layer.weights[:: max(len(layer.weights) // 32, 1), :128].astype(np.int16)
        saturating = np.abs(sample[:, 1:] + sample[:, :-1]) > 32767 // (max(high, 0) - low)
        if np.count_nonzero(saturating) * 4 * kernels.lanes > MOST_SPLIT_TAPS * saturating.size:
            return Reading(Form.WORDS, 0, widest)
    return Reading(Form.BYTES, -low, widest)


def _is_sparse(weights: np.ndarray) -> bool:
    sample = weights[:: max(len(weights) // 8, 1)]
    return bool(np.count_nonzero(sample) < SPARSE_SHARE * sample.size)


def _sparse_costs(
    head: WeightedSums, layer: Conv, places: np.ndarray | None, lanes: int
) -> tuple[float, ...]:
    """The work with diagonal taps, and with ordinary ones for one vector and for two."""
    outputs, columns = np.nonzero(head.weights[:SAMPLED_OUTPUTS])
    channel, pixel = np.divmod(columns, math.prod(layer.kernel))
    place = channel if places is None else places[channel]
    pixel = head.block_of[columns] * math.prod(layer.kernel) + pixel

    def taps(unit: int, starts: np.ndarray) -> int:
        keys = np.stack([outputs // unit, pixel, starts + len(head.weights)])
        sizes = keys.max(axis=1, initial=0) + 1
        return len(set(np.ravel_multi_index(tuple(keys), sizes).tolist())) * unit

    unit = lanes if len(head.weights) <= lanes else 2 * lanes
    diagonal = DIAGONAL_COST * taps(unit, place - outputs)
    return diagonal, 1.2 * taps(lanes, place // 4), taps(2 * lanes, place // 4)


def pack_filter(
    head: WeightedSums,
    source: BufferTensor,
    places: np.ndarray | None,
    reading: Reading,
    offset: np.ndarray,
    kernels: KernelSet,
) -> PackedWeights:
    """For a `source` that is padded, and has the form of `reading`. `offset` joins the sums."""
    layer, lanes = head.layer, kernels.lanes
    if isinstance(layer, Conv) and reading.form == Form.DIAGONALS:
        taps = _diagonal_taps(head, layer, source, places, lanes)
    elif isinstance(layer, Conv) and reading.form == Form.OWN_BYTES:
        taps = _spread_taps(head, layer, source, lanes)
    else:
        taps = _ordinary_taps(head, source, places, lanes)
    starts = np.zeros((3, len(offset)), np.int32)  # for each block, the first, and the last
    if head.narrowed and head.fits_int32:
        half, middle = _half_and_middle(head)
        starts[:] = half, middle, offset - half - middle
    else:
        starts[0] = offset
    limit = 0
    if kernels.saturating_bytes and reading.form in (Form.BYTES, Form.OWN_BYTES):
        limit = 32767 // max(max(head.input_range[1], 0) + reading.raised_by, 2)
    keeps_blocks = not isinstance(layer, Conv)
    return pack(taps, starts, lanes, reading.widest, reading.raised_by, limit, keeps_blocks)


def _half_and_middle(head: WeightedSums) -> tuple[np.ndarray, np.ndarray]:
    """In the units of a block's sum: half a step of the total, and its distance from its lowest."""
    shift = head.sum_shift.astype(np.int64)
    return 1 << np.maximum(shift, 0) >> 1, 1 << np.minimum(head.width + shift, LANE_BITS) - 1


def narrowing_table(head: WeightedSums, lanes: int) -> np.ndarray:
    """The table that src/convolution.h describes, or for wide sums that of src/scalar.h."""
    shift = head.sum_shift.astype(np.int64)
    if not head.fits_int32:
        highest = np.full(len(shift), (1 << head.width - 1) - 1)
        return channel_table((shift, highest, shift), lanes, np.int32)
    right = np.maximum(shift, 0)
    limit = (1 << np.minimum(head.width + right, LANE_BITS)) - 1
    return channel_table((-1 << right, limit, right - shift), lanes, np.int32)


def _ordinary_taps(
    head: WeightedSums, source: BufferTensor, places: np.ndarray | None, lanes: int
) -> Taps:
    layer, size = head.layer, source.element_bytes
    if isinstance(layer, Conv):
        groups, (channels, rows, columns) = layer.groups, layer.weights.shape[1:]
    else:
        groups, (channels, rows, columns) = 1, (source.channels, source.rows, source.columns)
    weights, joined = _join_groups(head.weights, groups, lanes)
    places = np.arange(channels * joined) if places is None else places
    within_row = np.add.outer(places * size, np.arange(columns) * source.pixel_pitch)
    within_row = within_row[:, None].repeat(rows, axis=1)
    addresses = (within_row + np.arange(rows)[:, None] * source.row_pitch).ravel()
    within_row, block_of = within_row.ravel(), np.concatenate([head.block_of] * joined)
    if source.pixel_pitch % 4 and head.blocks > 1:  # a pass's taps begin where it does
        first = np.full(head.blocks, source.row_pitch)
        np.minimum.at(first, block_of, within_row)
        within_row = within_row - first[block_of]
    element = within_row & 3
    offsets, block_ends, tap_of = _numbered(block_of, addresses - element, head.blocks)
    by_tap = np.full((len(offsets), 4 // size), -1, np.int32)
    by_tap[tap_of, element // size] = np.arange(len(tap_of))
    group_channels = len(weights) // groups * joined
    return Taps(
        weights, by_tap, offsets, block_ends, -(-group_channels // lanes), len(places) * size
    )


def _diagonal_taps(
    head: WeightedSums, layer: Conv, source: BufferTensor, places: np.ndarray | None, lanes: int
) -> Taps:
    rows, columns = layer.kernel
    pixels = np.add.outer(
        np.arange(rows) * source.row_pitch, np.arange(columns) * source.pixel_pitch
    )
    if layer.is_depthwise:
        weights = head.weights
        offsets, block_ends, tap_of = _numbered(head.block_of, pixels.ravel(), head.blocks)
        order = np.argsort(tap_of)
    else:
        outputs, column = np.nonzero(head.weights)
        channel, pixel = np.divmod(column, pixels.size)
        starts = pixels.ravel()[pixel] + (channel if places is None else places[channel]) - outputs
        offsets, block_ends, tap_of = _numbered(head.block_of[column], starts, head.blocks)
        weights = np.zeros((len(head.weights), len(offsets)), np.int8)
        weights[outputs, tap_of] = head.weights[outputs, column]
        order = np.arange(len(offsets))
    by_tap = np.full((len(offsets), 2), -1, np.int32)
    by_tap[:, 0] = order
    return Taps(weights, by_tap, offsets, block_ends, 2, 2 * lanes)


def _spread_taps(head: WeightedSums, layer: Conv, source: BufferTensor, lanes: int) -> Taps:
    row, column = np.divmod(np.arange(math.prod(layer.kernel)), layer.kernel[1])
    element = column % SPREAD_COLUMNS
    starts = row * source.row_pitch + (column - element) * source.pixel_pitch
    offsets, block_ends, tap_of = _numbered(head.block_of, starts, head.blocks)
    by_tap = np.full((len(offsets), 4), -1, np.int32)
    by_tap[tap_of, element] = np.arange(len(tap_of))
    return Taps(head.weights, by_tap, offsets, block_ends, 2, 8 * lanes)


def _numbered(block_of: np.ndarray, starts: np.ndarray, blocks: int) -> tuple[np.ndarray, ...]:
    """In the order of blocks and addresses: each tap's offset, each block's end, each one's tap."""
    keys = (block_of.astype(np.int64) << 33) + (1 << 32) + starts
    if np.count_nonzero(keys[1:] < keys[:-1]):
        taps, tap_of = np.unique(keys, return_inverse=True)
    else:  # as in a 1x1 kernel, which spares most layers the sorting
        is_new = np.ones(len(keys), bool)
        is_new[1:] = keys[1:] != keys[:-1]
        taps, tap_of = keys[is_new], is_new.cumsum() - 1
    block_ends = np.searchsorted(taps, np.arange(1, blocks + 1, dtype=np.int64) << 33)
    return taps.astype(np.int32), block_ends.astype(np.int32), tap_of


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


def is_depthwise(head: WeightedSums) -> bool:
    """Whether the layer suits the 3x3 depthwise kernel."""
    layer = head.layer
    if not isinstance(layer, Conv) or head.narrowed or head.input_type != "int8":
        return False
    small = max(layer.kernel) <= 3 and layer.strides[1] <= 2
    return small and layer.is_depthwise


def pack_depthwise(
    head: WeightedSums, offset: np.ndarray, kernels: KernelSet
) -> tuple[np.ndarray, Form]:
    """The seven vectors that src/depthwise.h reads for each vector of channels, and their form."""
    form = Form.BYTES
    if kernels.unsigned_bytes and head.input_range[0] < 0:
        form = Form.WORDS if kernels.saturating_bytes else Form.RAISED_BYTES
    channels, _, rows, columns = head.layer.weights.shape
    by_column = head.layer.weights[:, 0].transpose(0, 2, 1)
    lanes = np.zeros((round_up(channels, kernels.lanes), 7), np.int32)
    if form == Form.WORDS:
        words = lanes.view(np.int16).reshape(-1, 7, 2)
        words[:channels, :columns, : min(rows, 2)] = by_column[..., :2]
        words[:channels, 3 : 3 + columns, : rows // 3] = by_column[..., 2:]
    else:
        lanes.view(np.int8).reshape(-1, 7, 4)[:channels, :columns, :rows] = by_column
    if form == Form.RAISED_BYTES:
        offset = offset - 128 * head.weights.sum(axis=1, dtype=np.int64)
    lanes[:channels, 6] = offset
    return aligned_copy(lanes.reshape(-1, kernels.lanes, 7).transpose(0, 2, 1)), form
