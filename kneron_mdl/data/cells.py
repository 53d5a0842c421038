"""The lines and cells of text files, as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Sequence

DELIMITERS = ",;\t| "


def text_lines(text: str) -> list[str]:
    """The lines, whichever system ended them. Windows programs may double the carriage return."""
    return re.split(r"\r{0,2}\n|\r", text.rstrip("\x1a"))


def is_comment(line: str) -> bool:
    """A `#` with more after it. Alone it is a name, as in a list of characters."""
    return re.match(r"\s*#+\s+\S", line) is not None


def title_key(title: object) -> str:
    """A column's title without case, spaces and punctuation."""
    return "".join(filter(str.isalnum, str(title).casefold()))


def folded(name: str) -> str:
    """A name without what people and systems spell differently: case, spacing, stored accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def as_number(cell: object) -> int | None:
    """A whole number from 0, as programs write it: 3, 3.0, 3,00 or 3.000000e+00.

    3.000 does not count, as it may be three thousand.
    """
    if not isinstance(cell, str | int | float):
        return None
    text = str(cell).strip().removeprefix("'")
    if match := re.fullmatch(r"\+?(\d{1,9})(?:[.,]0{1,2}|\.0{4,})?", text):
        return int(match[1])
    if re.fullmatch(r"\d(\.\d+)?[eE]\+0?[0-8]", text) and float(text).is_integer():
        return int(float(text))
    return None


def counts_rows(numbers: Sequence[int | None]) -> bool:
    """Whether a column reads 0, 1, 2, ... or 1, 2, 3, ..."""
    return any(list(numbers) == list(range(start, start + len(numbers))) for start in (0, 1))
