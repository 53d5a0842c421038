"""Softmax, the best classes, and their names."""

import json
import os
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl._support.files import PathLike
from kneron_mdl._support.text import read_text
from kneron_mdl.core.errors import FormatError

MAX_LABELS_BYTES = 16 << 20

_SAFE_LOGIT = 100  # up to here, exp() needs no shift to stay in range
_NUMBERED_LINE = r"\{?\s*(\d{1,9})\s*[\s:,;]\s*(.+)"


def softmax(logits: ArrayLike, axis: int = -1, float32: bool = False) -> np.ndarray:
    """Probabilities, with the same digits as the vendor's Python examples or its C ones."""
    values = np.asarray(logits, np.float32 if float32 else np.float64)
    peak = values.max(axis, keepdims=True)
    if float32:
        total_in_order = np.exp(values - peak).cumsum(axis).take([-1], axis)
        return np.exp(values - peak - np.log(total_in_order))
    powers = np.exp(values - np.where(abs(peak) > _SAFE_LOGIT, peak, 0))
    return powers / powers.sum(axis, keepdims=True)


def probabilities(scores: np.ndarray, float32: bool = False) -> np.ndarray:
    """The softmax of a vector, unless the model already ends in one."""
    # Rounding many small probabilities to zero loses part of their sum.
    is_distribution = scores.min() >= 0 and scores.max() <= 1.02 and 0.5 < scores.sum() < 1.1
    return scores.astype(np.float64) if is_distribution else softmax(scores, float32=float32)


def top_classes(scores: ArrayLike, count: int = 5) -> list[tuple[int, float]]:
    """(index, score) of the highest scores of one sample; the lower index wins a tie."""
    values = np.asarray(scores, np.float64).ravel()
    return [(int(i), float(values[i])) for i in np.argsort(-values, kind="stable")[:count]]


def is_vector(shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape has exactly one axis longer than 1."""
    return sum(length != 1 for length in shape) == 1


def label_of(index: int, labels: Sequence[str]) -> str:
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
