"""Command streams to and from text, without losing a bit.

A line is an optional `offset:`, a command and its `field=value` pairs; `#` starts a comment.
`CONF NAME` writes both halves of a register, and `NAME.L` or `NAME.H` one of them; such a line
also shows what an earlier CONF left in the other half. `.word` and `.half` hold bits of no known
meaning.
"""

import re
import struct
from collections.abc import Iterator, Mapping

from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.npu_sim.isa import Buffer, InstructionSet, instruction_set, words

_HEXADECIMAL = ("sa", "da", "base", "code", "bits", "register")
_HALVES = {"": (0, 1), "L": (0,), "H": (1,)}
_OFFSET = re.compile(r"^\s*(0x)?[0-9a-f]+:", re.IGNORECASE)


def disassemble(target: str, stream: Buffer) -> str:
    """A listing of `stream` that `assemble` turns back into the same bytes."""
    isa = instruction_set(target)
    lines = (f"{offset:06x}:  {text}\n" for offset, text in _lines(isa, words(stream)))
    return f".target {isa.target}\n" + "".join(lines)


def _lines(isa: InstructionSet, stream: tuple[int, ...]) -> Iterator[tuple[int, str]]:
    index = 0
    held: dict[int, int] = {}  # by half number, where a CONF has set it
    while index < len(stream):
        offset, word = 4 * index, stream[index]
        index += 1
        if not isa.fills_word(word):
            yield offset, _command_text(isa, word & 0xFFFF)
            yield offset + 2, _command_text(isa, word >> 16)
            continue
        if not isa.is_write(word):
            yield offset, _command_text(isa, word)
            continue
        write = isa.decode_write(word)
        if write is None:
            yield offset, f".word {word:#010x}"
            continue
        writes = [write]
        following = stream[index] if index < len(stream) else 0
        if not write["half"] & 1 and following >> 16 == (word >> 16) + 1:
            writes += filter(None, [isa.decode_write(following)])
            index += len(writes) - 1
        yield offset, _write_text(isa, writes, held)


def _note_write(held: dict[int, int], half: int, value: int, increments: object) -> None:
    if increments:  # in a loop, so it has no one value
        held.pop(half, None)
    else:
        held[half] = value


def _write_text(isa: InstructionSet, writes: list[dict[str, int]], held: dict[int, int]) -> str:
    write = writes[0]
    register, other = isa.registers[write["half"] >> 1], write["half"] ^ 1
    shown = {other: held[other]} if other in held and not write.get("inc") else {}
    for own in writes:
        shown[own["half"]] = own["value"]
        _note_write(held, own["half"], own["value"], own.get("inc"))
    bits = sum(value << 16 * (half & 1) for half, value in shown.items())
    known = sum(0xFFFF << 16 * (half & 1) for half in shown)
    spans = register.spans.items()
    fields = {name: bits >> low & mask for name, (low, mask) in spans if mask << low & known}
    suffix = "" if writes[1:] else (".L", ".H")[write["half"] & 1]
    if write["queue"]:
        fields["queue"] = write["queue"]
    return _with_fields(f"{'INC' if write.get('inc') else 'CONF'} {register.owner}{suffix}", fields)


def _command_text(isa: InstructionSet, bits: int) -> str:
    decoded = isa.decode_command(bits)
    if decoded is None:
        return f".word {bits:#010x}" if bits >> 16 else f".half {bits:#06x}"
    name, arguments = decoded
    text = _with_fields(name, {k: v for k, v in arguments.items() if v or k == "bank"})
    register = isa.registers.get(arguments.get("register", -1))
    return f"{text}  # {register.owner}" if register else text


def _with_fields(head: str, fields: Mapping[str, int]) -> str:
    pairs = (f"{k}={v:#x}" if k in _HEXADECIMAL else f"{k}={v}" for k, v in fields.items())
    return " ".join((head, *pairs))


def assemble(text: str, target: str | None = None) -> bytes:
    """The bytes of a listing. `target` is needed when the listing has no `.target` line."""
    isa = instruction_set(target) if target else None
    halves: list[int] = []
    held: dict[int, int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        tokens = re.sub(r"\s*=\s*", "=", _OFFSET.sub("", line.partition("#")[0])).split()
        try:
            if not tokens:
                continue
            if tokens[0].lower() == ".target":
                named = instruction_set(_only_operand(tokens))
                if isa and isa.target != named.target:
                    raise InputError(f"the listing is for the {named.target}, not the {isa.target}")
                isa = named
            elif isa is None:
                raise InputError("name the chip first, with a line such as `.target KL520`")
            else:
                _assemble_line(isa, tokens, halves, held)
        except Error as error:
            raise InputError(f"line {number}: {error}") from error
    if not halves:
        raise InputError("the listing has no commands")
    halves += [0] * (len(halves) % 2)
    return struct.pack(f"<{len(halves)}H", *halves)


def _assemble_line(
    isa: InstructionSet, tokens: list[str], halves: list[int], held: dict[int, int]
) -> None:
    name = tokens[0].upper()
    if name in ("CONF", "INC"):
        whole = _writes(isa, tokens, held)
    elif name == ".WORD":
        whole = [_number(_only_operand(tokens), 32)]
    elif name in isa.word_commands:
        whole = [isa.encode_command(name, _fields(tokens[1:]))]
    else:
        halves.append(_half_word(isa, name, tokens, is_upper=bool(len(halves) % 2)))
        return
    halves += [0] * (len(halves) % 2)  # a NOP, so that they start a word
    for word in whole:
        halves += [word & 0xFFFF, word >> 16]


def _half_word(isa: InstructionSet, name: str, tokens: list[str], is_upper: bool) -> int:
    if name == ".HALF":
        bits = _number(_only_operand(tokens), 16)
    else:
        bits = isa.encode_command(name, _fields(tokens[1:]))
    if is_upper and isa.fills_word(bits << 16):
        what = "a register write" if isa.is_write(bits << 16) else "one long command"
        raise InputError(f"{bits:#x} in the upper half of a word would read as {what}")
    return bits


def _writes(isa: InstructionSet, tokens: list[str], held: dict[int, int]) -> list[int]:
    if len(tokens) < 2:
        raise InputError(f"{tokens[0]} needs a register")
    name, _, suffix = tokens[1].upper().partition(".")
    if suffix not in _HALVES:
        raise InputError(f"a register half is .L or .H, not .{suffix}")
    number, register = isa.register(name)
    fields = _fields(tokens[2:])
    flags = {"queue": fields.pop("queue", 0)}
    if tokens[0].upper() == "INC":
        flags["inc"] = 1
    bits = register.pack(fields)
    encoded = []
    for half, value in ((2 * number, bits & 0xFFFF), (2 * number + 1, bits >> 16)):
        if half & 1 in _HALVES[suffix]:
            encoded.append(isa.encode_write(half, value, flags))
            _note_write(held, half, value, "inc" in flags)
        elif value not in (0, held.get(half)):
            raise InputError(
                f"a value changes bits outside the half {tokens[1]}; write {name} whole"
            )
    return encoded


def _only_operand(tokens: list[str]) -> str:
    if len(tokens) != 2:
        raise InputError(f"{tokens[0]} takes one operand")
    return tokens[1]


def _fields(tokens: list[str]) -> dict[str, int]:
    fields = {}
    for token in tokens:
        name, equals, value = token.rstrip(",").lower().partition("=")
        if not equals or name in fields:
            raise InputError(f"expected a new field=value, found {token!r}")
        fields[name] = _number(value, 32)
    return fields


def _number(text: str, bits: int) -> int:
    try:
        value = int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        raise InputError(f"{text[:40]!r} is not a decimal or 0x number") from None
    if not 0 <= value < 1 << bits:
        raise InputError(f"{text[:40]} does not fit {bits} bits")
    return value
