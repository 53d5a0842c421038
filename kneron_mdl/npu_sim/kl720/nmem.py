"""The KL720's on-chip memory: 2048 columns of 32 entries, addressed through views."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.steps import Shape, consecutive

ROWS, COLUMNS = 32, 2048


@dataclass(frozen=True)
class LineView:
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
        fields = ("0.offset_x", "0.offset_y", "1.h", "1.w", "2.s", "2.offset_s")
        return cls(*(command[f"NMEM_{name}{field}"] for field in fields))

    def entries(self, lines: np.ndarray, count: int) -> np.ndarray:
        """The numbers of the entries of lines of `count` elements, along a new last axis."""
        last = (count - 1) * self.s + self.offset_s
        strips = consecutive(lines + self.offset_y, last // self.w + 1, max(self.h, 1))
        columns = consecutive(strips // ROWS * self.w + self.offset_x, min(self.w, last + 1))
        numbers = columns & COLUMNS - 1
        numbers += ((strips & ROWS - 1) * COLUMNS)[..., None]
        return numbers.reshape(*lines.shape, -1)[..., self.offset_s : last + 1 : self.s]


@lru_cache(maxsize=8)  # what one command stores, the next one mostly reads
def tensor_entries(
    view: LineView, grid: Shape, line: int, group_step: int, row_step: int
) -> np.ndarray:
    """The entries of (channel groups, rows, entries in a row), with steps counted in lines."""
    groups, rows, count = grid
    return view.entries(consecutive(line + np.arange(groups) * group_step, rows, row_step), count)
