"""What the tags that a step reads say: which channels of which tensors, and under which kernel."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.npu_sim.lifting.element_tags import (
    AXIS_BITS,
    CHANNEL_MASK,
    FIRST_TENSOR,
    PADDING,
    POSITION_MASK,
    ZERO,
    Tagged,
    positions,
    tensor_numbers,
)
from kneron_mdl.npu_sim.lifting.grids import Source, split_offset

NOWHERE = -1  # the position of padding


class Scrambled(Exception):
    """The elements are not channels of whole tensors, with the same position in each."""


def find_sources(operand: Tagged, weighted: np.ndarray) -> tuple[tuple[Source, ...], np.ndarray]:
    """For (channels, places) tags: the runs of channels, and each place's position.

    A channel that is not `weighted` may hold anything, and then counts as zeros.
    """
    tags, span = operand
    is_real = tensor_numbers(tags[0]) != PADDING
    tags = tags if is_real.all() else tags[:, is_real]
    needed = weighted.reshape(-1, span).any(axis=1)
    numbers = tensor_numbers(tags)
    is_data = numbers.min(axis=1, initial=FIRST_TENSOR) >= FIRST_TENSOR
    if not (is_real.any() and is_data.any()):
        raise Scrambled
    leader = tags[np.argmax(is_data.astype(int) + (is_data & needed))]
    corners = tags[:, 0]
    is_data &= (
        tags - corners[:, None] == (leader & POSITION_MASK) - (leader[0] & POSITION_MASK)
    ).all(axis=1)
    if not is_data.any() or (numbers[needed & ~is_data] != ZERO).any():
        raise Scrambled
    shifts = positions(corners) - positions(leader[:1])
    goes_on = np.where(is_data[1:], np.diff(corners) == span, True) & (is_data[1:] == is_data[:-1])
    starts = [0, *(np.flatnonzero(~goes_on) + 1).tolist()]
    sources = []
    for start, stop in zip(starts, [*starts[1:], len(corners)], strict=True):
        first, count = int(corners[start]) & CHANNEL_MASK, (stop - start) * span
        source = Source(int(numbers[start, 0]), first, first + count, int(shifts[start]))
        sources.append(source if is_data[start] else Source(ZERO, 0, count))
    if len({(s.number, s.shift) for s in sources}) > len({s.number for s in sources}):
        raise Scrambled  # the channels are pixels of one tensor
    places = np.full(len(is_real), NOWHERE)
    places[is_real] = positions(leader)
    return tuple(sources), places


def cut_sources(sources: Sequence[Source], start: int, stop: int) -> tuple[Source, ...]:
    """Channels `start` to `stop - 1` of an operand."""
    pieces = []
    for number, first, last, shift in sources:
        low, high = max(start, 0), min(stop, last - first)
        if low < high:
            at = -low if number == ZERO else first  # zeros always count from 0
            pieces.append(Source(number, at + low, at + high, shift))
        start, stop = start - (last - first), stop - (last - first)
    return tuple(pieces)


def aligned(sources: Sequence[Source], places: np.ndarray, to: np.ndarray) -> tuple[Source, ...]:
    """A second operand's sources, with their shifts counted from the first operand's positions."""
    shift = int(places[0] - to[0])
    if (places - to != shift).any():
        raise Scrambled
    return tuple(s if s.number == ZERO else s._replace(shift=s.shift + shift) for s in sources)


def find_kernel(taps: np.ndarray) -> tuple[list[int], np.ndarray]:
    """From the (taps, results) positions read: each tap's offset, and each result's position."""
    is_real = taps != NOWHERE
    first, *others = np.argsort(-is_real.sum(axis=1), kind="stable").tolist()
    places, offsets = taps[first], [0] * len(taps)
    for tap in others:
        both = is_real[tap] & (places != NOWHERE)
        offsets[tap] = int(taps[tap, both.argmax()] - places[both.argmax()])
        moved = taps[tap] - offsets[tap]
        if not both.any() or (both & (moved != places)).any():
            raise Scrambled
        places = np.where(is_real[tap], moved, places)
    if places.min() < 0:
        raise Scrambled  # a result of nothing but padding has no position
    rows, columns = zip(*map(split_offset, offsets), strict=True)
    middle = ((min(rows) + max(rows)) // 2 << AXIS_BITS) + (min(columns) + max(columns)) // 2
    return [offset - middle for offset in offsets], places + middle
