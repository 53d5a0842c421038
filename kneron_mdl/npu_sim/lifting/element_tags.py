"""Memory that holds, in place of each byte, a tag saying which element of which tensor it is.

A tag is an int64: from the top, a tensor's number, which byte of a 16-bit value it is, a position
and a channel. An entry whose lanes are 16 channels in a row keeps only the tag of its first lane.
Any other entry keeps a negative number, which finds its 16 tags in a table.
"""

from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.steps import ALL_LANES, ENTRY, NmemTensor

AXIS_BITS = 15  # a position is `row << AXIS_BITS | column`
POSITION_SHIFT, TENSOR_SHIFT = 16, 48
CHANNEL_MASK = (1 << POSITION_SHIFT) - 1
POSITION_MASK = (1 << 2 * AXIS_BITS) - 1 << POSITION_SHIFT
# A 16-bit value and its high byte have this bit. Its low byte has it added once more.
WIDE = 1 << 46
MAX_TENSORS = 1 << 15

# Tensor numbers for bytes that are no tensor's. PADDING is a zero that is in no memory.
UNKNOWN, ZERO, PADDING, FIRST_TENSOR = range(4)
_LANES = np.arange(ENTRY)


def tensor_numbers(tags: np.ndarray) -> np.ndarray:
    """Whose elements these are."""
    return tags >> TENSOR_SHIFT


def positions(tags: np.ndarray) -> np.ndarray:
    """Where in their tensors these elements are."""
    return (tags & POSITION_MASK) >> POSITION_SHIFT


def padding_as_zeros(tags: np.ndarray) -> np.ndarray:
    """The tags as they are once they have been stored."""
    return np.where(tensor_numbers(tags) == PADDING, ZERO << TENSOR_SHIFT, tags)


def low_bytes(tags: np.ndarray) -> np.ndarray:
    """The tags of the low bytes of 16-bit values."""
    return tags + (tags & WIDE)


def joined_bytes(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The tags of the 16-bit values in these bytes; unknown where the two do not match."""
    is_value = (high & WIDE != 0) & (low == high + WIDE)
    is_zero = (tensor_numbers(high) < FIRST_TENSOR) & (tensor_numbers(low) == tensor_numbers(high))
    return np.where(is_value | is_zero, high, UNKNOWN)


def single_bytes(tags: np.ndarray) -> np.ndarray:
    """The tags of the 8-bit values in these bytes; unknown for half of a 16-bit one."""
    is_half = tags & 3 * WIDE
    return np.where(is_half, UNKNOWN, tags) if np.count_nonzero(is_half) else tags


class Tagged(NamedTuple):
    """The tags of a tensor, channels first. Each stands for `span` channels in a row: 1 or 16."""

    tags: np.ndarray
    span: int

    def by_channel(self) -> np.ndarray:
        """One tag for each element."""
        if self.span == 1:
            return self.tags
        lanes = _LANES.reshape(-1, *[1] * (self.tags.ndim - 1))
        return (self.tags[:, None] + lanes).reshape(-1, *self.tags.shape[1:])


class TaggedMemory:
    """On-chip memory and DRAM, as arrays with a tag for each entry."""

    def __init__(self, nmem_entries: int, dram_entries: int) -> None:
        self.nmem = np.zeros(nmem_entries + 1, np.int64)
        self.nmem[-1] = PADDING << TENSOR_SHIFT  # what NO_ENTRY finds
        self.dram = np.zeros(dram_entries, np.int64)
        self._table = np.zeros((1024, ENTRY), np.int64)
        self._rows = 0

    def lanes(self, entries: np.ndarray) -> np.ndarray:
        """The tags of the entries' bytes, along a new last axis."""
        is_listed = entries < 0
        if np.count_nonzero(is_listed) == is_listed.size:
            return self._table.take(~entries, axis=0)
        tags = entries[..., None] + _LANES
        tags[is_listed] = self._table.take(~entries[is_listed], axis=0)
        return tags

    def entries(self, lanes: np.ndarray) -> np.ndarray:
        """The opposite of `lanes`."""
        entries = lanes[..., 0].copy()
        is_listed = (lanes != entries[..., None] + _LANES).any(axis=-1)
        first, self._rows = self._rows, self._rows + int(is_listed.sum())
        if self._rows > len(self._table):
            self._table = np.concatenate([self._table[:first], np.zeros((self._rows, ENTRY), int)])
        self._table[first : self._rows] = lanes[is_listed]
        entries[is_listed] = ~np.arange(first, self._rows)
        return entries

    def read_bytes(self, memory: np.ndarray, addresses: np.ndarray) -> np.ndarray:
        """The tags of single bytes of `nmem` or `dram`."""
        entries, lane = memory[addresses // ENTRY], addresses % ENTRY
        return np.where(entries < 0, self._table[~np.minimum(entries, -1), lane], entries + lane)

    def write_bytes(self, memory: np.ndarray, addresses: np.ndarray, tags: np.ndarray) -> None:
        """Change single bytes of `nmem` or `dram`."""
        addresses = addresses.ravel()
        first = addresses.min() // ENTRY
        numbers = addresses // ENTRY - first
        is_touched = np.bincount(numbers) > 0
        touched = np.flatnonzero(is_touched) + first
        lanes = self.lanes(memory[touched])
        skipped = (np.cumsum(~is_touched) + first) * ENTRY  # the bytes that `lanes` leaves out
        np.put(lanes, addresses - skipped[numbers], tags)
        memory[touched] = self.entries(lanes)

    def read(self, place: NmemTensor) -> Tagged:
        """The elements of a tensor in on-chip memory."""
        packing, (channels, rows, columns) = place.packing, place.shape
        tags = self.nmem[place.entries()]
        is_whole = packing.channels == ENTRY and channels % ENTRY == 0
        if is_whole:
            bits_in_use = int(np.bitwise_or.reduce(tags, axis=None))
            is_whole = bits_in_use >= 0
            if is_whole and packing.span == 1 and not bits_in_use & 3 * WIDE:
                return Tagged(tags, ENTRY)
        if not is_whole:
            tags = self.lanes(tags)
        tags = (
            joined_bytes(tags[:, :, ::2], tags[:, :, 1::2])
            if packing.span == 2
            else single_bytes(tags)
        )
        if is_whole:
            return Tagged(tags, ENTRY)
        by_channel = tags.reshape(len(tags), rows, -1, packing.channels).transpose(0, 3, 1, 2)
        return Tagged(by_channel.reshape(-1, *by_channel.shape[2:])[:channels, :, :columns], 1)

    def write(self, place: NmemTensor, values: Tagged) -> None:
        """Store elements in on-chip memory. The rest of their entries becomes zero."""
        packing, numbers, tags = place.packing, place.entries(), values.tags
        is_whole = values.span == packing.channels == ENTRY and place.lanes == ALL_LANES
        if not is_whole:
            groups, rows, count = numbers.shape
            count //= packing.span
            size = (groups * packing.channels, rows, count * packing.columns)
            padded = np.full(size, ZERO << TENSOR_SHIFT)
            padded[: place.shape[0], :, : place.shape[2]] = values.by_channel()
            by_group = padded.reshape(groups, packing.channels, *size[1:])
            tags = by_group.transpose(0, 2, 3, 1).reshape(groups, rows, count, ENTRY)
        if packing.span == 2:
            tags = np.stack([low_bytes(tags), tags], axis=3).reshape(
                *numbers.shape, *tags.shape[3:]
            )
        if not is_whole:
            is_written = place.lanes >> _LANES & 1
            tags = self.entries(np.where(is_written, tags, self.lanes(self.nmem[numbers])))
        self.nmem[numbers] = tags
