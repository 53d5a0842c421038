"""The field tables of `core.records` as structs. Only building one imports construct."""

import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.core.records import record_size, word_type

Record = dict[str, Any]


@cache
def _struct(table: str) -> Any:
    import construct

    words = {"I": construct.Int32ul, "i": construct.Int32sl, "f": construct.Float32l}
    return construct.Struct(*(name / words[word_type(name)] for name in table.split()))


def parse_record(table: str, data: memoryview, offset: int, what: str) -> Record:
    """The record at `offset`. `what` names it in an error."""
    end = offset + record_size(table)
    if end > len(data):
        raise FormatError(f"{what} ends at {end:#x} but the data ends at {len(data):#x}")
    names = table.split()
    values = struct.unpack("<" + "".join(map(word_type, names)), data[offset:end])
    return dict(zip(names, values, strict=True))


def build_record(table: str, values: Mapping[str, Any]) -> bytes:
    """The bytes of a record. Fields that `values` lacks are 0."""
    import construct

    try:
        return bytes(_struct(table).build({name: values.get(name, 0) for name in table.split()}))
    except construct.ConstructError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"a value does not fit its 32-bit field: {cause}") from error
