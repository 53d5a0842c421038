"""Command words to and from commands, for any chip with an instruction table in `core`."""

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from operator import itemgetter
from typing import Any

from kneron_mdl.core.chips import Chip, find_chip
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError

Buffer = bytes | bytearray | memoryview

# Loops included. The largest real stream executes about 25,000.
MAX_EXECUTED = 2_000_000


class Fields:
    """The named bit ranges of one register or command."""

    def __init__(self, owner: str, table: Iterable[tuple[str, int, int]]) -> None:
        self.owner = owner
        self.spans = {name: (low, (1 << high - low + 1) - 1) for name, high, low in table}
        self.mask = sum(mask << low for low, mask in self.spans.values())

    def unpack(self, bits: int) -> dict[str, int]:
        return {name: bits >> low & mask for name, (low, mask) in self.spans.items()}

    def pack(self, values: Mapping[str, int]) -> int:
        bits = 0
        for name, value in values.items():
            if name not in self.spans:
                known = ", ".join(self.spans) or "none"
                raise InputError(f"{self.owner} has no field {name!r}; its fields: {known}")
            low, mask = self.spans[name]
            if not 0 <= value <= mask:
                raise InputError(f"{self.owner}.{name} holds 0 to {mask}, not {value}")
            bits |= int(value) << low
        return bits


class InstructionSet:
    """One chip's table, indexed for use."""

    def __init__(self, chip: Chip) -> None:
        table = chip.instructions()
        self.target = chip.name
        self.write_mask, self.write_pattern = table.WRITE
        self.write = Fields("CONF", table.WRITE_FIELDS)
        self._page_halves = self.write.spans["half"][1] + 1
        self._word_mask, self._word_pattern = getattr(table, "WORD", table.WRITE)
        self.commands = {name: (bits, Fields(name, f)) for name, bits, f in table.COMMANDS}
        self.word_commands = {
            name: (bits, Fields(name, f)) for name, bits, f in getattr(table, "WORD_COMMANDS", ())
        }
        self.registers = {number: Fields(name, f) for number, name, f in table.REGISTERS}
        self.numbers = {fields.owner: number for number, fields in self.registers.items()}
        self.default_queue = dict.fromkeys(table.ON_WEIGHT_QUEUE, table.WEIGHT_QUEUE)
        self.locations: dict[str, tuple[int, int, int]] = {
            name: (number, 0, 0xFFFFFFFF) for name, number in self.numbers.items()
        }
        for number, fields in self.registers.items():
            for name, span in fields.spans.items():
                self.locations[f"{fields.owner}.{name}"] = (number, *span)
        self.locate = cache(lambda names: [self.locations[name] for name in names])
        self.all_but = cache(self._all_but)
        self._write_target = cache(self._find_write_target)

    def _all_but(self, pattern: str) -> "itemgetter[Any]":
        names = re.compile(pattern)
        return itemgetter(*(n for name, n in self.numbers.items() if not names.fullmatch(name)))

    def is_write(self, word: int) -> bool:
        return bool(word & self.write_mask == self.write_pattern)

    def fills_word(self, word: int) -> bool:
        """Whether a word is a write or a single command, rather than two commands."""
        return bool(word & self._word_mask == self._word_pattern)

    def decode_write(self, word: int) -> dict[str, int] | None:
        """The fields of a register write, or None if it has a bit or register of no known use."""
        low, mask = self.write.spans["value"]
        value, target = word >> low & mask, self._write_target(word & ~(mask << low))
        return None if target is None or value & target[1] else {**target[0], "value": value}

    def _find_write_target(self, word: int) -> tuple[dict[str, int], int] | None:
        """For a write without its value: its fields, and the bits that the value may not have."""
        fields = self.write.unpack(word)
        half = fields["half"] = fields["half"] + fields.pop("page", 0) * self._page_halves
        register = self.registers.get(half >> 1)
        if register is None or word & ~(self.write.mask | self.write_mask):
            return None
        return fields, ~register.mask >> 16 * (half & 1)

    def describe_unknown(self, bits: int) -> str:
        """Bits of no known meaning, in words that are the same for each write to one register."""
        if not self.is_write(bits):
            return f"the command bits {bits:#x}"
        fields = self.write.unpack(bits)
        half = fields["half"] + fields.get("page", 0) * self._page_halves
        if register := self.registers.get(half >> 1):
            return f"a write to {register.owner} with bits outside its fields"
        return f"a write to the register at index {half & ~1:#x}"

    def decode_command(self, pattern: int) -> tuple[str, dict[str, int]] | None:
        """The name and arguments of a command, which is half a word or a whole one."""
        for name, (bits, fields) in (
            self.word_commands if pattern >> 16 else self.commands
        ).items():
            if pattern & ~fields.mask == bits:
                return name, fields.unpack(pattern)
        return None

    def encode_command(self, name: str, arguments: Mapping[str, int]) -> int:
        if not (command := self.commands.get(name) or self.word_commands.get(name)):
            raise InputError(f"the {self.target} has no command {name!r}")
        bits, fields = command
        return int(bits | fields.pack(arguments))

    def encode_write(self, half: int, value: int, flags: Mapping[str, int]) -> int:
        page, half = divmod(half, self._page_halves)
        fields = {"half": half, "value": value, **flags, **({"page": page} if page else {})}
        return int(self.write_pattern | self.write.pack(fields))

    def register(self, name: str) -> tuple[int, Fields]:
        if name not in self.numbers:
            raise InputError(f"the {self.target} has no register {name!r}")
        return self.numbers[name], self.registers[self.numbers[name]]


@cache
def instruction_set(target: str) -> InstructionSet:
    """The instruction set of a chip, by the chip's name."""
    chip = find_chip(target)
    if chip.instruction_table is None:
        raise UnsupportedError(
            f"{chip.name} files can be inspected but not simulated or disassembled: "
            "the chip's instruction set is not public"
        )
    return InstructionSet(chip)


@dataclass(slots=True)
class Command:
    """A command as it executes. `command["CONV.mode"]` is a field of a register at that moment."""

    offset: int
    name: str  # "?" for bits of no known meaning, which are in arguments["bits"]
    arguments: Mapping[str, int]
    registers: tuple[int, ...]
    isa: InstructionSet

    def __getitem__(self, field: str) -> int:
        number, low, mask = self.isa.locations[field]
        return self.registers[number] >> low & mask

    def read(self, fields: tuple[str, ...]) -> list[int]:
        """Several fields at once, which is much quicker than one by one."""
        registers = self.registers
        return [registers[number] >> low & mask for number, low, mask in self.isa.locate(fields)]

    def all_but(self, pattern: str) -> tuple[int, ...]:
        """The registers whose names do not match a regular expression."""
        values: tuple[int, ...] = self.isa.all_but(pattern)(self.registers)
        return values


def words(stream: Buffer) -> tuple[int, ...]:
    """A stream's 32-bit words."""
    if len(stream) % 4:
        raise FormatError(f"the commands are {len(stream)} bytes, which is not a multiple of 4")
    return struct.unpack(f"<{len(stream) // 4}I", stream)


def execution_order(target: str, stream: Buffer) -> Iterator[Command]:
    """Every command but NOP, with loops unrolled and register writes applied.

    A DO or LOOP is among them only where it cannot be followed: inside another loop, or after
    unknown bits that may be its other end.
    """
    isa = instruction_set(target)
    registers = [0] * (max(isa.registers) + 1)
    for body, count in _loops(_items(isa, stream)):
        for _ in range(count):
            for offset, name, fields in body:
                if name == "CONF":
                    for number, kept, bits, adds in fields:
                        if adds:
                            bits = registers[number] + bits & (0xFFFFFFFF ^ kept)
                        registers[number] = registers[number] & kept | bits
                elif name == "ADD_R1":
                    total = registers[fields["register"]] + registers[isa.numbers["R1"]]
                    registers[fields["register"]] = total & 0xFFFFFFFF
                else:
                    yield Command(offset, name, fields, tuple(registers), isa)


# A register's number, the mask of the half that stays, the other's bits, and whether they add up.
_Write = tuple[int, int, int, int]
# An offset, a name and the arguments. A "CONF" has a list of all the writes in a row.
_Item = tuple[int, str, Any]


def _items(isa: InstructionSet, stream: Buffer) -> list[_Item]:
    if len(stream) > 4 * MAX_EXECUTED:
        raise UnsupportedError(f"the stream has more than {MAX_EXECUTED} command words")
    stored = words(stream)
    writes = {word: _write(isa, word) for word in set(stored)}  # few are distinct
    others = {word: _word_items(isa, word) for word, write in writes.items() if not write}
    items: list[_Item] = []
    in_a_row: list[_Write] = []
    for index, word in enumerate(stored):
        if write := writes[word]:
            if not in_a_row:
                items.append((4 * index, "CONF", in_a_row))
            in_a_row.append(write)
        else:
            in_a_row = []
            for offset, name, fields in others[word]:
                items.append((4 * index + offset, name, fields))
    return _joining_additions(isa, items) if isa.word_commands else items


def _write(isa: InstructionSet, word: int) -> _Write | None:
    if not (isa.is_write(word) and (fields := isa.decode_write(word))):
        return None
    number, shift = fields["half"] >> 1, 16 * (fields["half"] & 1)
    return number, 0xFFFF0000 >> shift, fields["value"] << shift, fields.get("inc", 0)


def _word_items(isa: InstructionSet, word: int) -> list[_Item]:
    """What is in a word that is no write of known meaning."""
    if isa.is_write(word):
        return [(0, "?", {"bits": word})]
    parts = [(0, word)] if isa.fills_word(word) else [(0, word & 0xFFFF), (2, word >> 16)]
    items = ((at, *(isa.decode_command(bits) or ("?", {"bits": bits}))) for at, bits in parts)
    return [item for item in items if item[1] != "NOP"]


def _joining_additions(isa: InstructionSet, items: list[_Item]) -> list[_Item]:
    """LOAD, ADD and STORE of one register as one ADD_R1. What they do apart is not known."""
    joined: list[_Item] = []
    for item in items:
        joined.append(item)
        if item[1] == "STORE" and (number := item[2]["register"]) in isa.registers:
            found = [(name, own.get("register")) for _, name, own in joined[-3:] if name != "CONF"]
            if found == [(name, number) for name in ("LOAD", "ADD", "STORE")]:
                joined[-3:] = [(joined[-3][0], "ADD_R1", item[2])]
    return joined


def _loops(items: list[_Item]) -> list[tuple[list[_Item], int]]:
    """The stream as runs of items, each with the number of times that it executes."""
    marks = [index for index, item in enumerate(items) if item[1] in ("DO", "LOOP")]
    is_all_known = not any(item[1] == "?" for item in items)
    runs: list[tuple[list[_Item], int]] = []
    opened: list[int] = []
    done = 0
    for index in marks:
        offset, name, arguments = items[index]
        if name == "DO":
            opened.append(index)
        elif opened:
            start = opened.pop()
            if not opened:
                runs += [
                    (items[done:start], 1),
                    (items[start + 1 : index], arguments["repeats"] + 1),
                ]
                done = index + 1
        elif is_all_known:
            raise FormatError(f"command at {offset:#x}: LOOP has no DO before it")
    if opened and is_all_known and not any(index > opened[0] for index in marks):
        raise FormatError(f"command at {items[opened[0]][0]:#x}: DO has no LOOP after it")
    runs.append((items[done:], 1))
    total = sum(max(_command_count(body), 1) * count for body, count in runs)
    if total > MAX_EXECUTED:
        raise UnsupportedError(f"loops execute {total} commands; the limit is {MAX_EXECUTED}")
    return runs


def _command_count(items: list[_Item]) -> int:
    return sum(len(fields) if name == "CONF" else 1 for _, name, fields in items)


class StreamBuilder:
    """Writes a stream in the vendor's manner: one command a word, low register halves first."""

    def __init__(self, target: str) -> None:
        self._isa = instruction_set(target)
        self._words: list[int] = []
        self._last_command: int | None = None

    def set(self, register: str, **fields: int) -> None:
        """Write every half of `register` that has a field. Fields left out become 0."""
        number, layout = self._isa.register(register)
        bits = layout.pack(fields)
        queue = {"queue": self._isa.default_queue.get(register, 0)}
        for half in (0, 1):
            if layout.mask >> 16 * half & 0xFFFF:
                value = bits >> 16 * half & 0xFFFF
                self._words.append(self._isa.encode_write(2 * number + half, value, queue))

    def command(self, name: str, **arguments: int) -> None:
        """Append a command. One that leaves half a word gets a NOP on its queue above it."""
        queue = {"queue": self._isa.default_queue[name]} if name in self._isa.default_queue else {}
        low = self._isa.encode_command(name, {**queue, **arguments})
        if name in self._isa.word_commands:
            self._words.append(low)
            return
        self._last_command = len(self._words)
        self._words.append(low | self._isa.encode_command("NOP", queue) << 16)

    def sync(self, **arguments: int) -> None:
        """Put a SYNC, by default a barrier, in place of the NOP of the latest command."""
        if self._last_command is None:
            raise InputError("a SYNC needs a command before it")
        low = self._words[self._last_command] & 0xFFFF
        self._words[self._last_command] = low | self._isa.encode_command("SYNC", arguments) << 16

    def to_bytes(self) -> bytes:
        return struct.pack(f"<{len(self._words)}I", *self._words)
