"""The layouts, and the slot that each element of a tensor takes in one."""

import math
from functools import lru_cache
from typing import NamedTuple

from kneron_mdl._support.alignment import round_up
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.parser.model import Tensor

MAX_BYTES = 1 << 31
MAX_RANK = 16
ENTRY_BYTES = 16


class Layout(NamedTuple):
    """How a layout arranges and stores its values."""

    dtype: str  # of one slot, as numpy names it
    columns: int = 1  # a row is padded to a multiple of this
    channels: int = 1  # this many lie side by side
    split: bool = False  # HL: seven low and eight high bits, in a pair of entries
    compact: bool = False  # all channel groups of a pixel are adjacent

    @property
    def slot_bytes(self) -> int:
        """The size of one stored value."""
        return int(self.dtype[-1])


LAYOUTS = {
    "16W1C8B": Layout("i1", columns=16),
    "16W1C8BHL": Layout("<i2", columns=16, split=True),
    "4W4C8B": Layout("i1", columns=4, channels=4),
    "4W4C8BHL": Layout("<i2", columns=4, channels=4, split=True),
    "1W16C8B": Layout("i1", channels=16),
    "1W16C8BHL": Layout("<i2", channels=16, split=True),
    "1W16C8B_CH_COMPACT": Layout("i1", channels=16, compact=True),
    "1W16C8BHL_CH_COMPACT": Layout("<i2", channels=16, split=True, compact=True),
    "8W1C16B": Layout("<i2", columns=8),
    "RAW8B": Layout("i1"),
    "RAW16B": Layout("<i2"),
    "RAW_FLOAT": Layout("<f4"),
    "HW4C8B_KEEP_A": Layout("i1", channels=4),
    "HW4C8B_DROP_A": Layout("i1", channels=4),
    "HW1C8B": Layout("i1"),
    "HW1C16B_LE": Layout("<i2"),
    "HW1C16B_BE": Layout(">i2"),
}
PARTIAL_SUMS = "PS_1W16C24B"


class SlotMap(NamedTuple):
    """Where the elements lie, counted in slots.

    Along `group_axis`, index `i` is at `(i // group) * group_stride + i % group`; along any
    other axis it is at `i * stride`.
    """

    layout: Layout
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    slots: int
    even_only: bool  # bit 0 of a value is cleared
    group_axis: int | None = None
    group_stride: int = 0

    @property
    def size_bytes(self) -> int:
        """The size of the whole tensor, padding included."""
        size = self.slots * self.layout.slot_bytes
        return round_up(size, 2 * ENTRY_BYTES) if self.layout.split else size


def find_layout(name: str) -> Layout:
    """The layout of this name."""
    if name == PARTIAL_SUMS:
        raise UnsupportedError(
            f"{name} holds 24-bit partial sums whose byte order is not public, "
            "so it cannot be converted"
        )
    if name not in LAYOUTS:
        raise UnsupportedError(f"unknown layout {name!r}; the known ones are {', '.join(LAYOUTS)}")
    return LAYOUTS[name]


def place(tensor: Tensor, target: str) -> SlotMap:
    """Where the chip `target` keeps each element of the tensor."""
    strides = None if tensor.strides is None else tuple(tensor.strides)
    return _place(tensor.layout, tuple(tensor.shape), strides, target)


@lru_cache(maxsize=1024)
def _place(
    name: str, shape: tuple[int, ...], strides: tuple[int, ...] | None, target: str
) -> SlotMap:
    layout, chip = find_layout(name), find_chip(target)
    if chip.format_number(name) is None:
        known = ", ".join(known for _, known in chip.formats) or "none that is public"
        raise UnsupportedError(f"the {chip.name} has no layout {name}; it has {known}")
    if not 1 <= len(shape) <= MAX_RANK or min(shape) < 1:
        raise FormatError(f"a tensor needs 1 to {MAX_RANK} axes of positive length, not {shape}")

    even_only = layout.split or name in chip.even_layouts
    if strides is not None:
        slot_map = _place_by_strides(layout, shape, strides, even_only)
    elif chip.strided and len(shape) == 4 and (layout.channels != 4 or shape[1] <= 4):
        slot_map = _place_by_strides(layout, shape, _natural_strides(layout, shape), even_only)
    elif layout.columns == layout.channels == 1:
        flat = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        slot_map = SlotMap(layout, shape, flat, math.prod(shape), even_only)
    elif chip.strided:
        raise UnsupportedError(f"{name} with the shape {shape} needs strides on the {chip.name}")
    else:
        columns = chip.rgba_alignment if layout.channels == 4 else layout.columns
        slot_map = _place_in_groups(layout, shape, columns, chip.rows_first, even_only)
    if slot_map.size_bytes > MAX_BYTES:
        raise FormatError(
            f"the shape {shape} takes {slot_map.size_bytes} bytes in {name}; "
            f"the limit is {MAX_BYTES}"
        )
    return slot_map


def _place_in_groups(
    layout: Layout, shape: tuple[int, ...], columns: int, rows_first: bool, even_only: bool
) -> SlotMap:
    if len(shape) != 4:
        raise FormatError(f"this layout needs a shape (N, C, H, W), not {shape}")
    batch, channels, height, width = shape
    line = round_up(width, columns) * layout.channels
    groups = -(-channels // layout.channels)
    image = groups * height * line
    row_stride, group_stride = (groups * line, line) if rows_first else (line, height * line)
    if layout.channels == 1:
        strides = (image, group_stride, row_stride, 1)
        return SlotMap(layout, shape, strides, batch * image, even_only)
    strides = (image, 1, row_stride, layout.channels)
    return SlotMap(layout, shape, strides, batch * image, even_only, 1, group_stride)


def _natural_strides(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    _, channels, height, width = shape
    width = round_up(width, layout.columns)
    if layout.channels == 1:
        return channels * height * width, height * width, width, 1
    pixel = round_up(channels, layout.channels) if layout.compact else layout.channels
    return height * width * pixel, 1, width * pixel, pixel


def _place_by_strides(
    layout: Layout, shape: tuple[int, ...], strides: tuple[int, ...], even_only: bool
) -> SlotMap:
    if len(strides) != len(shape) or min(strides) < 0:
        raise FormatError(f"the strides {strides} do not suit the shape {shape}")
    if layout.channels != 16 or layout.compact:
        return SlotMap(layout, shape, strides, _span(shape, strides), even_only)

    # These strides describe one group of sixteen channels; the groups follow each other.
    if 1 not in strides:
        raise FormatError(f"the strides {strides} have no channel axis: none of them is 1")
    axis = max(index for index, stride in enumerate(strides) if stride == 1)
    one_group = (*shape[:axis], min(shape[axis], 16), *shape[axis + 1 :])
    group_slots = max(_span(one_group, strides), 16)
    slots = -(-shape[axis] // 16) * group_slots
    return SlotMap(layout, shape, strides, slots, even_only, axis, group_slots)


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The slots that strided axes cover, once it is sure that no two elements share one."""
    extent = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride < extent:
            raise FormatError(f"with the strides {strides}, elements of the shape {shape} overlap")
        extent += (length - 1) * stride
    return max(extent, *(stride * length for stride, length in zip(strides, shape, strict=True)))
