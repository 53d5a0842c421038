"""Moving a model in memory: its tensors, and the absolute addresses in a command stream."""

import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import combinations

from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.parser.model import Model, Segment, Tensor

Move = Callable[[int], int]


def mover(old: Mapping[str, Segment], new: Mapping[str, Segment]) -> Move:
    """A function that takes an address in an `old` segment to the same place in the `new` one."""

    def move(address: int) -> int:
        for name, segment in old.items():
            if name in new and 0 <= address - segment.address < segment.size:
                return address - segment.address + new[name].address
        raise FormatError(f"the address {address:#x} lies in none of the model's segments")

    return move


def moved_tensors(model: Model, segments: Mapping[str, Segment]) -> Model:
    """The model at `segments`, with its commands and setup.bin still as they were."""
    move = mover(model.segments, segments)

    def moved(tensor: Tensor) -> Tensor:
        if tensor.segment not in model.segments:
            return replace(tensor, address=move(tensor.address))
        offset = tensor.address - model.segments[tensor.segment].address
        return replace(tensor, address=segments[tensor.segment].address + offset)

    def all_moved(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(map(moved, tensors))

    knots = tuple(
        replace(knot, inputs=all_moved(knot.inputs), outputs=all_moved(knot.outputs))
        for knot in model.cpu_knots
    )
    return replace(
        model,
        segments=segments,
        inputs=all_moved(model.inputs),
        outputs=all_moved(model.outputs),
        constants=all_moved(model.constants),
        cpu_knots=knots,
    )


def with_separate_buffers(model: Model) -> Model:
    """The model, but a KNE's with a place of its own for each buffer, as its driver gives them."""
    buffers = {name: each for name, each in model.segments.items() if name != "constants"}
    if not model.cores or not any(a.overlaps(b) for a, b in combinations(buffers.values(), 2)):
        return model
    address = 0
    for name, buffer in buffers.items():
        buffers[name] = Segment(address, buffer.size)
        address += buffer.size + -buffer.size % 16
    return moved_tensors(model, {**model.segments, **buffers})


class _AddressWords:
    """The words of a stream that write or use absolute addresses."""

    def __init__(self, target: str) -> None:
        self._table = table = find_chip(target).instructions()
        self._shifts = {name: low for name, _, low in table.WRITE_FIELDS}
        self._opcodes = {bits >> 12: (name, fields) for name, bits, fields in table.COMMANDS}
        self._register_of = {(name, bank): held for name, bank, held in table.ADDRESS_REGISTERS}
        held = self._register_of.values()
        self.low_halves = {name: 2 * number for number, name, _ in table.REGISTERS if name in held}

    def written_half(self, word: int) -> int | None:
        mask, pattern = self._table.WRITE
        return word >> self._shifts["half"] & 0x3FF if word & mask == pattern else None

    def write(self, register: str, half: int, value: int) -> int:
        table, shifts = self._table, self._shifts
        queue = table.WEIGHT_QUEUE if register in table.ON_WEIGHT_QUEUE else 0
        return int(table.WRITE[1] | queue << shifts["queue"] | half << shifts["half"] | value)

    def used_registers(self, word: int, offset: int) -> Iterator[str]:
        for command in (word & 0xFFFF, word >> 16):
            if command >> 12 not in self._opcodes:
                raise UnsupportedError(
                    f"command at {offset:#x}: the opcode of {word:#010x} is unknown"
                )
            name, fields = self._opcodes[command >> 12]
            banks = (command % (2 << high) >> low for field, high, low in fields if field == "bank")
            if register := self._register_of.get((name, next(banks, 0))):
                yield register


def relocate(target: str, commands: bytes | memoryview, move: Move) -> bytes:
    """The stream with every address moved.

    A stream may write only the half of a register that changes. Where the other half changes
    too at the new place, a write is inserted, so the result can be longer.
    """
    if len(commands) % 4:
        raise FormatError(f"a command stream of {len(commands)} bytes is not made of whole words")
    isa = _AddressWords(target)
    words: list[int] = []
    old: dict[int, int] = {}  # by half register: its value in the original stream
    new: dict[int, int] = {}
    unused: dict[int, int] = {}  # where in `words` a half was written since its last use
    for index, (word,) in enumerate(struct.iter_unpack("<I", commands)):
        if (half := isa.written_half(word)) is not None:
            old[half] = word & 0xFFFF
            unused[half] = len(words)
        else:
            for register in isa.used_registers(word, 4 * index):
                low = isa.low_halves[register]
                try:
                    address = move(old.get(low + 1, 0) << 16 | old.get(low, 0))
                except FormatError as error:
                    raise FormatError(f"command at {4 * index:#x}: {error}") from None
                for half, value in ((low, address & 0xFFFF), (low + 1, address >> 16)):
                    if half in unused:
                        at = unused.pop(half)
                        words[at] = words[at] & ~0xFFFF | value
                    elif new.get(half, 0) != value:
                        words.append(isa.write(register, half, value))
                    new[half] = value
        words.append(word)
    return struct.pack(f"<{len(words)}I", *words)


def portable_commands(model: Model) -> tuple[list[int], list[int]]:
    """A stream with absolute addresses, in a form that moving the model leaves alone.

    That is its words without the writes of addresses, and its addresses within their segments.
    """
    work = model.segments["work"]
    old = {**model.segments, "work": Segment(work.address, work.size + model.spare_bytes)}
    move = mover(old, {name: Segment(rank << 32, 0) for rank, name in enumerate(sorted(old))})
    addresses = []

    def record(address: int) -> int:
        addresses.append(move(address))
        return 0

    isa = _AddressWords(model.target)
    halves = {low + high for low in isa.low_halves.values() for high in (0, 1)}
    words = [
        word
        for (word,) in struct.iter_unpack("<I", relocate(model.target, model.commands, record))
        if word and isa.written_half(word) not in halves
    ]
    return words, addresses
