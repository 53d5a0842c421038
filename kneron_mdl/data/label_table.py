"""A table of pictures and their labels, as spreadsheets save it."""

import csv
import io
import os
import unicodedata
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

from kneron_mdl._support.notices import warn
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.pictures import has_picture_suffix
from kneron_mdl.data.samples import Sample

MAX_TABLE_BYTES = 1 << 30

_DELIMITERS = ",;\t| "
_PROBED_ROWS = 100
_LABEL_TITLES = {"label", "labels", "class", "category", "target", "truth", "classname", "classid"}
_OMITTED_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".bmp")

_Row = tuple[int, list[str]]  # its line, and its cells


def read_table(
    path: Path, folder: Path, label_column: str | None = None, encoding: str | None = None
) -> Iterator[Sample]:
    """The rows that name a picture. Titles, empty rows and other columns are passed over."""
    text = read_text(path, MAX_TABLE_BYTES, encoding)
    try:
        yield from _samples(text, path, folder, label_column)
    except csv.Error as error:
        raise FormatError(f"{path} is not a table: {error}") from error


def names_pictures(path: Path, folder: Path, encoding: str | None = None) -> bool:
    """Whether a table that merely lies in the folder is about its pictures."""
    text = read_text(path, MAX_TABLE_BYTES, encoding)
    try:
        return any(_picture_rows(text, delimiter, folder) for delimiter in _DELIMITERS)
    except csv.Error:
        return False


def _samples(text: str, path: Path, folder: Path, label_column: str | None) -> Iterator[Sample]:
    delimiter = max(_DELIMITERS, key=lambda choice: len(_picture_rows(text, choice, folder)))
    probed = _picture_rows(text, delimiter, folder)
    if not probed:
        raise FormatError(f"{path} has no row with a picture's file name and a label")
    first_line, first_cells = probed[0]
    pictures = _picture_column(first_cells, folder) or 0
    above = (row for row in islice(_rows(text, delimiter), _PROBED_ROWS) if row[0] < first_line)
    header = next((cells for _, cells in reversed(list(above)) if len(cells) > 1), [])
    labels = _label_column(path, header, probed, pictures, label_column)

    for line, cells in _rows(text, delimiter):
        if line < first_line or cells == header:
            continue
        name, label = (cells[index] if index < len(cells) else "" for index in (pictures, labels))
        found = _locate(name, folder)
        if found is None and (not name or has_picture_suffix(first_cells[pictures])):
            warn(f"{path}, line {line} names no picture and is left out")
        elif not label:
            raise FormatError(f"{path}, line {line}: {name} has no label")
        elif "\n" in label or "\r" in label:
            raise FormatError(
                f"{path}, line {line}: a label has a line break; is a quote unclosed?"
            )
        else:
            yield Sample(name.replace("\\", "/"), found or folder / name, label)


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _picture_rows(text: str, delimiter: str, folder: Path) -> list[_Row]:
    """Those of the first rows that have a picture's name and something else."""
    return [
        (line, cells)
        for line, cells in islice(_rows(text[: 1 << 20], delimiter), _PROBED_ROWS)
        if len(cells) > 1 and _picture_column(cells, folder) is not None
    ]


def _picture_column(cells: list[str], folder: Path) -> int | None:
    """A full name outranks a bare one, since a row number may look like the name of 1.jpg."""
    located = [(index, _locate(cell, folder)) for index, cell in enumerate(cells[:64])]
    ranked = [
        (not has_picture_suffix(cells[index]), not os.path.isfile(path), index)
        for index, path in located
        if path
    ]
    return min(ranked)[2] if ranked else None


def _locate(cell: str, folder: Path) -> Path | None:
    """The picture that a cell names. A name with a picture's ending need not exist."""
    name = cell.replace("\\", "/")
    if not name or "\0" in name:
        return None
    complete = has_picture_suffix(name)
    # macOS stores an accent apart from its letter, and a table may come from another system.
    spellings = dict.fromkeys([name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))])
    suffixes = ("",) if complete else _OMITTED_SUFFIXES
    for spelling, base, suffix in product(spellings, (folder, folder / "images"), suffixes):
        if os.path.isfile(path := base / (spelling + suffix)):
            return path
    return folder / name if complete else None


def _label_column(
    path: Path, header: list[str], rows: list[_Row], pictures: int, wanted: str | None
) -> int:
    titles = ["".join(filter(str.isalnum, title.casefold())) for title in header]
    if wanted is not None:
        folded = "".join(filter(str.isalnum, wanted.casefold()))
        if folded in titles:
            return titles.index(folded)
        if wanted.isdecimal() and len(wanted) < 6 and int(wanted) > 0:
            return int(wanted) - 1
        raise FormatError(f"{path} has no column {wanted!r}; its header is {header}")

    filled = {index for _, cells in rows for index, cell in enumerate(cells) if cell} - {pictures}
    titled = {index for index, title in enumerate(titles) if title in _LABEL_TITLES} - {pictures}
    for candidates in (titled, filled):
        if len(candidates) == 1:
            return min(candidates)
    names = [repr(header[i]) if i < len(header) else str(i + 1) for i in sorted(titled or filled)]
    raise FormatError(
        f"{path}: the labels could be in column {' or '.join(names)}; choose with --label-column"
    )
