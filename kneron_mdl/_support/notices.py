"""Warnings, and text from files made safe to show."""

import warnings


class KneronWarning(UserWarning):
    """The work went on, but the user should know something about its result."""


def warn(message: str) -> None:
    warnings.warn(message, KneronWarning, stacklevel=3)


def printable(text: object) -> str:
    """`text` on one line, with control and direction characters spelled out as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
