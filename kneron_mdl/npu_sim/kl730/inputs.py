"""What one core of a CONV command reads."""

from collections.abc import Callable, Hashable
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.isa import Command, InstructionSet
from kneron_mdl.npu_sim.kl730.nmem import RingView, padded_rows, read_view
from kneron_mdl.npu_sim.kl730.records import ADD, CONV_RGBA, DEPTHWISE
from kneron_mdl.npu_sim.steps import BY_CHANNEL, BY_CHANNEL_15, RGBA, Deferred, NmemTensor, ceil_div

_PACKINGS = {CONV_RGBA: RGBA, ADD: BY_CHANNEL_15}


class CoreInput(NamedTuple):
    """The operands with their rows of padding, and how their columns are cropped and padded."""

    core: int
    operands: tuple[NmemTensor, ...]
    crop: tuple[slice, slice]
    pads: Pads


class CoreInputs:
    """Works out each distinct input once: loops and passes come back to the same ones."""

    def __init__(self, ring_entries: int) -> None:
        self._ring_entries = ring_entries
        self._known: dict[Hashable, CoreInput] = {}

    def of(self, command: Command, core: int) -> CoreInput:
        """The input of a core, after checking that its view and its sizes agree."""
        key = core, command["CONV.mode"], _input_registers(command.isa, core)(command.registers)
        if (found := self._known.get(key)) is None:
            found = self._known[key] = _core_input(command, core, self._ring_entries)
        return found


@cache
def _input_registers(isa: InstructionSet, core: int) -> Callable[[tuple[int, ...]], Hashable]:
    own = [name for name in isa.numbers if name.startswith(f"NMEM_FM{core}_")]
    names = (*own, f"FMAP{core}", f"CPAD{core}", f"FMCROP{core}", "FMAP")
    return itemgetter(*(isa.numbers[name] for name in names))


@cache
def _size_fields(core: int) -> tuple[str, ...]:
    size, pads = (f"FMAP{core}.row", f"FMAP{core}.col"), (f"CPAD{core}.{x}" for x in "tlbr")
    return "CONV.mode", "FMAP.ch", *size, *pads, f"FMCROP{core}.st", f"FMCROP{core}.out"


def _core_input(command: Command, core: int, ring_entries: int) -> CoreInput:
    sizes = command.read(_size_fields(core))
    mode, channels, rows, columns, top, left, bottom, right, first, count = sizes
    stem, packing = f"NMEM_FM{core}_", _PACKINGS.get(mode, BY_CHANNEL)
    a = read_view(command, ring_entries, (stem + "A0",), stem, "0 1 A1 A2")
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

    def plane(view: RingView, above: int, below: int) -> tuple[int, RingView, int]:
        if above or below or used != view.columns:
            view = view._replace(rows=view.rows - above - below, columns=used)
        return above, view, below

    if mode in (DEPTHWISE, ADD):
        b = read_view(command, ring_entries, (stem + "B0",), stem, "0 1 B1 B2")
    if mode == DEPTHWISE:
        c = a._replace(starts=(command[stem + "C0"],))
        tensors = [[plane(a, top, 0), plane(b, 0, 0), plane(c, 0, bottom)]]
    else:
        tensors = [[plane(view, top, bottom)] for view in ((a, b) if mode == ADD else (a,))]
    shape = (channels, a.rows * len(tensors[0]), columns)
    operands = [NmemTensor(packing, shape, Deferred(padded_rows, tuple(t))) for t in tensors]
    crop = (slice(None), slice(first, first + count if count else None))
    return CoreInput(core, tuple(operands), crop, (0, left, 0, right))
