"""On-chip memory of the KL730 and the KL630: a flat ring of entries, addressed through views."""

from dataclasses import dataclass

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.steps import ENTRY, NO_ENTRY


@dataclass(frozen=True)
class RingView:
    """Groups, rows and columns of elements, each of `size` entries that follow each other."""

    starts: tuple[int, ...]  # the rows are dealt out to these in turn
    groups: int
    rows: int
    columns: int
    size: int
    steps: tuple[int, int, int]  # in entries, to the next group, row and column
    ring_entries: int

    @classmethod
    def of(
        cls,
        command: Command,
        ring_entries: int,
        starts: tuple[str, ...],
        count: str,
        depth: str,
        step: str,
        group_step: str,
    ) -> "RingView":
        """The view in the registers with these names."""
        return cls(
            tuple(command[start] for start in starts),
            command[f"{depth}.chg_num"],
            command[f"{count}.row_num"],
            command[f"{count}.col_num"],
            command[f"{depth}.size"],
            (command[group_step], command[f"{step}.row_offset"], command[f"{step}.col_offset"]),
            ring_entries,
        )

    @property
    def entry_count(self) -> int:
        """How many entries it lists."""
        return self.groups * self.rows * self.columns * self.size

    def entries(self) -> np.ndarray:
        """The entries' numbers, as (groups, rows, entries in a row)."""
        group_step, row_step, column_step = self.steps
        turn, start = np.divmod(np.arange(self.rows), len(self.starts))
        rows = np.array(self.starts)[start] + turn * row_step
        row = (np.arange(self.columns)[:, None] * column_step + np.arange(self.size)).ravel()
        numbers = (np.arange(self.groups)[:, None] * group_step + rows)[..., None] + row
        return numbers % self.ring_entries


def padded_rows(planes: tuple[tuple[int, RingView, int], ...]) -> np.ndarray:
    """The entries of (rows of zeros, view, rows of zeros) for each plane, their rows taking turns.

    A depthwise layer has a plane for each row of its kernel; so the three rows under the kernel
    follow each other here, wherever they are stored.
    """
    top, first, bottom = planes[0]
    shape = (first.groups, top + first.rows + bottom, len(planes), first.columns * first.size)
    numbers = np.full(shape, NO_ENTRY)
    for index, (top, view, _) in enumerate(planes):
        numbers[:, top : top + view.rows, index] = view.entries()
    return numbers.reshape(shape[0], -1, shape[3])


def no_entries(grid: tuple[int, int, int]) -> np.ndarray:
    """The entries of a tensor that is all zeros."""
    return np.full(grid, NO_ENTRY)


@dataclass(frozen=True)
class ByteList:
    """One side of a free transfer: `lines` lines of `length` bytes, each cut into runs."""

    start: int
    lines: int
    line_step: int
    length: int
    run_length: int
    run_step: int
    byte_step: int

    @classmethod
    def of(cls, command: Command, stem: str) -> "ByteList":
        """The list in the registers NMEM_FTR or NMEM_FTW."""
        return cls(*(command[f"{stem}{number}"] for number in (16, 5, 6, 4, 0, 3, 1)))

    def addresses(self, ring_entries: int) -> np.ndarray:
        """The bytes' addresses in on-chip memory, in order."""
        run, place = np.divmod(np.arange(self.length), self.run_length)
        line = run * self.run_step + place * self.byte_step
        starts = self.start + np.arange(self.lines)[:, None] * self.line_step
        return (starts + line).ravel() % (ring_entries * ENTRY)
