"""Files that name a model's classes."""

import csv
import json
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress

from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.cells import is_comment, text_lines, title_key
from kneron_mdl.data.class_name_lines import numbered_names, unquoted
from kneron_mdl.data.class_name_tables import (
    NAME_TITLES,
    ClassNames,
    names_in_document,
    names_in_objects,
    names_in_table,
)
from kneron_mdl.data.documents import parse_document

MAX_LABELS_BYTES = 16 << 20

# How a printed list or dict begins, unlike a first class such as "[PAD]".
_PRINTED_COLLECTION = re.compile(r"""\s*[\[{]\s*(\d+\s*:|["'{]\w*["' ].)""")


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
    except (FormatError, csv.Error) as error:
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
    elif title_key(labels[0]) in NAME_TITLES:
        readings.append(labels[1:])
    elif len(labels) == 1:
        readings.append([unquoted(name) for name in re.split("[,;\t]", labels[0])])
    for reading in readings:
        if len(reading) == count:
            return _with_numbers_of(labels, reading)
    warn(
        f"there are {len(labels)} class names, but the model has {count} classes; "
        f"its first class is taken to be {labels[0][:40]!r}"
    )
    return _with_numbers_of(labels, labels)


def _with_numbers_of(labels: Sequence[str], reading: Sequence[str]) -> ClassNames:
    names, numbers = ClassNames(reading), getattr(labels, "numbers", ())
    if numbers and len(reading) < len(labels):
        numbers = [number for number, name in zip(numbers, labels, strict=True) if name]
    names.numbers = range(len(reading)) if numbers and len(reading) > len(labels) else numbers
    return names


def _reads_as(text: str, labels: Sequence[str]) -> bool:
    with suppress(FormatError, csv.Error), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return "".join(labels).isprintable() and _parse(text, "") == list(labels)
    return False


def _parse(text: str, file_name: str) -> list[str]:
    suffix = os.path.splitext(file_name)[1].lower()
    is_document, is_table = suffix in (".json", ".yaml", ".yml"), suffix in (".csv", ".tsv")
    if is_document or text.lstrip().startswith(("[", "{")):
        try:
            document = parse_document(text, suffix)
        except FormatError as error:
            if is_document or _PRINTED_COLLECTION.match(text):
                raise FormatError(f"it is neither a list of names nor an object: {error}") from None
        else:
            return names_in_document(document)
    if items := re.findall(r"(?m)^\s*item\s*:?\s*\{([^{}]*)", text):
        return names_in_objects([_label_map_item(item) for item in items])
    lines = [line.strip() for line in text_lines(text.strip()) if not is_comment(line)]
    if is_table:
        lines = [line.rstrip(",;\t") for line in lines if not re.fullmatch("sep=.", line)]
    filled = [line for line in lines if line]
    if not filled:
        return []
    if names := names_in_table(filled) or numbered_names(filled, file_name):
        return names
    _refuse_gaps(lines)
    names = list(map(unquoted, filled))
    if is_table:
        return names[1:] if title_key(names[0]) in NAME_TITLES else names
    all_quoted = len(names) > 1 and all(map(str.__ne__, names, filled))
    return names if all_quoted else filled


def _label_map_item(item: str) -> dict[str, str]:
    fields = re.findall(r"""(\w+)\s*:\s*(?:"([^"]*)"|'([^']*)'|(\d+))""", item)
    return {key: "".join(values) for key, *values in fields}


def _refuse_gaps(lines: list[str]) -> None:
    if gap := re.search(r"(?m)^(.+)\n\n+.", "\n".join(lines)):
        raise FormatError(
            f"an empty line follows {gap[1]!r}, and may or may not stand for a class; "
            "remove it or give that class a name"
        )
