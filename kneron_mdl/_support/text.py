"""Text from bytes, and rows as text."""

import json
import os
from collections.abc import Container, Iterable, Sequence
from itertools import starmap

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.guard import note_input
from kneron_mdl._support.notices import printable
from kneron_mdl.core.errors import FormatError, InputError


def decode_text(data: bytes, encoding: str | None = None, errors: str = "strict") -> str:
    """Bytes in the named encoding, or else in Unicode as Python's `json` reads it."""
    return data.decode(encoding or json.detect_encoding(data), errors)


def read_text(
    path: PathLike, limit_bytes: int, encoding: str | None = None, errors: str = "strict"
) -> str:
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    if os.path.getsize(path) > limit_bytes:
        raise InputError(f"{path} is larger than the limit of {limit_bytes >> 20} MB")
    note_input(path)
    with open(path, "rb") as stream:
        data = stream.read()
    try:
        return decode_text(data, encoding, errors).lstrip("\ufeff")
    except UnicodeError as error:
        raise FormatError(
            f"{path} is not {encoding or 'Unicode'} text ({error}); save it as UTF-8, "
            "or name its encoding, as in --encoding cp1252"
        ) from error
    except LookupError as error:
        raise InputError(f"unknown text encoding {encoding!r}") from error


def table(rows: Iterable[Sequence[str]], right: Container[int] = (), indent: int = 0) -> str:
    """Aligned columns, safe for a terminal. Those numbered in `right` align to the right.

    A row is never wrapped, so that grep and a pager work on it.
    """
    from rich.cells import cell_len

    cells = [[printable(text) for text in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    lines = ("  ".join(starmap(padded, enumerate(row))) for row in cells)
    return "\n".join((" " * indent + line).rstrip() for line in lines)


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))
