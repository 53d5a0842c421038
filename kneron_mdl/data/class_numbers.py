"""Which of a model's classes each label or category of a data set stands for."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError


def number_classes(found: Iterable[str], count: int, labels: Sequence[str]) -> dict[str, int]:
    """The model's class for each label in a data set.

    Labels are looked up in `labels`, or are class numbers, or else stand for all the model's
    classes in sorted order, as training libraries number class folders.
    """
    names = sorted(found)
    look_up = name_finder(labels)
    known = {name: look_up(name) for name in names}
    if None in known.values() and all(_as_number(name) is not None for name in names):
        known = {name: _as_number(name) for name in names}
        if not labels:
            _warn_if_sorting_differs(known, count)
    elif not labels:
        return _number_in_order(names, count)
    numbers = {}
    for name, number in known.items():
        if number is None:
            raise InputError(f"the label {name!r} does not match exactly one of the class names")
        if number >= count:
            raise InputError(
                f"the label {name!r} is class {number}, but the model's classes are 0 to "
                f"{count - 1}; classes count from 0, unless --labels names them"
            )
        numbers[name] = number
    return numbers


def pair_categories(
    categories: Sequence[tuple[int, str]], classes: range, labels: Sequence[str]
) -> dict[int, int]:
    """For each of a model's `classes`, its position in a COCO file's categories."""
    if labels:
        look_up = name_finder(labels)
        found = ((look_up(name), position) for position, (_, name) in enumerate(categories))
        pairs = {index: position for index, position in found if index in classes}
        if not pairs:
            raise InputError("none of the class names is a category of the COCO file")
        return {int(index or 0): position for index, position in pairs.items()}
    if len(categories) != len(classes):
        raise InputError(
            f"the COCO file has {len(categories)} categories and the model {len(classes)} "
            "classes; give the model's class names with --labels"
        )
    return {index: position for position, index in enumerate(classes)}


def name_finder(labels: Sequence[str]) -> Callable[[str], int | None]:
    """Look a class up by its whole name, then loosely: "n01440764 tench, Tinca" has three."""
    whole: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    for index, label in enumerate(labels):
        whole.setdefault(label, set()).add(index)
        for part in [label, *re.split(r",|(?<=^n\d{8})\s", label)]:
            loose.setdefault(_folded(part), set()).add(index)

    def find(name: str) -> int | None:
        matches = whole.get(name) or loose.get(_folded(name), set())
        return min(matches) if len(matches) == 1 else None

    return find


def _warn_if_sorting_differs(numbers: dict[str, int | None], count: int) -> None:
    """Training libraries sort folder names as text, which makes the folder 10 class 2."""
    found, classes = list(numbers.values()), range(count)
    if len(found) == count and set(found) == set(classes) and found != list(classes):
        warn(
            "the labels are taken as class numbers; if the model was trained with them sorted as "
            f"text ({', '.join(list(numbers)[:4])}, ...), give that order with --labels"
        )


def _number_in_order(names: list[str], count: int) -> dict[str, int]:
    if len(names) != count:
        shown = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
        raise InputError(
            f"the data has {len(names)} labels ({shown}) and the model {count} classes; "
            "give the model's class names with --labels, or label with class numbers"
        )
    return {name: index for index, name in enumerate(names)}


def _folded(name: str) -> str:
    # macOS stores an accent apart from its letter.
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _as_number(name: str) -> int | None:
    """A whole number, perhaps as a spreadsheet writes it: 3, 3.0 or 3,00."""
    match = re.fullmatch(r"'?\+?(\d{1,9})(?:[.,]0{1,2})?", name)
    return int(match[1]) if match else None
