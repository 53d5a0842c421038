"""The KL720's on-chip memory: 2048 columns of 32 entries, addressed through views."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.steps import ENTRY, Shape, consecutive

ROWS, COLUMNS = 32, 2048
_FEW_ENTRIES = 1024  # for more, working strip by strip is worth its further calls into numpy


class LineView(NamedTuple):
    """`h` lines of elements, folded into strips of `w` entries, which are stacked 32 deep."""

    offset_x: int
    offset_y: int
    h: int
    w: int
    s: int  # entries from one element to the next
    offset_s: int

    @classmethod
    def of(cls, command: Command, name: str) -> "LineView":
        """The view of that name, as a command finds it."""
        return cls._make(command.read(_view_fields(name)))

    def entries(self, lines: np.ndarray, count: int) -> np.ndarray:
        """The numbers of the entries of lines of `count` elements, along a new last axis."""
        if lines.size * count <= _FEW_ENTRIES:
            strip, column = _along_a_line(count, max(self.h, 1), self.w, self.s, self.offset_s)
            strips = np.add.outer(lines + self.offset_y, strip)
            columns = strips // ROWS * self.w + (column + self.offset_x)
            return np.asarray(columns & COLUMNS - 1 | (strips & ROWS - 1) * COLUMNS)
        last = (count - 1) * self.s + self.offset_s
        strips = consecutive(lines + self.offset_y, last // self.w + 1, max(self.h, 1))
        columns = consecutive(strips // ROWS * self.w + self.offset_x, min(self.w, last + 1))
        numbers = columns & COLUMNS - 1
        numbers += ((strips & ROWS - 1) * COLUMNS)[..., None]
        return numbers.reshape(*lines.shape, -1)[..., self.offset_s : last + 1 : self.s]


@lru_cache(maxsize=16)
def _along_a_line(count: int, h: int, w: int, s: int, offset_s: int) -> tuple[np.ndarray, ...]:
    """How many lines further on each element's strip is, and the element's column in it."""
    strip, column = np.divmod(np.arange(count) * s + offset_s, w)
    return strip * h, column


@cache
def _view_fields(name: str) -> tuple[str, ...]:
    fields = ("0.offset_x", "0.offset_y", "1.h", "1.w", "2.s", "2.offset_s")
    return tuple(f"NMEM_{name}{field}" for field in fields)


@lru_cache(maxsize=16)  # the groups of a convolution take turns in a few places
def tensor_entries(
    view: LineView, grid: Shape, line: int, group_step: int, row_step: int
) -> np.ndarray:
    """The entries of (channel groups, rows, entries in a row), with steps counted in lines."""
    numbers = _from_first_column(LineView(0, *view[1:]), grid, line, group_step, row_step)
    return np.asarray(numbers + view.offset_x & COLUMNS - 1 | numbers & -COLUMNS)


@lru_cache(maxsize=64)  # the layers of a stage differ only in the column where they start
def _from_first_column(
    view: LineView, grid: Shape, line: int, group_step: int, row_step: int
) -> np.ndarray:
    groups, rows, count = grid
    if groups == 1:
        return view.entries(np.arange(line, line + rows * row_step, row_step)[None], count)
    return view.entries(consecutive(line + np.arange(groups) * group_step, rows, row_step), count)


@lru_cache(maxsize=8)
def transfer_entries(
    view: LineView, grid: Shape, pitches: Shape, first_line: int
) -> tuple[np.ndarray, np.ndarray]:
    """A transfer's entries in DRAM and on the chip, as (planes, lines, entries in a line).

    The pitches are those of a plane and a line in DRAM, and of a plane in on-chip lines.
    """
    (planes, lines, count), (plane_pitch, line_pitch, plane_lines) = grid, pitches
    plane, line = np.arange(planes)[:, None], np.arange(lines)
    starts = (plane * plane_pitch + line * line_pitch) // ENTRY
    on_chip = view.entries(first_line + plane * plane_lines + line, count)
    return starts[..., None] + np.arange(count), on_chip
