"""How long work reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

Progress = Callable[[str, int, int], None]  # stage, done, total


def silent(stage: str, done: int, total: int) -> None:
    """The callback for a caller who gave none."""


# Opens a display for work that no caller can hand a callback to, such as loading a model onto a
# board. The command line sets it.
current_display: ContextVar[Callable[[], AbstractContextManager[Progress]]] = ContextVar(
    "current_display", default=lambda: nullcontext(silent)
)
