"""Weight records of the KL730 and the KL630, and the ring and queues that GETW fills with them.

A record is a header entry and a body, and serves one group of 16 output channels.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.core.errors import FormatError
from kneron_mdl.npu_sim.steps import ENTRY

GROUP = 16
CONV, PCONV, PFUNC, FILLER = 0x0F, 0x1F, 0x2F, 0xFF
KIND_NAMES = {CONV: "CONV", PCONV: "PCONV", PFUNC: "PFUNC"}
DEPTHWISE, CONV_RGBA, CONV1, DENSE, SCALE, ADD = 5, 6, 7, 9, 15, 16
CORE_MASK = 0x3F  # the mode of a record that names the cores for the later ones of its kind
_JOINED = 0x80
# The weights of one output channel in a record, unless it is joined for several input groups.
_CHANNEL_BYTES = {DEPTHWISE: 9, CONV_RGBA: 12, CONV1: GROUP, DENSE: GROUP, SCALE: 1}


class UnknownRecord(Exception):
    """A record is sound, but has a form whose meaning is not known. Its text holds no weights."""


class Record(NamedTuple):
    """A record's bytes, and the cores that it was fetched for."""

    data: bytes
    cores: int = 0

    @property
    def mode(self) -> int:
        return self.data[1] & ~_JOINED

    @property
    def joined(self) -> bool:
        """Whether the body is nothing but weights, for all input groups at once."""
        return bool(self.data[1] & _JOINED)

    @property
    def fields(self) -> bytes:
        """The part of the header that depends on kind and mode."""
        return self.data[4:ENTRY]

    @property
    def body(self) -> bytes:
        return self.data[ENTRY:]


def split_records(data: bytes) -> Iterator[bytes]:
    """The records of a fetch, which may be of any kind."""
    at = 0
    while at < len(data):
        end = at + ENTRY * (1 + int.from_bytes(data[at + 2 : at + 4], "little"))
        if data[at] & 0x0F != 0x0F or end > len(data):
            raise FormatError(f"its weights have no whole record at byte {at:#x} of {len(data):#x}")
        yield data[at:end]
        at = end


class WeightRing:
    """The buffer that weights pass through, from which the latest can be queued again."""

    def __init__(self, size: int) -> None:
        self._bytes = bytes(size)  # turned so that the write position is at both ends

    def write(self, data: bytes) -> None:
        """Pass fetched bytes through the ring."""
        self._bytes = self._bytes[len(data) :] + data[-len(self._bytes) :]

    def rewind(self, start_back: int, stop_back: int) -> bytes:
        """The bytes between two distances behind the write position, which moves to their end."""
        ring, stop = self._bytes, len(self._bytes) - stop_back
        self._bytes = ring[stop:] + ring[:stop]
        return ring[len(ring) - start_back : stop]


class RecordQueues:
    """One queue for each kind of record. Each is used strictly in order."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[Record]] = {kind: deque() for kind in KIND_NAMES}
        self._cores = dict.fromkeys(KIND_NAMES, 0)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def extend(self, records: Iterable[bytes]) -> None:
        """Queue records of the known kinds, take note of core masks, and drop fillers."""
        for data in records:
            kind = data[0]
            if kind == FILLER:
                continue
            if data[1] & ~_JOINED == CORE_MASK:
                self._cores[kind] = data[4]
            else:
                self._queues[kind].append(Record(data, self._cores[kind]))

    def take(self, kind: int, mode: int, cores: int = 0) -> Record:
        """The next record of a kind, which must be of this mode and for these cores."""
        queue, name = self._queues[kind], KIND_NAMES[kind]
        if not queue or queue[0].data[1] & ~_JOINED != mode:
            found = f"one of mode {queue[0].mode}" if queue else "none"
            raise FormatError(f"it needs a {name} record of mode {mode}, found {found}")
        if queue[0].cores != cores:
            raise FormatError(
                f"it runs on the cores {cores:#b}, but its {name} record is for {queue[0].cores:#b}"
            )
        return queue.popleft()

    def take_weights(self, mode: int, cores: int, input_groups: int) -> tuple[Record, ...]:
        """The CONV records of one output group."""
        first = self.take(CONV, mode, cores)
        if mode not in (CONV1, DENSE) or first.joined:
            return (first,)
        return first, *[self.take(CONV, mode, cores) for _ in range(input_groups - 1)]


def _lists(packed: Sequence[bytes], bits: int, signed: bool = True) -> np.ndarray:
    """Lists of 16 numbers, each packed without gaps from its lowest bit, joined as int32."""
    return _numbers(b"".join(packed), bits, signed).copy()


@lru_cache(maxsize=16)  # the passes of a layer have the same shifts
def _numbers(packed: bytes, bits: int, signed: bool) -> np.ndarray:
    digits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return np.asarray(digits.reshape(-1, bits) @ _bit_values(bits, signed), np.int32)


@cache
def _bit_values(bits: int, signed: bool) -> np.ndarray:
    values = 1 << np.arange(bits, dtype=np.int32)
    values[-1] *= -1 if signed else 1
    return values


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise UnknownRecord(otherwise)


def _weight_bytes(record: Record, mode: int, inputs: int) -> bytes:
    """The weights of a record, with those that it leaves out as zeros."""
    body, joined = record.body, record.joined
    size = GROUP * (inputs if joined and mode != SCALE else _CHANNEL_BYTES[mode])
    if mode not in (CONV1, DENSE) and joined != (mode == SCALE):
        problem = "in a form that this mode is not known to have"
    elif len(body) != size if joined else not ENTRY <= len(body) <= ENTRY + size:
        problem = "of an unexpected length"
    elif not joined and any(body[:ENTRY]):
        problem = "whose first entry is not zeros"
    else:
        return body if joined else body[ENTRY:].ljust(size, b"\0")
    raise UnknownRecord(f"a {'joined ' * joined}CONV record of mode {mode} {problem}")


def unpack_weights(mode: int, groups: Sequence[Sequence[Record]], inputs: int) -> np.ndarray:
    """The int8 (out, in, rows, columns) in the CONV records of each output group."""
    parts = [_weight_bytes(record, mode, inputs) for group in groups for record in group]
    flat = np.frombuffer(b"".join(parts), np.int8)
    if mode == DEPTHWISE:  # columns from right to left, each from the top
        weights = flat.reshape(-1, 1, 3, 3)[:, :, ::-1].swapaxes(2, 3)
    elif mode == CONV_RGBA:  # one row of the kernel, from right to left
        weights = flat.reshape(-1, 4, 1, 3)[..., ::-1]
    elif mode == SCALE:
        weights = flat.reshape(-1, 1, 1, 1)
    else:
        by_group = flat.reshape(len(groups), -1, GROUP, GROUP).swapaxes(1, 2)
        weights = by_group.reshape(-1, inputs, 1, 1)
    return np.ascontiguousarray(weights)


def sum_shifts(groups: Sequence[Sequence[Record]]) -> np.ndarray:
    """Each output channel's shift of its sums."""
    for first, *others in groups:
        _expect(not any(first.fields[10:]), "spare header bytes of a CONV record in use")
        header = first.data[1], first.fields
        for data, _ in others:
            if (data[1], data[4:ENTRY]) != header:
                raise UnknownRecord(
                    "record headers that differ between the input groups of a layer"
                )
    return _lists([group[0].fields[:10] for group in groups], 5)


def add_factors(records: Sequence[Record]) -> np.ndarray:
    """What each channel of the two operands is multiplied by, as (2, channels)."""
    for record in records:
        _expect(record.body == bytes(3 * ENTRY), "an add's record whose body is not three of zeros")
    halves = ([record.fields[at : at + 6] for record in records] for at in (0, 6))
    return np.stack([128 >> _lists(packed, 3, signed=False) for packed in halves])


def record_form_problem(data: bytes, bias_bits: int) -> str | None:
    """What is unknown about a record, as far as that shows without its command."""
    kind = data[0]
    if kind == CONV and data[1] & ~_JOINED != CORE_MASK:
        return None  # its command has the same mode
    record = Record(data)
    entries = len(record.data) // ENTRY - 1
    if kind == FILLER:
        return "a filler record with a body" if entries else None
    if kind not in KIND_NAMES:
        return f"weight records of the kind {kind:#04x}"
    if record.mode == CORE_MASK and kind != PFUNC:
        return "a core mask with a body" if entries else None
    name = KIND_NAMES[kind]
    if record.data[1]:
        return f"{name} records of mode {record.data[1]}"
    if entries != (1 if kind == PFUNC else 1 + bias_bits // 8):
        return f"{name} records of {entries} entries"
    spare = record.body if kind == PFUNC else record.fields
    return f"spare bytes of a {name} record in use" if any(spare) else None


def bias_and_shifts(records: Sequence[Record], bias_bits: int) -> tuple[np.ndarray, ...]:
    """From PCONV records: each channel's 24-bit bias, `fine_shift` and `gain_shift`."""
    bodies = [record.body for record in records]
    return (
        _lists([body[ENTRY:] for body in bodies], bias_bits) << 24 - bias_bits,
        _lists([body[8:ENTRY] for body in bodies], 4),
        _lists([body[:8] for body in bodies], 4),
    )


def average_shifts(records: Sequence[Record]) -> np.ndarray:
    """From PFUNC records: each channel's shift of the product that makes a global average."""
    down = _lists([record.fields[:8] for record in records], 4, signed=False)
    up = _lists([record.fields[8:] for record in records], 2, signed=False)
    return 21 + down - up
