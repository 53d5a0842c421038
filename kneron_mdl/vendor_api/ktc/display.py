"""Where long work shows its progress. The vendor's functions have no argument for that."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from kneron_mdl._support.progress import Progress, silent

Display = Callable[[], AbstractContextManager[Progress]]


def nowhere() -> AbstractContextManager[Progress]:
    """Shows nothing."""
    return nullcontext(silent)


progress: Display = nowhere  # the launcher sets it
