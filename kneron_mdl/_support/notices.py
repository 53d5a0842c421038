"""Warnings, and text from files made safe to show."""

import unicodedata
import warnings
from collections import Counter

_NAMED_PLACES = 3


class KneronWarning(UserWarning):
    """The work went on, but the user should know something about its result."""


def warn(message: str) -> None:
    """Give a `KneronWarning`."""
    warnings.warn(message, KneronWarning, stacklevel=3)


class Findings:
    """Faults that many places in a user's data may share. Each kind becomes one warning."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    def note(self, kind: str, place: object) -> None:
        """`kind` follows a count in the warning, as in "picture(s) have no label"."""
        self._counts[kind] += 1
        if self._counts[kind] <= _NAMED_PLACES:
            self._places.setdefault(kind, []).append(str(place))

    def warn(self) -> None:
        """Give the warnings, each with its first places."""
        for kind, count in self._counts.items():
            more = "; ..." if count > _NAMED_PLACES else ""
            warn(f"{count} {kind}: {'; '.join(self._places[kind])}{more}")


def printable(text: object) -> str:
    """`text` on one line, with control and direction characters spelled out as escapes."""
    return "".join(c if c.isprintable() or _is_harmless(c) else ascii(c)[1:-1] for c in str(text))


def _is_harmless(character: str) -> bool:
    """Spaces of other widths, and the joiners that Persian and emoji are written with."""
    return unicodedata.category(character) == "Zs" or character in "\u200c\u200d"
