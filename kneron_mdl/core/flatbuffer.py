"""A FlatBuffers reader that checks every offset, for anything with a length and slices.

A slot table is one string: the table's name, then `field:type` or `field:type=default` for each
slot in order. A type is a `struct` letter, `?` (bool), `s` (string), the name of a table, `*`
(a union's table; its tag is in the slot before), or `[` and a type (vector). A schema is a tuple
of slot tables, the root's first.
"""

import struct

from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.records import read_number

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def find_table(schema: "tuple[str, ...]", name: str) -> str:
    """The slots of the table with this name."""
    for slots in schema:
        if slots.startswith(name + " "):
            return slots
    raise KeyError(name)


def is_scalar(kind: str) -> bool:
    """Whether a slot of this kind holds its value itself, rather than an offset."""
    return len(kind) == 1 and kind not in "s*"


def root(data: "Any", schema: "tuple[str, ...]") -> "Table":
    """The first table of a FlatBuffer, which is the first of its schema."""
    return Table(data, read_number(data, 0), schema, schema[0])


def _read(data: "Any", at: int, schema: "tuple[str, ...]", kind: str) -> "Any":
    if kind == "?":
        return bool(read_number(data, at, "B"))
    if is_scalar(kind):
        return read_number(data, at, kind)
    at += read_number(data, at)
    if kind == "s":
        return _text(bytes(Vector(data, at, schema, "B").raw()))
    if kind[0] == "[":
        return Vector(data, at, schema, kind[1:])
    return Table(data, at, schema, find_table(schema, kind))


def _text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeError:
        return "".join(chr(byte) if byte < 128 else "\\x%02x" % byte for byte in raw)


class Table:
    """A table in place. An absent scalar reads as its default, anything else absent as None."""

    def __init__(self, data: "Any", start: int, schema: "tuple[str, ...]", slots: str) -> None:
        self.data = data
        self.start = start
        self.schema = schema
        self.slots = slots
        self.vtable = start - read_number(data, start, "i")
        size = read_number(data, self.vtable, "H")
        if size < 4 or size % 2 or self.vtable + size > len(data):
            raise FormatError("the table at offset %d has no valid list of slots" % start)

    def position(self, name: str) -> int:
        """Where a field is stored, or 0 if it is absent."""
        entry = 4 + 2 * self.slots.count(" ", 0, self.slots.index(" " + name + ":"))
        if entry >= read_number(self.data, self.vtable, "H"):
            return 0
        offset: int = read_number(self.data, self.vtable + entry, "H")
        return offset and self.start + offset

    def get(self, name: str) -> "Any":
        """A number, a string, a `Table`, a `Vector` or None. For a union see `union`."""
        start = self.slots.index(" " + name + ":") + len(name) + 2
        end = self.slots.find(" ", start)
        declared = self.slots[start : end if end > 0 else None].split("=")
        kind = declared[0]
        at = self.position(name)
        if at:
            return _read(self.data, at, self.schema, kind)
        if not is_scalar(kind):
            return None
        if kind in "f?":
            return 0.0 if kind == "f" else False
        return int(declared[1]) if len(declared) > 1 else 0

    def union(
        self, name: str, slots: str, schema: "tuple[str, ...] | None" = None
    ) -> "Table | None":
        """A union's table, read with the `slots` that the tag `name + "_type"` stands for."""
        at = self.position(name)
        if not at:
            return None
        return Table(self.data, at + read_number(self.data, at), schema or self.schema, slots)


class Vector:
    """A vector in place. Its elements lie from `start` to `end` of the data."""

    def __init__(self, data: "Any", at: int, schema: "tuple[str, ...]", kind: str) -> None:
        self.data = data
        self.schema = schema
        self.kind = kind
        self.step = struct.calcsize("<" + kind) if is_scalar(kind) else 4
        self.count: int = read_number(data, at)
        self.start = at + 4
        self.end = self.start + self.count * self.step
        if self.end > len(data):
            raise FormatError(
                "the vector at offset %d ends at %d, but the data ends at %d"
                % (at, self.end, len(data))
            )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> "Any":
        if not 0 <= index < self.count:
            raise IndexError(index)
        return _read(self.data, self.start + index * self.step, self.schema, self.kind)

    def raw(self) -> "Any":
        """The elements' bytes, as a slice of the data."""
        return self.data[self.start : self.end]
