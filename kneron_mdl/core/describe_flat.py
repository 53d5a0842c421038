"""What the readers of the FlatBuffers setup.bin and of the KNE have in common."""

from kneron_mdl.core.description import INPUTS, Description
from kneron_mdl.core.errors import FormatError
from kneron_mdl.core.flatbuffer import Table
from kneron_mdl.core.storage import part

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

_MAX_RANK = 32
_MAX_ENTRIES = 4096  # of a list that is searched or copied
_FLOAT = 9


def field(table: "Table | None", *names: str) -> "Any":
    """Follow fields from table to table; None if one is absent."""
    value: "Any" = table
    for name in names:
        if value is None:
            return None
        value = value.get(name)
    return value


def required(table: Table, name: str) -> "Any":
    """A field that the file must have."""
    value = table.get(name)
    if value is None:
        raise FormatError("a model's description lacks its " + name)
    return value


def entries(table: Table, name: str, limit: int = _MAX_ENTRIES) -> "Any":
    """A vector that is short enough to walk through; empty if it is absent."""
    vector = table.get(name) or ()
    if len(vector) > limit:
        raise FormatError("%s has %d entries; the limit is %d" % (name, len(vector), limit))
    return vector


def axes(table: Table, name: str) -> "tuple[int, ...]":
    """A shape or its strides."""
    return tuple(entries(table, name, _MAX_RANK))


def in_place(table: Table, name: str) -> "Any":
    """A vector's bytes, unread."""
    vector = table.get(name)
    return part(table.data, vector.start, vector.end - vector.start) if vector else b""


class FlatBuffers(Description):
    """Operators and encryption, which both schemas store alike. An item is a table."""

    kne_version: "tuple[int, ...] | None" = None

    def read_encryption(self, header: Table) -> None:
        mode = field(header, "encrypt_info", "mode") or 1
        self.encryption = mode - 1 if 1 <= mode <= 3 else -1
        if field(header, "encrypt_info", "key"):
            self.key = in_place(header.get("encrypt_info"), "key")

    def operands(self, knot: Table, kind: int) -> "Sequence[Table]":
        return knot.get("inputs" if kind == INPUTS else "outputs") or ()

    def _option_slots(self, knot: Table) -> "str | None":
        from kneron_mdl.core.operator_options import options_table

        return options_table(knot.get("builtin_options_type"), self.kne_version)

    def operator(self, knot: Table) -> "tuple[int, str, int, str]":
        tag = knot.get("builtin_options_type")
        slots = self._option_slots(knot) or ("unknown(%d)" % tag if tag else "NONE")
        return knot.get("opcode_index"), knot.get("name") or "", tag, slots.split()[0]

    def options(self, knot: Table) -> "dict[str, Any] | None":
        from kneron_mdl.core.operator_options import KNE

        slots = self._option_slots(knot)
        table = knot.union("builtin_options", slots, knot.schema + KNE) if slots else None
        return None if table is None else _option_values(table)

    def weights(self, knot: Table) -> "list[tuple[str, tuple[int, ...], int, Any]]":
        # A setup.bin stores floats, whatever the type in the source network was.
        return [
            (
                table.get("name") or "",
                axes(table, "shape"),
                table.get("type") if self.kne_version else _FLOAT,
                in_place(table, "values"),
            )
            for table in entries(knot, "weights")
        ]


def _option_values(table: Table) -> "dict[str, Any]":
    """Nested operators and constants stay vectors of tables."""
    values = {}
    for slot in table.slots.split()[1:]:
        name, kind = slot.split(":")
        value = table.get(name)
        if isinstance(value, Table):  # the common part of the pooling options
            values.update(_option_values(value))
        elif value is not None:
            values[name] = tuple(entries(table, name)) if len(kind) == 2 else value
    return values
