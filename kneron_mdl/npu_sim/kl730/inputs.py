"""What one core of a CONV command reads."""

from functools import cache
from typing import NamedTuple

from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl730.nmem import Plane, RingTensor, RingView, read_view
from kneron_mdl.npu_sim.kl730.records import ADD, CONV_RGBA, DEPTHWISE
from kneron_mdl.npu_sim.steps import BY_CHANNEL, BY_CHANNEL_15, RGBA, ceil_div

_PACKINGS = {CONV_RGBA: RGBA, ADD: BY_CHANNEL_15}


class CoreInput(NamedTuple):
    """The operands with their rows of padding, and how their columns are cropped and padded."""

    core: int
    operands: tuple[RingTensor, ...]
    crop: tuple[slice, slice]
    pads: Pads


@cache
def _size_fields(core: int) -> tuple[str, ...]:
    size, pads = (f"FMAP{core}.row", f"FMAP{core}.col"), (f"CPAD{core}.{x}" for x in "tlbr")
    return "CONV.mode", "FMAP.ch", *size, *pads, f"FMCROP{core}.st", f"FMCROP{core}.out"


def core_input(command: Command, core: int, ring_entries: int) -> CoreInput:
    """The input of a core, after checking that its view and its sizes agree."""
    sizes = command.read(_size_fields(core))
    mode, channels, rows, columns, top, left, bottom, right, first, count = sizes
    stem, packing = f"NMEM_FM{core}_", _PACKINGS.get(mode, BY_CHANNEL)
    a = read_view(command, ring_entries, (), stem, "0 1 A1 A2")
    spanned = (a.rows - 1) * command[stem + "2.row_s"] + 3 if mode == DEPTHWISE else a.rows
    used = ceil_div(columns, packing.columns)
    if (
        not 0 < a.entry_count <= ring_entries
        or channels != a.groups * packing.channels
        or (mode == CONV_RGBA and a.groups > 1)
        or not 0 < used <= a.columns
        or top + rows + bottom != spanned
    ):
        raise FormatError(f"the input view of core {core} does not have the input's size")

    def plane(view: RingView, above: int, below: int) -> Plane:
        if above or below or used != view.columns:
            view = view._replace(rows=view.rows - above - below, columns=used)
        return above, view, below

    if mode in (DEPTHWISE, ADD):
        b = read_view(command, ring_entries, (), stem, "0 1 B1 B2")
    if mode == DEPTHWISE:
        tensors: dict[str, tuple[Plane, ...]] = {
            "ABC": (plane(a, top, 0), plane(b, 0, 0), plane(a, 0, bottom))
        }
    elif mode == ADD:
        tensors = {"A": (plane(a, top, bottom),), "B": (plane(b, top, bottom),)}
    else:
        tensors = {"A": (plane(a, top, bottom),)}
    operands = [
        RingTensor(
            packing,
            (channels, a.rows * len(planes), columns),
            planes,
            tuple(f"{stem}{letter}0" for letter in letters),
        )
        for letters, planes in tensors.items()
    ]
    crop = (slice(None), slice(first, first + count if count else None))
    return CoreInput(core, tuple(operands), crop, (0, left, 0, right))
