"""The KL520's on-chip memory: two banks of 32 rows by 512 entries, addressed through views."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.steps import (
    BY_CHANNEL,
    BY_COLUMN,
    BY_COLUMN_16,
    BY_EIGHT,
    Packing,
    Shape,
    ceil_div,
    consecutive,
)

ROWS, COLUMNS = 32, 512
PACKINGS = {8: BY_COLUMN, 0: BY_COLUMN_16, 9: BY_EIGHT, 10: BY_CHANNEL}  # by NEXT1.format


class BankView(NamedTuple):
    """`h` lines of `w * strips` entries, whose vertical strips are stored one after another."""

    bank: int
    offset_x: int
    w: int
    h: int
    strips: int

    @classmethod
    def of(cls, command: Command, name: str) -> "BankView":
        return cls._make(command.read(_view_fields(name)))

    def problem(self, name: str, lines: int, entries: int) -> str | None:
        """Why the view cannot hold that many lines of that many entries, if it cannot."""
        end = self.offset_x + ceil_div(self.h * self.strips, ROWS) * self.w
        if end > COLUMNS:
            return f"its {name} view ends at column {end} of {COLUMNS} in on-chip memory"
        if not (0 < lines <= self.h and 0 < entries <= self.w * self.strips):
            return (
                f"it uses {lines} lines of {entries} entries, but its {name} view has "
                f"{self.h} of {self.w * self.strips}"
            )
        return None

    def entries(self, lines: np.ndarray, count: int) -> np.ndarray:
        """The numbers of the first `count` entries of each line, along a new last axis."""
        stacked = lines[..., None] + np.arange(ceil_div(count, self.w)) * self.h
        corner = (self.bank - 1) * ROWS * COLUMNS + self.offset_x
        starts = (stacked & ROWS - 1) * COLUMNS + (stacked // ROWS * self.w + corner)
        return consecutive(starts, self.w).reshape(*lines.shape, -1)[..., :count]


@cache
def _view_fields(name: str) -> tuple[str, ...]:
    parts = ("0.config", "0.offset_x", "1.w", "1.h", "2.l")
    return tuple(f"NMEM_{name}{part}" for part in parts)


def line_count(packing: Packing, shape: Shape) -> int:
    """The lines of a view that a tensor takes."""
    groups, rows, _ = packing.grid(shape)
    return rows * (ceil_div(groups, 4) * 4 if packing == BY_CHANNEL else groups)


@lru_cache(maxsize=32)  # the bands of a layer use the same few places
def tensor_entries(view: BankView, packing: Packing, shape: Shape, first_line: int) -> np.ndarray:
    """A tensor's entries, as (channel groups, rows, entries in a row)."""
    return view.entries(first_line + _tensor_lines(packing, shape), packing.grid(shape)[2])


def down_the_columns(view: BankView, lines: int, count: int) -> np.ndarray:
    """A dense layer's input: the first entry of every line, then the second, and so on."""
    return view.entries(np.arange(lines), count).T.reshape(-1, 1, 1)


def _tensor_lines(packing: Packing, shape: Shape) -> np.ndarray:
    """The line of each channel group and row."""
    rows = shape[1]
    lines = np.arange(line_count(packing, shape))
    if packing == BY_CHANNEL:  # the four groups of 64 channels take turns within a row
        return lines.reshape(-1, rows, 4).transpose(0, 2, 1).reshape(-1, rows)
    return lines.reshape(-1, rows)
