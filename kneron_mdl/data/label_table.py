"""A table of pictures and their labels, as spreadsheets save it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kneron_mdl._support.notices import Findings
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.cells import DELIMITERS, as_number, counts_rows, is_comment, title_key
from kneron_mdl.data.listed_pictures import ListedPictures
from kneron_mdl.data.pictures import has_picture_suffix
from kneron_mdl.data.samples import Sample

MAX_TABLE_BYTES = 1 << 30
PREDICTION_COLUMNS = ("picture", "label", "class", "name", "confidence", "top5", "error")

# The layout is worked out from the start of a table.
_PROBED_ROWS, _PROBED_COLUMNS, _PROBED_CHARACTERS = 100, 64, 1 << 20
_LABEL_TITLES = {
    *("label", "labels", "class", "category", "target", "truth", "groundtruth"),
    *("classname", "classid", "labelname", "labelid", "truelabel", "trueclass"),
}
_PICTURE_TITLES = (  # the most telling first
    {"picture", "image", "img", "photo", "imagepath", "imgpath", "imagefile", "imagename"},
    {"path", "filepath", "file", "filename", "fname"},
    {"imageid", "imgid", "pictureid", "photoid", "fileid"},
    {"id", "name"},
)
_PICTURE_WORD = re.compile("image|img|picture|photo|file|path|fname")
_INDEX_TITLES = {"", "index", "idx", "unnamed0", "unnamed01", "row", "no", "nr"}
_KNOWN_TITLES = _LABEL_TITLES.union(*_PICTURE_TITLES)


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class LabelTable:
    """The rows that name a picture. Titles, empty rows and other columns are passed over."""

    def __init__(self, path: Path, folder: Path, encoding: str | None = None) -> None:
        self._path, self._folder = path, folder
        self._text = read_text(path, MAX_TABLE_BYTES, encoding)
        self._pictures = ListedPictures([folder, folder / "images", path.parent])
        start = self._text[:_PROBED_CHARACTERS]
        probes = {choice: self._probe(start, choice) for choice in DELIMITERS}
        self._delimiter = max(probes, key=lambda choice: len(self._with_pictures(probes[choice])))
        self._start = probes[self._delimiter]
        self._body = self._with_pictures(self._start)
        self._numbered_header = self._find_numbered_header()
        self._body = [row for row in self._body if row is not self._numbered_header]

    @property
    def names_pictures(self) -> bool:
        """Whether a table that merely lies in the folder is about its pictures."""
        return bool(self._body)

    def samples(
        self, picture_column: str | None, label_column: str | None, whole_folder: bool
    ) -> Iterator[Sample]:
        """A sample for each row. With `whole_folder`, each picture there should have one."""
        if not self._body:
            raise FormatError(f"{self._path} has no row with a picture's file name and a label")
        header = self._header()
        titles = self._titles(header)
        pictures = self._picture_column(titles, picture_column, label_column)
        labels = self._label_columns(titles, pictures, label_column)
        width = max(len(titles), pictures + 1, labels[-1] + 1)
        has_suffixes = any(has_picture_suffix(row.cell(pictures)) for row in self._body)
        findings, name = Findings(), self._path.name
        for row in self._data_rows(header):
            picture, place = row.cell(pictures), f"line {row.line}"
            if not picture or (has_suffixes and not self._is_picture(picture)):
                if header or row.line > self._body[0].line:  # above, it is a title
                    findings.note(f"row(s) of {name} name no picture and are left out", place)
                continue
            if len(row.cells) > width and labels == [width - 1] and label_column is None:
                findings.note(
                    f"row(s) of {name} go on after their label, which is cut there", place
                )
            label = self._label(row, picture, labels, titles)
            path = self._pictures.take(picture)
            yield Sample(picture.replace("\\", "/"), path, label, place=f"{name}, {place}")
        self._pictures.note_unlisted(findings, self._path, self._folder if whole_folder else None)
        findings.warn()

    def _rows(self, text: str, delimiter: str) -> Iterator[_Row]:
        lines = io.StringIO(text.rstrip("\x1a"), newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield _Row(reader.line_num, cells)

    def _probe(self, text: str, delimiter: str) -> list[_Row]:
        try:
            return list(islice(self._rows(text, delimiter), _PROBED_ROWS))
        except csv.Error:
            return []

    def _data_rows(self, header: _Row | None) -> Iterator[_Row]:
        try:
            for row in self._rows(self._text, self._delimiter):
                if header and (row.line <= header.line or row.cells == header.cells):
                    continue
                is_title = not header and len(row.cells) == 1 and row.line < self._body[0].line
                is_remark = is_title or is_comment(" ".join(row.cells))
                if not is_remark or self._is_picture(row.cells[0]):
                    yield row
        except csv.Error as error:
            raise FormatError(f"{self._path} is not a table: {error}") from error

    def _is_picture(self, cell: str) -> bool:
        """A name with a picture's ending need not exist."""
        return has_picture_suffix(cell) or self._pictures.find(cell) is not None

    def _with_pictures(self, rows: list[_Row]) -> list[_Row]:
        return [
            row
            for row in rows
            if len(row.cells) > 1 and any(map(self._is_picture, row.cells[:_PROBED_COLUMNS]))
        ]

    def _find_numbered_header(self) -> _Row | None:
        """pandas calls columns 0, 1, ... unless told otherwise, and there may be a picture 0."""
        first, *below = self._start or [_Row(0, [])]
        titles = [cell for cell in first.cells if cell]
        is_numbered = len(titles) > 1 and titles == list(map(str, range(len(titles))))
        has_suffixes = any(has_picture_suffix(cell) for row in below for cell in row.cells)
        return first if is_numbered and has_suffixes else None

    def _header(self) -> _Row | None:
        """The last row above the pictures with a title that we know, or else unlike any below."""
        above = [row for row in self._start if row.line < self._body[0].line and len(row.cells) > 1]
        known = [row for row in above if not _KNOWN_TITLES.isdisjoint(map(title_key, row.cells))]
        below = {cell for row in self._body for cell in row.cells if cell}
        unlike = [
            row
            for row in above
            if all(cell not in below and as_number(cell) is None for cell in row.cells)
        ]
        return next(reversed(known or unlike), self._numbered_header)

    def _titles(self, header: _Row | None) -> list[str]:
        if header is None:
            return []
        # R leaves the column of row numbers without even an empty title.
        longer = all(len(row.cells) == len(header.cells) + 1 for row in self._body)
        counts = self._counts_rows(0) and self._body[0].cells[0] == "1"
        return ["", *header.cells] if longer and counts else header.cells

    def _counts_rows(self, column: int) -> bool:
        return counts_rows([as_number(row.cell(column)) for row in self._body])

    def _picture_column(self, titles: list[str], wanted: str | None, label: str | None) -> int:
        if wanted is not None:
            return self._named_column(titles, wanted)
        keys = dict(enumerate(map(title_key, titles)))
        found = self._columns_with_pictures()
        if label is not None:
            found.pop(self._named_column(titles, label), None)
        # Each test narrows the columns down, unless none passes it.
        tests = (
            lambda column: _PICTURE_WORD.search(keys.get(column, "")) and any(found[column]),
            lambda column: any(has_picture_suffix(row.cell(column)) for row in self._body),
            lambda column: keys.get(column) not in _LABEL_TITLES,
            lambda column: any(found[column]),
            *(lambda column, known=known: keys.get(column) in known for known in _PICTURE_TITLES),
            lambda column: keys.get(column) not in _INDEX_TITLES,
            lambda column: all(found[column]),
            lambda column: len(set(found[column])) == len(found[column]),
        )
        columns = list(found)
        for test in tests:
            columns = list(filter(test, columns)) or columns
        if len({tuple(found[column]) for column in columns}) != 1:
            raise self._undecided("pictures", columns or [0], titles, "--picture-column")
        if keys.get(columns[0]) == "id" and self._counts_rows(columns[0]):  # it may be an index
            rivals = [
                column
                for column, paths in found.items()
                if keys.get(column) not in _INDEX_TITLES | _LABEL_TITLES
                and len(set(paths) - {None}) == len(paths)
                and paths != found[columns[0]]
            ]
            if rivals and len(titles) > 2:
                raise self._undecided("pictures", columns + rivals, titles, "--picture-column")
        if keys.get(columns[0]) in _INDEX_TITLES | _LABEL_TITLES:
            for column, key in keys.items():
                if any(key in known for known in _PICTURE_TITLES[:3]) or key == "id":
                    is_full_name = has_picture_suffix(self._body[0].cell(columns[0]))
                    return columns[0] if is_full_name else column
        return columns[0]

    def _columns_with_pictures(self) -> dict[int, list[Path | None]]:
        width = min(max(len(row.cells) for row in self._body), _PROBED_COLUMNS)
        return {
            column: [self._pictures.find(row.cell(column)) for row in self._body]
            for column in range(width)
            if any(self._is_picture(row.cell(column)) for row in self._body)
        }

    def _label_columns(self, titles: list[str], pictures: int, wanted: str | None) -> list[int]:
        """The column of the labels, or a column for each class that holds 0 or 1."""
        if wanted is not None:
            return [self._named_column(titles, wanted)]
        if tuple(titles) == PREDICTION_COLUMNS:
            return [PREDICTION_COLUMNS.index("label")]
        keys = dict(enumerate(map(title_key, titles)))
        filled = {index for row in self._body for index, cell in enumerate(row.cells) if cell}
        others = sorted(filled - {pictures})
        titled = [
            index for index, key in keys.items() if key in _LABEL_TITLES and index != pictures
        ]
        if len(self._body) > 1:
            indices = {index for index, key in keys.items() if key in {*_INDEX_TITLES, "id"}}
            others = [i for i in others if not (i in indices and self._counts_rows(i))]
        if not others and not titled:
            raise FormatError(
                f"{self._path} has no column of labels, unless --label-column names one; "
                f"its header is {titles}"
            )
        unindexed = [index for index in others if keys.get(index) not in _INDEX_TITLES]
        for candidates in (titled, others, unindexed):
            if len(candidates) == 1:
                return candidates
        flags = [[as_number(row.cell(index)) for index in unindexed] for row in self._body]
        if not titled and set(unindexed) <= keys.keys() and all(map(_is_one_hot, flags)):
            return unindexed
        raise self._undecided("labels", titled or others, titles, "--label-column")

    def _label(self, row: _Row, picture: str, columns: list[int], titles: list[str]) -> str:
        place, label = f"{self._path}, line {row.line}", row.cell(columns[0])
        if len(columns) > 1:
            flags = [as_number(row.cell(column)) for column in columns]
            if not _is_one_hot(flags):
                raise FormatError(f"{place}: {picture} has a 1 for several classes, or for none")
            label = titles[columns[flags.index(1)]]
        if not label:
            raise FormatError(f"{place}: {picture} has no label")
        if "\n" in label or "\r" in label:
            raise FormatError(f"{place}: a label has a line break; is a quote unclosed?")
        return label

    def _named_column(self, titles: list[str], wanted: str) -> int:
        keys = list(map(title_key, titles))
        if title_key(wanted) in keys:
            return keys.index(title_key(wanted))
        if position := as_number(wanted):
            return position - 1
        raise FormatError(f"{self._path} has no column {wanted!r}; its header is {titles}")

    def _undecided(
        self, what: str, columns: list[int], titles: list[str], flag: str
    ) -> FormatError:
        names = [repr(titles[i]) if i < len(titles) and titles[i] else str(i + 1) for i in columns]
        return FormatError(
            f"{self._path}: the {what} could be in column {' or '.join(names)}; choose with {flag}"
        )


def _is_one_hot(flags: Sequence[int | None]) -> bool:
    return flags.count(1) == 1 and flags.count(0) == len(flags) - 1
