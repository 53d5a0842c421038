"""Which of a model's classes each label or category of a data set stands for."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.cells import as_number, folded

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "images"}
_PLACEHOLDERS = {"", "???", "n/a", "-", "background", "unused"}  # fill gaps in lists of names
_MISSING = r"nan|#?n/a|null|-?inf|-1|#[\w/]+[!?]"  # what programs put in place of a value
_SHOWN = 8


def number_classes(
    found: Iterable[str], count: int, labels: Sequence[str], places: Mapping[str, str] | None = None
) -> dict[str, int]:
    """The model's class for each label in a data set. `places` says where each first stands.

    Labels are looked up in `labels`, or are class numbers, or else stand for all the model's
    classes in sorted order, as training libraries number class folders.
    """
    names = sorted(found)
    look_up = name_finder(labels)
    known = {name: look_up(name) for name in names}
    written = {name: as_number(name) for name in names}
    if None in known.values() and None not in written.values():
        own_numbers = {number: index for index, number in enumerate(getattr(labels, "numbers", ()))}
        as_own = {name: own_numbers.get(number) for name, number in written.items()}
        known = (
            as_own if own_numbers and (0 in own_numbers or 0 not in written.values()) else written
        )
        if not labels:
            _warn_if_sorting_differs(known, count)
    elif not labels:
        if stray := next((name for name in names if re.fullmatch(_MISSING, folded(name))), None):
            raise InputError(f"the label {stray!r}{_place(stray, places)} names no class")
        return _number_in_order(names, count)
    numbers = {}
    # Among numbers, one word is the stranger.
    for name in sorted(names, key=lambda name: written[name] is not None):
        place = _place(name, places)
        if (number := known[name]) is None:
            raise InputError(
                f"the label {name!r}{place} does not match exactly one of the class names"
            )
        if number >= count:
            raise InputError(
                f"the label {name!r}{place} is class {number}, but the model's classes are 0 to "
                f"{count - 1}; classes count from 0, unless --labels names them"
            )
        numbers[name] = number
    return numbers


def pair_categories(
    categories: Sequence[tuple[int, str]],
    classes: range,
    labels: Sequence[str],
    boxes: Mapping[int, int],
    skipped: Collection[int] = (),
) -> dict[int, int]:
    """For each of a model's `classes`, its position in a COCO file's categories.

    `boxes` counts the boxes at each position. Those at the positions in `skipped` need no class.
    """
    wanted = [position for position in range(len(categories)) if position not in skipped]
    if not labels:
        for positions in (range(len(categories)), wanted):
            if len(positions) == len(classes):
                pairs = zip(classes, positions, strict=True)
                return {index: position for index, position in pairs if position not in skipped}
        raise InputError(
            f"the COCO file has {len(categories)} categories and the model {len(classes)} "
            "classes; give the model's class names with --labels"
        )
    look_up, paired, unknown = name_finder(labels), dict[int, int](), []
    for position in sorted(wanted, key=lambda position: not boxes.get(position)):
        index, name = look_up(categories[position][1]), categories[position][1]
        if index is None or index not in classes:
            unknown += [f"{name!r} ({boxes[position]} boxes)"] if boxes.get(position) else []
        elif paired.setdefault(index, position) != position and boxes.get(position):
            ids = categories[paired[index]][0], categories[position][0]
            raise InputError(f"the categories {ids[0]} and {ids[1]} are both {labels[index]!r}")
    if not paired:
        raise InputError("none of the class names is a category of the COCO file")
    left_out = {look_up(categories[position][1]) for position in skipped}
    absent = [
        repr(label)
        for index, label in enumerate(labels)
        if index in classes
        and index not in {*paired, *left_out}
        and folded(label) not in _PLACEHOLDERS
    ]
    if unknown and absent:
        raise InputError(
            f"the COCO file has {_some(unknown)}, which the class names lack, and they have "
            f"{_some(absent)}, which it lacks; spell a class alike in both, or leave a category "
            "out with --skip-class"
        )
    if unknown:
        warn(f"the model has no class for {_some(unknown)}; these boxes are left out")
    if absent:
        warn(f"the COCO file has no category for {_some(absent)}; these classes are not scored")
    return paired


def category_positions(categories: Sequence[tuple[int, str]], names: Collection[str]) -> set[int]:
    """Where the categories of these names stand."""
    wanted = {folded(name) for name in ([names] if isinstance(names, str) else names)}
    if unknown := wanted - {folded(name) for _, name in categories}:
        raise InputError(f"the data has no COCO category {min(unknown)!r} to skip")
    return {position for position, (_, name) in enumerate(categories) if folded(name) in wanted}


def warn_if_names_differ(theirs: Sequence[str], ours: Sequence[str], used: Iterable[int]) -> None:
    """For a data set that labels by the numbers `used`, and has class names of its own."""
    look_up = name_finder(ours)
    differing = [
        f"{number} is {theirs[number]!r}, not {ours[number]!r}"
        for number in sorted(used)
        if number < min(len(theirs), len(ours))
        and theirs[number] not in ("", ours[number])
        and look_up(theirs[number]) != number
    ]
    if differing:
        warn(
            f"the data set names its classes otherwise than the model ({_some(differing)}); "
            "its boxes are matched by number"
        )


def name_finder(labels: Sequence[str]) -> Callable[[str], int | None]:
    """Look a class up by its whole name, then loosely: "n01440764 tench, Tinca" has three."""
    whole: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    numbers = getattr(labels, "numbers", ())
    for index, label in enumerate(labels):
        whole.setdefault(label, set()).add(index)
        numbered = [f"{numbers[index]} {label}"] if index < len(numbers) else []
        for part in [label, *numbered, *re.split(r",|(?<=^n\d{8})\s", label)]:
            loose.setdefault(_loosely(part), set()).add(index)

    def find(name: str) -> int | None:
        matches = whole.get(name) or loose.get(_loosely(name), set())
        return min(matches) if len(matches) == 1 else None

    return find


def _place(name: str, places: Mapping[str, str] | None) -> str:
    return f" ({places[name]})" if places and name in places else ""


def _loosely(name: str) -> str:
    return folded(name.removeprefix("'"))  # which keeps a spreadsheet from computing it


def _warn_if_sorting_differs(numbers: dict[str, int | None], count: int) -> None:
    """Training libraries sort folder names as text, which makes the folder 10 class 2."""
    found, classes = list(numbers.values()), range(count)
    if len(found) == count and set(found) == set(classes) and found != list(classes):
        warn(
            "the labels are taken as class numbers; if the model was trained with them sorted as "
            f"text ({', '.join(list(numbers)[:4])}, ...), give that order with --labels"
        )


def _number_in_order(names: list[str], count: int) -> dict[str, int]:
    shown = _some(list(map(repr, names)))
    if _SPLITS.issuperset(map(folded, names)):
        raise InputError(f"{shown} are parts of a data set, not classes; name one of those folders")
    if len(names) != count or len(set(map(folded, names))) != count:
        raise InputError(
            f"the data has {len(set(map(folded, names)))} labels ({shown}) and the model {count} "
            "classes; give the model's class names with --labels, or label with class numbers"
        )
    return {name: index for index, name in enumerate(names)}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (", ..." if len(names) > _SHOWN else "")
