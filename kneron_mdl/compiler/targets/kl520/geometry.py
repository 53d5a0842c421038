"""How tensors lie in the KL520's on-chip memory and in DRAM."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from kneron_mdl._support.alignment import round_up
from kneron_mdl.npu_sim.steps import Shape, ceil_div

ENTRY_BYTES = 16
BANK_ROWS, BANK_COLUMNS = 32, 512

# What the register fields hold.
MAX_SIDE = 8191
MAX_STRIPS = MAX_LINE_OFFSET = 4095
MAX_DMA_LENGTH = 65535

# The largest values in real streams.
SEEN_ROWS, SEEN_COLUMNS, SEEN_CHANNELS = 61, 224, 2048
SEEN_DMA_LENGTH, SEEN_DENSE_LINES = 32768, 128
BOARD_STRIP, SEEN_STRIP, NARROWEST_STRIP = 28, 56, 7


class Format(IntEnum):
    """The on-chip formats, with the numbers of `NEXT1.format`."""

    SEQ16 = 0
    SEQ8 = 8
    COL8 = 9
    CHNL8 = 10
    RGBA8 = 16  # the model's input; nothing stores it


@dataclass(frozen=True, slots=True)
class View:
    """`lines` lines of `strips * width` entries, the strips stored one after another."""

    width: int
    lines: int
    strips: int = 1

    @property
    def columns(self) -> int:
        """The columns of a bank that it takes."""
        return ceil_div(self.lines * self.strips, BANK_ROWS) * self.width

    @property
    def line_bytes(self) -> int:
        return ENTRY_BYTES * self.width * self.strips


@dataclass(frozen=True, slots=True)
class Layout:
    """One row of a tensor: `groups` times `lines` lines, each of `strips * width` entries."""

    format: Format
    width: int
    strips: int
    groups: int
    lines: int = 1

    @property
    def row_bytes(self) -> int:
        return ENTRY_BYTES * self.width * self.strips * self.groups * self.lines

    def compute_view(self, rows: int) -> View:
        """The view in which a CONV reads or stores a band: group, then row."""
        return View(self.width, self.groups * self.lines * rows, self.strips)

    def transfer_view(self, rows: int) -> View | None:
        """The same entries as row, then group, so that a band is one piece of DRAM."""
        view = View(self.width, self.lines * rows, self.strips * self.groups)
        if view.line_bytes > SEEN_DMA_LENGTH and view.lines == 1:
            return View(self.width, view.strips)
        fits = view.line_bytes <= MAX_DMA_LENGTH and view.strips <= MAX_STRIPS
        return view if fits else None


def layout_of(format: Format, shape: Shape, uncut: bool = False) -> Layout:
    """`uncut` keeps a line in one strip, as the input of a dense layer needs."""
    channels, _, columns = shape
    if format == Format.RGBA8:
        return Layout(format, 4, ceil_div(columns, 16), 1)
    if format == Format.COL8:
        return Layout(format, *_strips(ceil_div(columns, 2)), ceil_div(channels, 8))
    if format == Format.CHNL8:
        width, strips = (columns, 1) if uncut else _strips(columns)
        return Layout(format, width, strips, ceil_div(channels, 64), lines=4)
    return Layout(format, ceil_div(columns, 16 if format == Format.SEQ8 else 8), 1, channels)


@cache
def _strips(entries: int) -> tuple[int, int]:
    """Width and count. Equal strips come first, and among them widths that ran on boards."""
    for widest in (BOARD_STRIP, SEEN_STRIP):
        if entries <= widest:
            return entries, 1
        for width in range(widest, NARROWEST_STRIP - 1, -1):
            if entries % width == 0:
                return width, entries // width
    count = ceil_div(entries, BOARD_STRIP)
    return ceil_div(entries, count), count


def scratch_view(padded_rows: int, padded_columns: int, row_multiple: int, planes: int) -> View:
    """Where a convolution keeps its partial sums, `planes` output channels at a time."""
    return View(ceil_div(padded_columns, 8), round_up(padded_rows, row_multiple) * planes)
