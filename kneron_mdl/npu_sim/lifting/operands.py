"""What the tags that a step reads say: which channels of which tensors, and under which kernel."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.npu_sim.lifting.element_tags import (
    AXIS_BITS,
    CHANNEL_MASK,
    FIRST_TENSOR,
    PADDING,
    POSITION_MASK,
    POSITION_SHIFT,
    TENSOR_SHIFT,
    ZERO,
    Tagged,
    positions,
    tensor_numbers,
)
from kneron_mdl.npu_sim.lifting.grids import Source, split_offset

NOWHERE = -1  # the position of padding
_ZEROS, _FIRST_DATA = ZERO << TENSOR_SHIFT, FIRST_TENSOR << TENSOR_SHIFT


class Scrambled(Exception):
    """The elements are not channels of whole tensors, with the same position in each."""


def find_sources(operand: Tagged, weighted: np.ndarray) -> tuple[tuple[Source, ...], np.ndarray]:
    """For (channels, places) tags: the runs of channels, and each place's position.

    A channel that is not `weighted` may hold anything, and then counts as zeros.
    """
    tags, span = operand
    is_real = tensor_numbers(tags[0]) != PADDING
    is_padded = np.count_nonzero(is_real) < len(is_real)
    tags = tags.compress(is_real, axis=1) if is_padded else tags
    if not tags.size:
        raise Scrambled
    corners = tags[:, 0].tolist()
    leader, is_data = _in_order(tags, corners, weighted, span) or _in_any_order(
        tags, weighted, span
    )
    sources = _runs(corners, is_data, span, leader.item(0))
    if len({(s.number, s.shift) for s in sources}) > len({s.number for s in sources}):
        raise Scrambled  # the channels are pixels of one tensor
    if not is_padded:
        return sources, leader
    places = np.full(len(is_real), NOWHERE)
    places[is_real] = leader
    return sources, places


def _in_order(
    tags: np.ndarray, corners: list[int], weighted: np.ndarray, span: int
) -> tuple[np.ndarray, list[bool]] | None:
    """`_in_any_order` for the usual operand: data with weights first, and none after a gap."""
    is_data, has_weight = [corner >= _FIRST_DATA for corner in corners], weighted.tobytes()
    count = sum(is_data)
    if not (count and all(is_data[:count]) and 1 in has_weight[:span]):
        return None
    leader = tags[0] & POSITION_MASK
    rest = tags[:count] - leader
    if 1 in has_weight[count * span :] or np.count_nonzero(rest != rest[:, :1]):
        return None
    return leader >> POSITION_SHIFT, is_data


def _in_any_order(
    tags: np.ndarray, weighted: np.ndarray, span: int
) -> tuple[np.ndarray, list[bool]]:
    """The positions in the first row that matters, and which rows hold data at those."""
    needed = weighted.reshape(-1, span).any(axis=1)
    is_data = tags.min(axis=1) >= _FIRST_DATA
    leader = positions(tags[np.argmax(is_data * (1 + needed))])
    is_data &= (tags - tags[:, :1] == leader - leader[0] << POSITION_SHIFT).all(axis=1)
    if not is_data.any() or (tensor_numbers(tags[needed & ~is_data]) != ZERO).any():
        raise Scrambled
    return leader, is_data.tolist()


def _runs(corners: list[int], is_data: list[bool], span: int, origin: int) -> tuple[Source, ...]:
    """The runs of channels among the first tags of rows that stand for `span` channels each."""
    runs: list[list[int]] = []  # the first tag, and the number of channels
    for corner, is_own in zip(corners, is_data, strict=True):
        tag = corner if is_own else _ZEROS
        if runs and tag == (sum(runs[-1]) if is_own else runs[-1][0]):
            runs[-1][1] += span
        else:
            runs.append([tag, span])
    sources = []
    for tag, count in runs:
        first, place = tag & CHANNEL_MASK, (tag & POSITION_MASK) >> POSITION_SHIFT
        shift = 0 if tag == _ZEROS else place - origin
        sources.append(Source(tag >> TENSOR_SHIFT, first, first + count, shift))
    return tuple(sources)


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
    is_inner = is_real.all(axis=0)
    if is_inner.any():  # one result shows all offsets
        shown = taps[:, is_inner.argmax()]
        offsets = (shown - shown[0]).tolist()
    else:
        offsets = _offsets_by_pairs(taps, is_real)
    moved = taps - np.array(offsets)[:, None]
    places = np.where(is_real, moved, NOWHERE).max(axis=0)
    if (is_real & (moved != places)).any():
        raise Scrambled
    if places.min() < 0:
        raise Scrambled  # a result of nothing but padding has no position
    rows, columns = zip(*map(split_offset, offsets), strict=True)
    middle = ((min(rows) + max(rows)) // 2 << AXIS_BITS) + (min(columns) + max(columns)) // 2
    return [offset - middle for offset in offsets], places + middle


def _offsets_by_pairs(taps: np.ndarray, is_real: np.ndarray) -> list[int]:
    """Each tap's offset, from a result that it shares with one whose offset is known."""
    first, *others = np.argsort(-is_real.sum(axis=1), kind="stable").tolist()
    places, offsets = taps[first], [0] * len(taps)
    for tap in others:
        both = is_real[tap] & (places != NOWHERE)
        if not both.any():
            raise Scrambled
        offsets[tap] = int(taps[tap, both.argmax()] - places[both.argmax()])
        places = np.where(is_real[tap], taps[tap] - offsets[tap], places)
    return offsets
