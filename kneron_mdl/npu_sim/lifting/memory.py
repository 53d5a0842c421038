"""Memory that holds, in place of each entry's bytes, a tag saying whose they are."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.lifting.nodes import NotLiftable, Runs, channel_count, cut, join
from kneron_mdl.npu_sim.steps import BY_CHANNEL, BY_CHANNEL_15, Packing, Shape, ceil_div

# A tag is a source number, a channel group, a row and a column of entries. 0 is "unknown".
_BITS = 14
_MASK = (1 << _BITS) - 1
_ROW, _GROUP, _SOURCE = _BITS, 2 * _BITS, 3 * _BITS
PLACE_BITS = _GROUP  # the row and the column


class Source(NamedTuple):
    """Some channels as stored in one packing. Lanes past the last channel hold nothing known."""

    packing: Packing
    runs: Runs
    columns: int
    lanes: tuple[Runs, ...] = ()  # of an entry filled byte by byte; `runs` end at its first gap
    fill: int | None = None  # without runs: the value of every element


class Window(NamedTuple):
    """The part of whole tensors that a step reads or writes."""

    runs: Runs
    origin: tuple[int, int]
    size: tuple[int, int]
    steps: tuple[int, int] = (1, 1)
    high_byte: bool | None = None  # which byte of 15-bit values is read, if only one is

    @property
    def width(self) -> int:
        return self.runs[0].node.width

    def complete(self, channels: int) -> "Window":
        """Itself, after checking that it has that many channels and all columns."""
        if channel_count(self.runs) < channels:
            raise NotLiftable("its result depends on padding channels or on stale memory")
        if self.origin[1] or self.size[1] != self.width or self.high_byte is not None:
            raise NotLiftable("it takes only some columns of a tensor")
        return self

    def close(self, rows: int) -> None:
        for run in self.runs:
            run.node.height.close(rows)


class Tags:
    """Makes tags, and finds the windows that arrays of them stand for."""

    def __init__(self) -> None:
        self.sources = [Source(Packing(1, 1), (), 0)]
        self._numbers: dict[Source, int] = {}

    def make(self, packing: Packing, window: Window, grid: Shape, skip: int = 0) -> np.ndarray:
        """The tags of a (groups, rows, entries) array that holds `window`, less `skip` groups."""
        row = window.origin[0]
        if window.origin[1] or window.steps != (1, 1):
            raise NotLiftable("it copies only some columns or rows of a tensor")
        runs, group = window.runs, 0
        node, start, stop = runs[0]
        if not (
            runs[1:]
            or start % packing.channels
            or (stop % packing.channels and stop < node.channels)
        ):
            # The same entry must get the same tag, whatever chunk of channels it is stored in.
            runs, group = node.whole, start // packing.channels
        group += skip
        if max(group + grid[0], row + grid[1], grid[2]) > _MASK:
            raise NotLiftable(f"a tensor has more than {_MASK} rows, columns or channel groups")
        first = self.first_tag(Source(packing, runs, window.size[1]))
        tags = _pattern(grid, (1, 1)) + (first | group << _GROUP | row << _ROW)
        tags[ceil_div(channel_count(window.runs), packing.channels) - skip :] = 0
        return tags

    def first_tag(self, source: Source) -> int:
        """The tag of a source's first entry."""
        number = self._numbers.setdefault(source, len(self.sources))
        if number == len(self.sources):
            self.sources.append(source)
        return number << _SOURCE

    def filled(self, packing: Packing, value: int) -> int:
        """The tag of entries in which every element is `value`."""
        return self.first_tag(Source(packing, (), 0, fill=value))

    @staticmethod
    def group_of(tag: int) -> int:
        return tag >> _GROUP & _MASK

    def source_of(self, tag: int) -> Source:
        return self.sources[tag >> _SOURCE]

    def window(
        self, tags: np.ndarray, packing: Packing, shape: Shape, steps: tuple[int, int] = (1, 1)
    ) -> Window:
        """The window whose channels are the longest known beginning of those in `tags`."""
        corners = tags[:, 0, 0].tolist()
        starts = [
            i for i, tag in enumerate(corners) if not i or tag - corners[i - 1] != 1 << _GROUP
        ]
        corner = corners[0] & (1 << _GROUP) - 1
        stored = self.source_of(corners[0]).packing
        one_byte = (packing, stored) == (BY_CHANNEL, BY_CHANNEL_15)
        span = 2 if one_byte else packing.span
        if packing == BY_CHANNEL and shape[2] > 1:  # a view may skip another tensor's entries
            steps = steps[0], min(max(tags.item(0, 0, 1) - corners[0], 1), _MASK)
        elif one_byte:
            steps = steps[0], 2
        column, byte = divmod(corner & _MASK, span)
        across, uneven = divmod(steps[1], 2) if one_byte else (steps[1], byte)
        origin = (corner >> _ROW, column * packing.columns)
        last_column = origin[1] + (shape[2] - 1) * across
        runs: Runs = ()
        for start, stop in zip(starts, [*starts[1:], len(corners)], strict=True):
            tag = corners[start]
            source = self.source_of(tag)
            first, wanted = (
                (tag >> _GROUP & _MASK) * packing.channels,
                (stop - start) * packing.channels,
            )
            found = cut(source.runs, first, first + wanted)
            known = tags[start : start + ceil_div(channel_count(found), packing.channels)]
            if not (
                found
                and not uneven
                and source.packing == (stored if one_byte else packing)
                and last_column < source.columns
                and tag & (1 << _GROUP) - 1 == corner
                and found[0].node.width == (runs or found)[0].node.width
                and not np.count_nonzero(known - _pattern(known.shape, steps) != tag)
            ):
                break
            runs += found
            if channel_count(found) < wanted:
                break
        if not runs:
            raise NotLiftable("it reads memory that holds no tensor of that shape and layout")
        high_byte = bool(byte) if one_byte else None
        return Window(
            join(cut(runs, 0, shape[0])), origin, shape[1:], (steps[0], across), high_byte
        )

    def elements(
        self, tags: np.ndarray, needed: np.ndarray
    ) -> tuple[Runs, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For entries in any order: the channels they come from, and each byte's (c, y, x) in them.

        A byte that holds nothing known has the channel -1, as do those of a source of which no
        byte is `needed`: they may be left over from earlier layers.
        """
        numbers, lanes = tags >> _SOURCE, np.arange(16)
        channel, column = np.full((2, len(tags), 16), -1)
        row = np.repeat((tags >> _ROW & _MASK)[:, None], 16, axis=1)
        runs: Runs = ()
        for number in dict.fromkeys(
            numbers[needed.reshape(-1, 16).any(axis=1)].tolist() or [int(numbers[0])]
        ):
            source, chosen = self.sources[number], numbers == number
            packing = source.packing
            if not source.runs or packing.dtype != "int8":
                continue
            own = tags[chosen, None]
            c = (own >> _GROUP & _MASK) * packing.channels + lanes % packing.channels
            x = (own & _MASK) * packing.columns + lanes // packing.channels
            known = (c < channel_count(source.runs)) & (x < source.columns)
            channel[chosen], column[chosen] = np.where(known, c + channel_count(runs), -1), x
            runs += source.runs
        return join(runs), (channel.ravel(), row.ravel(), column.ravel())


def split_tags(tags: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each tag's source number, channel group, row and column."""
    return tags >> _SOURCE, tags >> _GROUP & _MASK, tags >> _ROW & _MASK, tags & _MASK


def irregular_groups(tags: np.ndarray) -> list[int]:
    """The channel groups that start with something known, and do not simply go on from there."""
    corners = tags[:, :1, :1]
    differs = (tags - corners != _pattern((1, *tags.shape[1:]), (1, 1))).any(axis=(1, 2))
    return list(np.flatnonzero(differs & (corners.ravel() != 0)))


@lru_cache(maxsize=16)
def _pattern(grid: tuple[int, ...], steps: tuple[int, int]) -> np.ndarray:
    """How far each tag of a window is from the first."""
    groups = np.arange(grid[0], dtype=np.int64) << _GROUP
    plane = (np.arange(grid[1]) * (steps[0] << _ROW))[:, None] + np.arange(grid[2]) * steps[1]
    return (groups[:, None] + plane.ravel()).reshape(grid)
