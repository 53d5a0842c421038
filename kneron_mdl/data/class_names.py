"""Files that name a model's classes."""

import json
import os
import re
from collections.abc import Sequence

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError

MAX_LABELS_BYTES = 16 << 20

_NUMBERED_LINE = r"\{?\s*(\d{1,9})\s*[\s:,;]\s*(.+)"


def label_of(index: int, labels: Sequence[str]) -> str:
    """The name of a class, or nothing if it has none."""
    return labels[index] if 0 <= index < len(labels) else ""


def read_labels(path: PathLike, encoding: str | None = None) -> list[str]:
    """Class names: one a line, numbered from 0 or not at all, or a JSON list or object."""
    text = read_text(path, MAX_LABELS_BYTES, encoding)
    if os.fspath(path).lower().endswith(".json"):
        labels = _from_json(text, path)
    else:
        labels = _from_lines([line.strip() for line in text.strip().splitlines()], path)
    if not labels:
        raise FormatError(f"{path} holds no class names")
    return labels


def _from_lines(lines: list[str], path: PathLike) -> list[str]:
    names = [line for line in lines if line]
    matches = [re.fullmatch(_NUMBERED_LINE, line) for line in names]
    numbered = {int(match[1]): match[2].strip("'\",} ") for match in matches if match}
    if sorted(numbered) == list(range(len(names))):
        return [numbered[index] for index in range(len(names))]
    if len(names) != len(lines):
        raise FormatError(
            f"{path}: an empty line follows {lines[lines.index('') - 1]!r}, and may or may not "
            "stand for a class; remove it or give that class a name"
        )
    return names


def _from_json(text: str, path: PathLike) -> list[str]:
    try:
        entries = json.loads(text)
        if isinstance(entries, dict):
            entries = [entries[str(index)] for index in range(len(entries))]
        return [" ".join(entry) if isinstance(entry, list) else str(entry) for entry in entries]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise FormatError(
            f'{path} is neither a JSON list of names nor an object like {{"0": "cat"}}'
        ) from error
