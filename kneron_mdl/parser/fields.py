"""FlatBuffers tables to and from plain dictionaries of their stored fields.

Absent fields are left out. Bytes and constant operands stay views of the file. A union is
`{table name: fields}`.
"""

import struct
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from kneron_mdl.core import flatbuffer
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.core.flatbuffer import Table, Vector, find_table, is_scalar

Fields = dict[str, Any]
Schema = tuple[str, ...]
# The slot table for a union field's name and tag, or None if the tag is unknown.
UnionTables = Callable[[str, int], str | None]

UNKNOWN = "unknown_fields"  # marks a table that holds more than its schema describes
VERSION_PARTS = ("major_num", "minor_num", "revision_num")
MAX_DEPTH = 40
# An item is a number; a table counts as several. A large file may hold one for every two bytes.
MAX_ITEMS = 2_000_000
MAX_REUSE = 8  # how many times the size of the file its items and byte vectors may add up to
_TABLE_ITEMS = 20


def no_unions(name: str, tag: int) -> None:
    """The `UnionTables` of a schema that has no union."""
    return None


@cache
def slot_types(slots: str) -> tuple[tuple[str, str], ...]:
    """The name and type of each slot of a table."""
    pairs = (entry.split("=")[0].split(":") for entry in slots.split()[1:])
    return tuple((name, kind) for name, kind in pairs)


def decode(data: memoryview, schema: Schema, unions: UnionTables = no_unions) -> Fields:
    """A whole FlatBuffer as nested dicts. Byte vectors stay views."""
    return _Decoder(len(data), unions).table(flatbuffer.root(data, schema), 0)


def with_defaults(fields: Fields, slots: str) -> Fields:
    """An option table's fields, with the absent scalars filled in."""
    zeros = {"f": 0.0, "?": False}
    scalars = {name: zeros.get(kind, 0) for name, kind in slot_types(slots) if is_scalar(kind)}
    return scalars | fields


def version_triple(fields: Fields | None) -> tuple[int, ...]:
    """A SchemaVersion table as (major, minor, revision); zeros if it is absent."""
    return tuple((fields or {}).get(part, 0) for part in VERSION_PARTS)


def version_fields(version: tuple[int, ...]) -> Fields:
    """The SchemaVersion table for (major, minor, revision)."""
    return dict(zip(VERSION_PARTS, version, strict=True))


class _Decoder:
    """Offsets may share their target, so a small file can describe a huge tree.

    A shared table is therefore read once but counted at every use, against a limit.
    """

    def __init__(self, size: int, unions: UnionTables) -> None:
        self.unions = unions
        self.limit = min(max(MAX_ITEMS, size // 2), 20_000 + MAX_REUSE * size)
        self.size = size
        self.bytes = 0
        self.items = 0
        self.seen: dict[tuple[int, str, int], tuple[Fields, int, int]] = {}

    def count(self, items: int, data_bytes: int = 0) -> None:
        self.items += items
        self.bytes += data_bytes
        if self.bytes > MAX_REUSE * self.size:
            raise FormatError(
                f"its tables use the same bytes over {MAX_REUSE} times; offsets repeat"
            )
        if self.items > self.limit:
            raise FormatError(
                f"its tables describe over {self.limit} items, more than a file of this size may; "
                "a count is damaged or offsets repeat"
            )

    def table(self, table: Table, depth: int) -> Fields:
        if depth > MAX_DEPTH:
            raise FormatError(f"tables are nested more than {MAX_DEPTH} deep; do offsets loop?")
        key = (table.start, table.slots, depth)
        if key in self.seen:
            fields, items, data_bytes = self.seen[key]
            self.count(items, data_bytes)
            return fields
        items, data_bytes = self.items, self.bytes
        self.count(4 if table.slots.startswith("FxpInfo ") else _TABLE_ITEMS)
        fields = self.stored_fields(table, depth)
        self.seen[key] = fields, self.items - items, self.bytes - data_bytes
        return fields

    def stored_fields(self, table: Table, depth: int) -> Fields:
        types = slot_types(table.slots)
        (size,) = struct.unpack_from("<H", table.data, table.vtable)
        offsets = struct.unpack_from(f"<{min(size // 2 - 2, 64)}H", table.data, table.vtable + 4)
        fields: Fields = {UNKNOWN: True} if any(offsets[len(types) :]) else {}
        for (name, kind), offset in zip(types, offsets, strict=False):
            if offset and kind == "*":
                self.union(table, name, fields, depth)
            elif offset:
                fields[name] = self.value(table, name, depth)
        return fields

    def union(self, table: Table, name: str, fields: Fields, depth: int) -> None:
        tag = fields.pop(name + "_type", 0)
        slots = self.unions(name, tag) if tag else None
        if slots and (member := table.union(name, slots)):
            fields[name] = {slots.split()[0]: self.table(member, depth + 1)}
        elif tag:
            fields[name] = {f"unknown({tag})": {UNKNOWN: True}}

    def value(self, table: Table, name: str, depth: int) -> Any:
        value = table.get(name)
        if not isinstance(value, Vector):
            return self.element(value, depth)
        if value.kind == "B" or (name == "values" and table.slots.startswith("ConstData ")):
            self.count(len(value) // 2 if name == "scale" else 1, len(value) * value.step)
            return value.raw()
        self.count(len(value) + 1)
        if is_scalar(value.kind):
            return struct.unpack(f"<{len(value)}{value.kind}", value.raw())
        return self.elements(value, depth)

    def elements(self, vector: Vector, depth: int) -> list[Any]:
        """The tables or strings of a vector. Repeats cost a look-up, so refusing them is quick."""
        known: dict[int, tuple[Any, int, int]] = {}
        elements = []
        for index, (offset,) in enumerate(struct.iter_unpack("<I", vector.raw())):
            if repeat := known.get(4 * index + offset):
                element, items, data_bytes = repeat
                self.count(items, data_bytes)
            else:
                items, data_bytes = self.items, self.bytes
                element = self.element(vector[index], depth)
                known[4 * index + offset] = element, self.items - items, self.bytes - data_bytes
            elements.append(element)
        return elements

    def element(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            self.count(len(value) // 4 + 1)
        return self.table(value, depth + 1) if isinstance(value, Table) else value


def encode(
    fields: Mapping[str, Any], schema: Schema, unions: UnionTables = no_unions, alignment: int = 16
) -> bytearray:
    """A FlatBuffer that stores exactly `fields`, its byte vectors on multiples of `alignment`."""
    encoder = _Encoder(schema, unions, alignment)
    encoder.link(0, encoder.table(fields, schema[0]))
    encoder.align(4)
    return encoder.out


class _Encoder:
    """Writes each object before those that it refers to, as offsets point forwards."""

    def __init__(self, schema: Schema, unions: UnionTables, alignment: int) -> None:
        self.schema = schema
        self.unions = unions
        self.alignment = alignment
        self.out = bytearray(4)

    def align(self, multiple: int, ahead: int = 0) -> int:
        self.out += bytes(-(len(self.out) + ahead) % multiple)
        return len(self.out)

    def link(self, at: int, target: int) -> None:
        struct.pack_into("<I", self.out, at, target - at)

    def table(self, fields: Mapping[str, Any], slots: str) -> int:
        types = slot_types(slots)
        values = self.tagged(fields, slots)
        vtable = self.align(2)
        self.out += bytes(4 + 2 * len(types))
        start = self.align(4)
        self.out += struct.pack("<i", start - vtable)
        references = []
        for slot, (name, kind) in enumerate(types):
            if values.get(name) is None:
                continue
            inline = _pack(kind, [values[name]], name) if is_scalar(kind) else bytes(4)
            at = self.align(len(inline))
            self.out += inline
            struct.pack_into("<H", self.out, vtable + 4 + 2 * slot, at - start)
            if not is_scalar(kind):
                references.append((at, values[name], kind, name))
        struct.pack_into("<HH", self.out, vtable, 4 + 2 * len(types), len(self.out) - start)
        for at, value, kind, name in references:
            self.link(at, self.object(value, kind, name))
        return start

    def tagged(self, fields: Mapping[str, Any], slots: str) -> Fields:
        """`fields` with each union as a tag and a (fields, slot table) pair."""
        table_name = slots.split()[0]
        if UNKNOWN in fields:
            raise UnsupportedError(
                f"{table_name} holds fields of a newer schema, which rewriting would lose"
            )
        types = dict(slot_types(slots))
        values = dict(fields)
        for name, value in fields.items():
            if name not in types:
                raise InputError(f"{table_name} has no field {name!r}")
            if types[name] == "*" and value:
                ((member, member_fields),) = value.items()
                values[name + "_type"], member_slots = self.union_member(name, member)
                values[name] = (member_fields, member_slots)
        return values

    def union_member(self, name: str, member: str) -> tuple[int, str]:
        for tag in range(1, 256):
            slots = self.unions(name, tag)
            if slots and slots.startswith(member + " "):
                return tag, slots
        raise UnsupportedError(f"this file format has no table {member} for {name}")

    def object(self, value: Any, kind: str, name: str) -> int:
        if kind == "*":
            return self.table(*value)
        if kind == "s":
            text = value.encode(errors="backslashreplace")
            return self.vector(len(text), text + b"\0", 4)
        if kind[0] != "[":
            return self.table(value, find_table(self.schema, kind))
        kind = kind[1:]
        if isinstance(value, bytes | bytearray | memoryview):
            return self.vector(len(value) // struct.calcsize(kind), value, self.alignment)
        if is_scalar(kind):
            return self.vector(len(value), _pack(kind, value, name), 4)
        start = self.vector(len(value), bytes(4 * len(value)), 4)
        for index, element in enumerate(value):
            self.link(start + 4 + 4 * index, self.object(element, kind, name))
        return start

    def vector(self, count: int, content: bytes | bytearray | memoryview, alignment: int) -> int:
        start = self.align(alignment, ahead=4)
        self.out += struct.pack("<I", count)
        self.out += content
        return start


def _pack(kind: str, values: Any, name: str) -> bytes:
    try:
        return struct.pack(f"<{len(values)}{kind}", *values)
    except (struct.error, OverflowError) as error:
        raise InputError(f"the value of {name} does not fit its field: {error}") from error
