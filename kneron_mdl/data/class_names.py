"""Files that name a model's classes."""

import csv
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.cells import DELIMITERS, as_number, is_comment, text_lines, title_key
from kneron_mdl.data.documents import parse_document

MAX_LABELS_BYTES = 16 << 20
MAX_CLASS_NUMBER = 1 << 20

# Titles of columns and keys of objects, the most telling first.
_NUMBER_TITLES = (
    *("index", "idx", "classindex", "classidx", "classid", "labelid", "categoryid", "id"),
    *("number", "no", "nr", "class", "label", ""),
)
_NAME_TITLES = (
    *("displayname", "classname", "labelname", "categoryname", "name", "label", "class"),
    *("category", "names", "labels", "classes", "classnames", "categories", "description"),
)
_LIST_KEYS = ("names", "id2label", "labels", "classes", "classnames", "categories", "label2id")
_NUMBER_FIRST = re.compile(r"(\d{1,9})(?:\s*[:,;=|\t]\s*|[.)]\s+|\s+-\s+|(?P<space>\s+))(.*)")
_NUMBER_LAST = re.compile(r"(.+?) ?[:,;=|\t] ?(\d{1,9})")
_MAX_LINE = 1000  # a longer line is not searched for a number at its end


class ClassNames(list[str]):
    """Names by class. `numbers` has what the file calls each class, where it says so."""

    numbers: Sequence[int] = ()


class _Unclear(Exception):
    """What is wrong with a file, without its name."""


def label_of(index: int, labels: Sequence[str]) -> str:
    """The name of a class, or nothing if it has none."""
    return labels[index] if 0 <= index < len(labels) else ""


def read_labels(path: PathLike, encoding: str | None = None) -> list[str]:
    """Class names from a list with one a line, a table, JSON, YAML or a TensorFlow label map.

    Numbers in the file decide the order, counted from 0 or else from 1. A number that is passed
    over gives an empty name.
    """
    text = read_text(path, MAX_LABELS_BYTES, encoding)
    try:
        labels = _parse(text, os.path.basename(path))
    except (_Unclear, csv.Error) as error:
        raise FormatError(f"{path}: {error}") from None
    if not labels:
        raise FormatError(f"{path} holds no class names")
    return labels


def write_labels(path: PathLike, labels: Sequence[str], inputs: Iterable[PathLike] = ()) -> None:
    """Save class names so that they read back the same: one a line, or else as a JSON list."""
    text = "".join(f"{label}\n" for label in labels)
    if not _reads_as(text, labels):
        text = json.dumps(list(labels), ensure_ascii=False, indent=0) + "\n"
    write_atomically(path, text.encode(errors="backslashreplace"), inputs)


def names_for(labels: Sequence[str], count: int) -> list[str]:
    """The names for a model with `count` classes, which settles what a file leaves open.

    Warns if they do not fit.
    """
    if not len(labels):
        return []
    readings = [labels]
    if numbers := getattr(labels, "numbers", ()):
        readings.append([name for name in labels if name])  # the model has no gaps
        readings.append([""] * numbers[0] + list(labels))  # its class 0 is not named
    elif title_key(labels[0]) in _NAME_TITLES:
        readings.append(labels[1:])
    elif len(labels) == 1:
        readings.append([name.strip() for name in re.split("[,;]", labels[0])])
    for reading in readings:
        if len(reading) == count:
            return _with_numbers_of(labels, reading)
    warn(f"there are {len(labels)} class names, but the model has {count} classes")
    return _with_numbers_of(labels, labels)


def _with_numbers_of(labels: Sequence[str], reading: Sequence[str]) -> ClassNames:
    names, numbers = ClassNames(reading), getattr(labels, "numbers", ())
    if numbers and len(reading) < len(labels):
        numbers = [number for number, name in zip(numbers, labels, strict=True) if name]
    names.numbers = range(len(reading)) if numbers and len(reading) > len(labels) else numbers
    return names


def _reads_as(text: str, labels: Sequence[str]) -> bool:
    with suppress(_Unclear, csv.Error), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return "".join(labels).isprintable() and _parse(text, "") == list(labels)
    return False


def _parse(text: str, file_name: str) -> list[str]:
    suffix = os.path.splitext(file_name)[1].lower()
    is_document = suffix in (".json", ".yaml", ".yml")
    if is_document or text.lstrip().startswith(("[", "{")):
        try:
            return _from_document(parse_document(text, suffix))
        except FormatError as error:
            if is_document or re.match(r"\s*[\[{]\s*(\d+\s*:|[\"'{]\w*[\"' ].)", text):
                raise _Unclear(f"it is neither a list of names nor an object: {error}") from None
    if items := re.findall(r"(?m)^\s*item\s*:?\s*\{([^{}]*)", text):
        return _from_objects([_label_map_item(item) for item in items])
    lines = [line.strip() for line in text_lines(text.strip()) if not is_comment(line)]
    if suffix in (".csv", ".tsv"):
        lines = [line.rstrip(",;\t") for line in lines if not re.fullmatch("sep=.", line)]
    filled = [line for line in lines if line]
    numbered = _from_table(filled) or _from_numbered_lines(filled, file_name)
    if numbered:
        return numbered
    while lines and not lines[-1]:
        lines.pop()
    while lines and not lines[0]:
        lines.pop(0)
    if "" in lines:
        raise _Unclear(
            f"an empty line follows {lines[lines.index('') - 1]!r}, and may or may not "
            "stand for a class; remove it or give that class a name"
        )
    return _from_column(filled) if suffix in (".csv", ".tsv") else filled


def _by_number(pairs: Iterable[tuple[int, str]]) -> ClassNames:
    named: dict[int, str] = {}
    for number, name in pairs:
        if named.setdefault(number, name) != name:
            raise _Unclear(f"class {number} is both {named[number]!r} and {name!r}")
    if not named:
        return ClassNames()
    if max(named) > MAX_CLASS_NUMBER:
        raise _Unclear(f"the class number {max(named)} is above the limit of {MAX_CLASS_NUMBER}")
    numbers = range(1 if min(named) == 1 else 0, max(named) + 1)
    names = ClassNames(named.get(number, "") for number in numbers)
    names.numbers = numbers
    return names


def _from_document(document: Any) -> list[str]:
    if isinstance(document, Mapping):
        by_key = {title_key(key): value for key, value in document.items()}
        inner = [by_key[key] for key in _LIST_KEYS if isinstance(by_key.get(key), list | dict)]
        document = inner[0] if inner else document
    if isinstance(document, Mapping):
        readings = [
            _by_number((as_number(key) or 0, _name(value)) for key, value in entries)
            for entries in (document.items(), [pair[::-1] for pair in document.items()])
            if len({as_number(key) for key, _ in entries} - {None}) == len(entries)
        ]
        whole = [names for names in readings if len(names) == len(document)] or readings
        if len(whole) == 2 and whole[0] != whole[1]:
            raise _Unclear("either its keys or its values may be the class numbers; make it a list")
        if whole:
            return whole[0]
    elif isinstance(document, list):
        if document and all(isinstance(entry, Mapping) for entry in document):
            return _from_objects(document)
        if document and all(_is_numbered_pair(entry) for entry in document):
            return _by_number((as_number(number) or 0, _name(name)) for number, name in document)
        return [_name(entry) for entry in document]
    raise _Unclear('it is neither a list of names nor an object like {"0": "cat"}')


def _is_numbered_pair(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and as_number(entry[0]) is not None


def _name(entry: Any) -> str:
    if isinstance(entry, Mapping):
        entry = _field(entry, _NAME_TITLES)
    if isinstance(entry, list) and all(isinstance(part, str) for part in entry):
        return " ".join(entry)  # as in ["n01440764", "tench"]
    if entry is None or isinstance(entry, list | dict):
        raise _Unclear("an entry is empty or nested, where a class name is expected")
    return str(entry)


def _field(entry: Mapping[str, Any], titles: Sequence[str]) -> Any:
    by_key = {title_key(key): value for key, value in entry.items()}
    return next((by_key[title] for title in titles if title in by_key), None)


def _from_objects(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    rows = [{title_key(key): value for key, value in entry.items()} for entry in entries]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    number, name = _columns(titles, [[row.get(title) for title in titles] for row in rows])
    if name is None:
        raise _Unclear(f"its entries have no name, only {', '.join(map(repr, titles[:8]))}")
    names = [_name(row.get(titles[name])) for row in rows]
    if number is None:
        return names
    return _by_number(
        zip((as_number(row[titles[number]]) or 0 for row in rows), names, strict=True)
    )


def _label_map_item(item: str) -> dict[str, str]:
    fields = re.findall(r"""(\w+)\s*:\s*(?:"([^"]*)"|'([^']*)'|(\d+))""", item)
    return {key: "".join(values) for key, *values in fields}


def _columns(titles: Sequence[str], rows: Sequence[Sequence[Any]]) -> tuple[int | None, int | None]:
    """The positions of the class numbers and of the names, by their titles."""
    numbered = {}
    for column, title in enumerate(titles):
        cells = [row[column] if column < len(row) else None for row in rows]
        missing = [row for row, cell in zip(rows, cells, strict=True) if as_number(cell) is None]
        if not missing:
            numbered[title] = column
        elif title in _NUMBER_TITLES[:8] and len(missing) < len(rows):
            raise _Unclear(f"the entry {missing[0]} has no class number")
    number = next((numbered[title] for title in _NUMBER_TITLES if title in numbered), None)
    others = {title: column for column, title in enumerate(titles) if column != number}
    name = next((others[title] for title in _NAME_TITLES if title in others), None)
    if name is None and number is not None and len(others) == 1:
        (name,) = others.values()
    return number, name


def _from_table(lines: list[str]) -> list[str] | None:
    """The names in a table with a header, above which titles may stand."""
    known = {*_NUMBER_TITLES, *_NAME_TITLES} - {""}
    for start, line in enumerate(lines[:10]):
        for delimiter in DELIMITERS:
            titles = [title_key(cell) for cell in line.split(delimiter)]
            # Names such as "no entry" and "label, tag" begin with the word of a title.
            telling = len(known.intersection(titles)) >= (2 if delimiter == " " else 1)
            if len(titles) < 2 or not telling:
                continue
            below = [f"{other}\n" for other in lines[start + 1 :] if other != line]
            rows = list(csv.reader(below, delimiter=delimiter, skipinitialspace=True))
            has_columns = 2 * sum(len(row) > 1 for row in rows) > len(rows)
            if has_columns and (names := _from_rows(titles, rows, delimiter)):
                return names
            if not has_columns and delimiter != " " and known.issuperset(titles):
                raise _Unclear(f"no names stand under the header {line!r}")
    return None


def _from_rows(titles: list[str], rows: list[list[str]], delimiter: str) -> list[str] | None:
    number, name = _columns(titles, rows)
    if name is None or (number is None and any(len(row) != len(titles) for row in rows)):
        return None
    # Commas in a last column, as in "tench, Tinca tinca", often go unquoted.
    end = None if name == len(titles) - 1 else name + 1
    names = [f"{delimiter.strip()} ".join(row[name:end]).strip() for row in rows]
    if number is None:
        return names
    return _by_number(zip((as_number(row[number]) or 0 for row in rows), names, strict=True))


def _from_column(lines: list[str]) -> list[str]:
    names = [_unquoted(line) for line in lines]
    return names[1:] if names and title_key(names[0]) in _NAME_TITLES else names


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name.strip())
    return quoted[2].replace('""', '"') if quoted else name.strip()


def _from_numbered_lines(lines: list[str], file_name: str) -> list[str] | None:
    """The names on lines that begin or end with their class number; None if they do not."""
    matches = [_NUMBER_FIRST.fullmatch(re.sub(r'^"(\d+)"', r"\1", line)) for line in lines]
    last = [_NUMBER_LAST.fullmatch(line[:_MAX_LINE]) for line in lines]
    if at_end := sum(map(bool, last)) > sum(map(bool, matches)):
        pairs = [match and (int(match[2]), _unquoted(match[1])) for match in last]
        only_spaces = False
    else:
        pairs = [match and (int(match[1]), _unquoted(match[3])) for match in matches]
        only_spaces = all(match["space"] for match in matches if match)
    found = [pair for pair in pairs if pair]
    if 2 * len(found) <= len(lines) or not _are_class_numbers(found, only_spaces or at_end):
        return None
    numbers = [number for number, _ in found]
    if stray := [line for line, pair in zip(lines, pairs, strict=True) if not pair]:
        if all(pair[0] == position for position, pair in enumerate(pairs) if pair):
            return None  # the places say the same as the numbers
        if only_spaces and min(numbers) > 0:
            return None
        if any(pairs[: len(stray)]):
            raise _Unclear(f"most lines have a class number, but {stray[-1]!r} has none")
        warn(f"{file_name}: {stray[0]!r} is taken for a title, as it has no class number")
    if only_spaces and numbers != sorted(numbers) and lines == sorted(lines):
        # `finetune` lists its class folders so, and once did without saying that.
        if file_name.endswith(".labels.txt"):
            return None
        raise _Unclear(
            "the lines are sorted as text, so their numbers may be class numbers or belong to the "
            "names; write '10: name' for the first, or a JSON list for the second"
        )
    return _by_number(found)


def _are_class_numbers(pairs: Sequence[tuple[int, str]], must_count_up: bool) -> bool:
    """Numbers may also belong to the names, as in "30 km/h" and "16:9", or count pictures."""
    numbers, names = [number for number, _ in pairs], {name for _, name in pairs}
    counts_up = min(numbers) <= 1 and max(numbers) < 2 * len(set(numbers))
    are_names = 2 * len(names) > len(pairs)  # unlike "star" after 1, 2 and 3
    if must_count_up:
        return counts_up and are_names and len(set(numbers)) == len(pairs)
    if counts_up or not are_names or any(name[:1].isdigit() for name in names):
        return counts_up
    if numbers != sorted(numbers):
        raise _Unclear(
            "its numbers neither count up nor stand in order, so they may be class numbers or "
            "belong to the names; sort the lines for the first, or make a JSON list for the second"
        )
    return True
