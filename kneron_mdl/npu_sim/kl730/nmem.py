"""On-chip memory of the KL730 and the KL630: a flat ring of entries, addressed through views."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.steps import (
    ALL_LANES,
    ENTRY,
    NO_ENTRY,
    Deferred,
    NmemTensor,
    Packing,
    Shape,
)


class RingView(NamedTuple):
    """Groups, rows and columns of elements, each of `size` entries that follow each other."""

    ring_entries: int  # a power of two
    starts: tuple[int, ...]  # the rows are dealt out to these in turn
    groups: int
    rows: int
    columns: int
    size: int
    group_step: int  # in entries
    row_step: int
    column_step: int

    @property
    def entry_count(self) -> int:
        """How many entries it lists."""
        return self.groups * self.rows * self.columns * self.size

    def entries(self) -> np.ndarray:
        """The entries' numbers, as (groups, rows, entries in a row)."""
        starts = self.starts
        from_start = _distances(len(starts), *self[2:])
        start = np.resize(starts, self.rows)[:, None] if starts[1:] else starts[0]
        return (from_start + start) & self.ring_entries - 1


@lru_cache(maxsize=32)  # the cores, passes and tiles of a layer share a few
def _distances(
    turns: int, groups: int, rows: int, columns: int, size: int, *steps: int
) -> np.ndarray:
    group_step, row_step, column_step = steps
    row = (np.arange(columns)[:, None] * column_step + np.arange(size)).ravel()
    row_starts = np.arange(groups)[:, None] * group_step + np.arange(rows) // turns * row_step
    return row_starts[..., None] + row


def read_view(
    command: Command, ring_entries: int, starts: tuple[str, ...], stem: str, parts: str
) -> RingView:
    """The view in these start registers, and in the COUNT, DEPTH, STEP and GSTEP registers whose
    names are `stem` and each word of `parts`."""
    return RingView(ring_entries, tuple(command.read(starts)), *command.read(_fields(stem, parts)))


@cache
def _fields(stem: str, parts: str) -> tuple[str, ...]:
    count, depth, step, group_step = (stem + part for part in parts.split())
    sizes = (f"{depth}.chg_num", f"{count}.row_num", f"{count}.col_num", f"{depth}.size")
    return *sizes, group_step, f"{step}.row_offset", f"{step}.col_offset"


Plane = tuple[int, RingView, int]  # rows of zeros, a view whose start is left open, rows of zeros


class RingTensor(NamedTuple):
    """A tensor of a CONV command, wherever it starts. The rows of its planes take turns.

    A depthwise layer has a plane for each row of its kernel; so the three rows under the kernel
    follow each other here, wherever they are stored.
    """

    packing: Packing
    shape: Shape
    planes: tuple[Plane, ...]
    starts: tuple[str, ...]  # the register for each plane
    lanes: int = ALL_LANES

    def placed(self, command: Command) -> NmemTensor:
        """The tensor where a command has it."""
        entries = Deferred(_plane_entries, (self.planes, *command.read(self.starts)))
        return NmemTensor(self.packing, self.shape, entries, lanes=self.lanes)


@lru_cache(maxsize=32)  # passes and groups of outputs come back to the same places
def _plane_entries(planes: tuple[Plane, ...], *starts: int) -> np.ndarray:
    numbers = _plane_distances(planes) + (np.array(starts)[:, None] if starts[1:] else starts[0])
    numbers &= planes[0][1].ring_entries - 1
    for index, (top, view, bottom) in enumerate(planes):
        if top:
            numbers[:, :top, index] = NO_ENTRY
        if bottom:
            numbers[:, top + view.rows :, index] = NO_ENTRY
    return numbers.reshape(len(numbers), -1, numbers.shape[3])


@lru_cache(maxsize=32)
def _plane_distances(planes: tuple[Plane, ...]) -> np.ndarray:
    """How far each entry is from its plane's start, as (groups, rows, planes, entries in a row)."""
    top, first, bottom = planes[0]
    shape = (first.groups, top + first.rows + bottom, len(planes), first.columns * first.size)
    distances = np.zeros(shape, np.int64)
    for index, (top, view, _) in enumerate(planes):
        distances[:, top : top + view.rows, index] = _distances(1, *view[2:])
    return distances


def no_entries(grid: tuple[int, int, int]) -> np.ndarray:
    """The entries of a tensor that is all zeros."""
    return np.full(grid, NO_ENTRY)


class ByteList(NamedTuple):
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
