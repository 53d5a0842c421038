"""Class names in tables and documents, whose titles and keys say what each value is."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.cells import DELIMITERS, as_number, counts_rows, title_key

MAX_CLASS_NUMBER = 1 << 20

# Titles of columns and keys of objects, the most telling first.
NAME_TITLES = (
    *("displayname", "classname", "labelname", "categoryname", "name", "label", "class"),
    *("category", "names", "labels", "classes", "classnames", "categories", "description"),
)
_ID_TITLES = ("index", "idx", "classindex", "classidx", "classid", "labelid", "categoryid", "id")
_NUMBER_TITLES = (*_ID_TITLES, "ids", "classnumber", "number", "no", "nr", "class", "label")
_PANDAS_TITLES = ("", "unnamed0")  # of the index that it saves with a table
_ROW_TITLES = ("index", "idx", "number", "no", "nr")
_COLLECTION_KEYS = (
    *("id2label", "label2id", "idxtoclass", "classtoidx", "labelmap"),
    *("names", "labels", "classes", "classnames", "categories"),
)
_MAX_TITLE_LINES = 10


class ClassNames(list[str]):
    """Names by class. `numbers` has what the file calls each class, where it says so."""

    numbers: Sequence[int] = ()


def by_number(pairs: Iterable[tuple[int, str]]) -> ClassNames:
    """Names in the order of their numbers, which count from 0 or else from 1."""
    named: dict[int, str] = {}
    for number, name in pairs:
        if named.setdefault(number, name) != name:
            raise FormatError(f"class {number} is both {named[number]!r} and {name!r}")
    if not named:
        return ClassNames()
    if max(named) > MAX_CLASS_NUMBER:
        raise FormatError(f"the class number {max(named)} is above the limit of {MAX_CLASS_NUMBER}")
    numbers = range(1 if min(named) == 1 else 0, max(named) + 1)
    names = ClassNames(named.get(number, "") for number in numbers)
    names.numbers = numbers
    return names


def names_in_document(document: Any) -> list[str]:
    """From parsed JSON or YAML: a list of names, pairs or objects, or a map to or from numbers."""
    if isinstance(document, Mapping):
        document = _as_objects(document) or _collection_in(document)
    if isinstance(document, Mapping):
        readings = [
            by_number((as_number(key) or 0, _name(value)) for key, value in entries)
            for entries in (document.items(), [pair[::-1] for pair in document.items()])
            if len({as_number(key) for key, _ in entries} - {None}) == len(entries)
        ]
        whole = [names for names in readings if len(names) == len(document)] or readings
        if len(whole) == 2 and whole[0] != whole[1]:
            raise FormatError("its keys or its values may be the class numbers; make it a list")
        if whole:
            return whole[0]
    elif isinstance(document, list):
        if document and all(isinstance(entry, Mapping) for entry in document):
            return names_in_objects(document)
        if all(isinstance(entry, list) and len(entry) == 2 for entry in document):
            for pairs in (document, [pair[::-1] for pair in document]):
                if all(as_number(number) is not None for number, _ in pairs):
                    return by_number((as_number(key) or 0, _name(name)) for key, name in pairs)
        return [_name(entry) for entry in document]
    raise FormatError('it is neither a list of names nor an object like {"0": "cat"}')


def names_in_objects(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    """From an object for each class, such as {"id": 0, "name": "cat"}."""
    keyed = [{title_key(key): value for key, value in entry.items()} for entry in entries]
    titles = list(dict.fromkeys(title for entry in keyed for title in entry))
    rows = [[entry.get(title) for title in titles] for entry in keyed]
    number, name = _columns(titles, rows)
    if name is None:
        raise FormatError(f"its entries have no name, only {', '.join(map(repr, titles[:8]))}")
    return _in_order([_name(row[name]) for row in rows], rows, number)


def names_in_table(lines: list[str]) -> list[str] | None:
    """From a table with a header, above which titles may stand. None if there is no header."""
    known = {*_NUMBER_TITLES, *NAME_TITLES}
    for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in DELIMITERS:
            titles = [title_key(cell) for cell in line.split(delimiter)]
            # Names such as "no entry" and "label, tag" begin with the word of a title.
            telling = len(known.intersection(titles)) >= (2 if delimiter == " " else 1)
            if len(titles) < 2 or not telling:
                continue
            below = [f"{other}\n" for other in lines[start + 1 :] if other != line]
            rows = list(csv.reader(below, delimiter=delimiter, skipinitialspace=True))
            has_columns = 2 * sum(len(row) > 1 for row in rows) > len(rows)
            if has_columns and (names := _names_in_rows(titles, rows, delimiter)):
                return names
            if not has_columns and delimiter != " " and known.issuperset(titles):
                raise FormatError(f"no names stand under the header {line!r}")
    return None


def _as_objects(document: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of a table that is stored by column, as {"id": [1, 0], "name": ["dog", "cat"]}."""
    lists = {title_key(key): value for key, value in document.items() if isinstance(value, list)}
    names = next((lists[title] for title in NAME_TITLES if title in lists), [])
    columns = {title: cells for title, cells in lists.items() if len(cells) == len(names)}
    if len(columns) < 2 or columns.keys().isdisjoint(_NUMBER_TITLES):
        return None
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _collection_in(document: Mapping[str, Any]) -> Any:
    """The part of a model's or a data set's settings that has the names, or else the whole."""
    parts = {title_key(key): value for key, value in document.items()}
    collections = (parts.get(key) for key in _COLLECTION_KEYS)
    return next((part for part in collections if isinstance(part, list | dict)), document)


def _name(entry: Any) -> str:
    if isinstance(entry, Mapping):
        fields = {title_key(key): value for key, value in entry.items()}
        entry = next((fields[title] for title in NAME_TITLES if title in fields), None)
    if isinstance(entry, list) and all(isinstance(part, str) for part in entry):
        return " ".join(entry)  # as in ["n01440764", "tench"]
    if entry is None or isinstance(entry, list | dict):
        raise FormatError("an entry is empty or nested, where a class name is expected")
    return str(entry)


def _names_in_rows(titles: list[str], rows: list[list[str]], delimiter: str) -> list[str] | None:
    number, name = _columns(titles, rows)
    if name is None or (number is None and any(len(row) != len(titles) for row in rows)):
        return None
    # Commas in a last column, as in "tench, Tinca tinca", often go unquoted.
    end = None if name == len(titles) - 1 else name + 1
    names = [f"{delimiter.strip()} ".join(row[name:end]).strip() for row in rows]
    return _in_order(names, rows, number)


def _in_order(names: list[str], rows: Sequence[Sequence[Any]], number: int | None) -> list[str]:
    if number is None:
        return names
    return by_number(zip((as_number(row[number]) or 0 for row in rows), names, strict=True))


def _columns(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> tuple[int | None, int | None]:
    """The positions of the class numbers and of the names."""
    numbered: dict[str, list[int]] = {}
    for column, title in enumerate(titles):
        cells = [as_number(row[column]) if column < len(row) else None for row in rows]
        numbers = [cell for cell in cells if cell is not None]
        if len(numbers) == len(rows):
            numbered[title] = numbers
        elif numbers and title in _ID_TITLES:
            raise FormatError(f"the entry {rows[cells.index(None)]} has no class number")
    name_titles = [title for title in NAME_TITLES if title in titles]
    if name_titles and len(numbered) == len(titles) > 1:  # the names are digits
        del numbered[name_titles[0]]
    number_title = _title_of_numbers(numbered)
    others = {title: column for column, title in enumerate(titles) if title != number_title}
    name = next((others[title] for title in NAME_TITLES if title in others), None)
    if name is None and number_title is not None and len(others) == 1:
        (name,) = others.values()
    return None if number_title is None else titles.index(number_title), name


def _title_of_numbers(columns: Mapping[str, list[int]]) -> str | None:
    """Which column of whole numbers orders the classes. Raises if that is open."""
    titled = [title for title in _NUMBER_TITLES if title in columns]
    # Under any title, a column may hold the class numbers if it has each of them once.
    complete = [
        title
        for title, numbers in columns.items()
        if title not in _PANDAS_TITLES and counts_rows(sorted(numbers))
    ]
    if titled:
        best = titled[0]
        may_be_row_numbers = best in _ROW_TITLES and counts_rows(columns[best])
        for other in complete if may_be_row_numbers else ():
            if not counts_rows(columns[other]):
                raise FormatError(f"{best!r} or {other!r} may be the class numbers; keep only one")
        return best
    if len(complete) == 1 and 0 in columns[complete[0]]:  # a rank would begin with 1
        return complete[0]
    for title in complete:
        if not counts_rows(columns[title]):
            raise FormatError(f"{title!r} may be the class numbers; call it 'id', or leave it out")
    return next((title for title in _PANDAS_TITLES if title in columns), None)
