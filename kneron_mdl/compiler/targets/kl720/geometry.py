"""How tensors lie in the KL720's on-chip memory, and which part of one a command reads."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from kneron_mdl.compiler.planning.ops import Rows
from kneron_mdl.npu_sim.kl720.nmem import ROWS
from kneron_mdl.npu_sim.kl720.sizes import view_columns
from kneron_mdl.npu_sim.steps import ENTRY, Packing, ceil_div

_WIDEST = 56  # entries; the widest view in real streams


class FoldedView(NamedTuple):
    """`lines` lines, folded to `width` entries, which take `columns` columns of the memory."""

    width: int
    lines: int
    columns: int


@cache
def folded_view(planes: int, rows: int, entries: int, multiple: int) -> FoldedView:
    """The view that the vendor's compiler gives such a tensor. Its width has this `multiple`."""
    width = entries
    while width > _WIDEST and rows % ROWS:
        width = ceil_div(width, 2)
    width = ceil_div(width, multiple) * multiple
    return FoldedView(width, planes * rows, view_columns(planes * rows, entries, width))


@dataclass(frozen=True)
class Layout:
    """A tensor as planes of rows of entries, which is also its order in DRAM."""

    packing: Packing
    channels: int
    columns: int
    turns: int = 1  # the commands that each write every so many entries of a line
    row_factor: int = 1  # the stores that each write every so many rows

    @cached_property
    def planes(self) -> int:
        """Its groups of channels, or for an output its channels."""
        return ceil_div(self.channels, self.packing.channels)

    @cached_property
    def entries(self) -> int:
        """In one row of one plane."""
        return ceil_div(self.columns, self.packing.columns)

    @property
    def row_bytes(self) -> int:
        """In one row of all planes."""
        return ENTRY * self.planes * self.entries

    def view(self, rows: int) -> FoldedView:
        """For a band of so many rows."""
        return folded_view(self.planes, rows, self.entries, self.turns)


class Span(NamedTuple):
    """What a command reads along one axis: zeros, `length` held samples from `start`, and zeros."""

    before: int
    start: int
    length: int
    after: int


def span(first: int, length: int, held: Rows) -> Span:
    """For `length` samples from `first` of a tensor, of which those in `held` are on the chip."""
    start, stop = max(first, held[0]), min(first + length, held[1])
    return Span(start - first, start - held[0], stop - start, first + length - stop)
