"""Class names on lines that may begin or end with their class number."""

import re
from collections.abc import Sequence

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import FormatError
from kneron_mdl.data.cells import counts_rows
from kneron_mdl.data.class_name_tables import by_number

_MARK = r"(?:[-=]>|[:,;=|\t\N{FULLWIDTH COLON}])"
_NUMBER_FIRST = re.compile(
    rf"(\d{{1,9}})(?:\s*{_MARK}\s*|[.)]\s+|\s+[-\N{{EN DASH}}\N{{EM DASH}}]\s+|(?P<space>\s+))(.*)"
)
_NUMBER_LAST = re.compile(rf'(.+?) ?{_MARK} ?"?(\d{{1,9}})"?')
_QUOTED = re.compile(r"""(["'])(.*)\1,?""")
_MAX_LINE = 1000  # a longer line is not searched for a number at its end


def unquoted(name: str) -> str:
    """A name without the quotes of a table or a program's list."""
    quoted = _QUOTED.fullmatch(name.strip())
    return quoted[2].replace('""', '"') if quoted else name.strip()


def numbered_names(lines: list[str], file_name: str) -> list[str] | None:
    """The names by their lines' numbers, or None if the lines have no class numbers."""
    # `finetune` lists its class folders in this order, and once did so whatever their names.
    is_from_finetune = file_name.endswith(".labels.txt") and lines == sorted(lines)
    first = [_NUMBER_FIRST.fullmatch(re.sub(r'^"(\d+)"', r"\1", line)) for line in lines]
    last = [_NUMBER_LAST.fullmatch(line[:_MAX_LINE]) for line in lines]
    if at_end := sum(map(bool, last)) > sum(map(bool, first)):
        pairs = [match and (int(match[2]), unquoted(match[1])) for match in last]
    else:
        pairs = [match and (int(match[1]), unquoted(match[3])) for match in first]
    only_spaces = not at_end and all(match["space"] for match in first if match)
    found = [pair for pair in pairs if pair]
    numbers = [number for number, _ in found]
    if is_from_finetune and not at_end and numbers != sorted(numbers):
        return None
    if 2 * len(found) <= len(lines) or not _are_class_numbers(found, only_spaces or at_end):
        if not is_from_finetune:
            _refuse_other_numbering(lines)
        return None
    if stray := [line for line, pair in zip(lines, pairs, strict=True) if not pair]:
        if all(pair[0] == position for position, pair in enumerate(pairs) if pair):
            return None  # the places say the same as the numbers
        if only_spaces and min(numbers) > 0:
            return None
        if any(pairs[: len(stray)]):
            raise FormatError(f"most lines have a class number, but {stray[-1]!r} has none")
        warn(f"{file_name}: {stray[0]!r} is taken for a title, as it has no class number")
    if only_spaces and numbers != sorted(numbers) and lines == sorted(lines):
        raise _either_way("the lines are sorted as text, so their numbers")
    return by_number(found)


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
        raise _either_way("its numbers neither count up nor stand in order, so they")
    return True


def _refuse_other_numbering(lines: list[str]) -> None:
    """Raise if, as in "[1] dog" or "dog 1", the lines hold each class number once, out of order."""
    starts = [re.match(r"(\D*)(\d{1,9})(.*)", line) for line in lines]
    parts = [match.groups() for match in starts if match]
    numbers = [int(number) for _, number, _ in parts]
    if len(parts) < len(lines) or counts_rows(numbers) or not counts_rows(sorted(numbers)):
        return
    befores, afters = {part[0] for part in parts}, {part[2] for part in parts}
    are_the_names = len(befores) == len(afters) == 1  # as in "digit 7"
    are_sorted_folders = len(befores) == 1 and lines == sorted(lines)  # 1_a, 10_k, 2_b
    if not are_the_names and not are_sorted_folders:
        raise _either_way(f"the numbers in lines such as {lines[0]!r}")


def _either_way(subject: str) -> FormatError:
    return FormatError(
        f"{subject} may be class numbers or belong to the names; write '0: name' and so on for "
        "the first, or a JSON list for the second"
    )
