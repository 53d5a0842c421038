"""Moving a model in memory: its tensors, and the absolute addresses in a KL520 command stream."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import replace

from kneron_mdl.core import kl520_instructions as isa
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.parser.model import Model, Segment, Tensor

Move = Callable[[int], int]

_HALF_SHIFT = next(low for name, _, low in isa.WRITE_FIELDS if name == "half")
_QUEUE_SHIFT = next(low for name, _, low in isa.WRITE_FIELDS if name == "queue")
_NUMBERS = {name: number for number, name, _ in isa.REGISTERS}
_OPCODES = {bits >> 12: (name, fields) for name, bits, fields in isa.COMMANDS}
# The register that a command and its bank take an absolute address from. Bank 2 of RDMA reads
# the input, at an offset.
_ADDRESS_OF = {
    ("GETW", 0): "GETW0",
    ("RDMA", 0): "RDMA0_SRC0",
    ("RDMA", 1): "RDMA1_SRC0",
    ("WDMA", 0): "WDMA0_DST0",
    ("WDMA", 1): "WDMA1_DST0",
}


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


def relocate_kl520(commands: bytes | memoryview, move: Move) -> bytes:
    """The stream with every address moved.

    A stream may write only the half of a register that changes. Where the other half changes
    too at the new place, a write is inserted, so the result can be longer.
    """
    if len(commands) % 4:
        raise FormatError(f"a command stream of {len(commands)} bytes is not made of whole words")
    words: list[int] = []
    old: dict[int, int] = {}  # by half register: its value in the original stream
    new: dict[int, int] = {}
    unused: dict[int, int] = {}  # where in `words` a half was written since its last use
    for index, (word,) in enumerate(struct.iter_unpack("<I", commands)):
        if _is_write(word):
            half = _half(word)
            old[half] = word & 0xFFFF
            unused[half] = len(words)
        else:
            for register in _address_registers(word, 4 * index):
                low = 2 * _NUMBERS[register]
                try:
                    address = move(old.get(low + 1, 0) << 16 | old.get(low, 0))
                except FormatError as error:
                    raise FormatError(f"command at {4 * index:#x}: {error}") from None
                for half, value in ((low, address & 0xFFFF), (low + 1, address >> 16)):
                    if half in unused:
                        at = unused.pop(half)
                        words[at] = words[at] & ~0xFFFF | value
                    elif new.get(half, 0) != value:
                        words.append(_write(register, half, value))
                    new[half] = value
        words.append(word)
    return struct.pack(f"<{len(words)}I", *words)


def _address_registers(word: int, offset: int) -> list[str]:
    registers = []
    for command in (word & 0xFFFF, word >> 16):
        if command >> 12 not in _OPCODES:
            raise UnsupportedError(f"command at {offset:#x}: the opcode of {word:#010x} is unknown")
        name, fields = _OPCODES[command >> 12]
        banks = (command % (2 << high) >> low for field, high, low in fields if field == "bank")
        if register := _ADDRESS_OF.get((name, next(banks, 0))):
            registers.append(register)
    return registers


def _write(register: str, half: int, value: int) -> int:
    queue = isa.WEIGHT_QUEUE if register in isa.ON_WEIGHT_QUEUE else 0
    return isa.WRITE[1] | queue << _QUEUE_SHIFT | half << _HALF_SHIFT | value


def portable_commands(model: Model) -> tuple[list[int], list[int]]:
    """A KL520 stream in a form that moving the model leaves alone.

    That is its words without the writes of addresses, and its addresses within their segments.
    """
    work = model.segments["work"]
    old = {**model.segments, "work": Segment(work.address, work.size + model.spare_bytes)}
    move = mover(old, {name: Segment(rank << 32, 0) for rank, name in enumerate(sorted(old))})
    addresses = []

    def record(address: int) -> int:
        addresses.append(move(address))
        return 0

    registers = {_NUMBERS[name] for name in _ADDRESS_OF.values()}
    words = [
        word
        for (word,) in struct.iter_unpack("<I", relocate_kl520(model.commands, record))
        if word and not (_is_write(word) and _half(word) // 2 in registers)
    ]
    return words, addresses


def _is_write(word: int) -> bool:
    return word & isa.WRITE[0] == isa.WRITE[1]


def _half(word: int) -> int:
    return word >> _HALF_SHIFT & 0x3FF
