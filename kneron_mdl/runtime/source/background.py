"""Long work that can be given up."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, TypeVar

from kneron_mdl._support.progress import Progress
from kneron_mdl._support.threads import Latch, start_thread
from kneron_mdl.core.errors import CancelledError, DeadlineError
from kneron_mdl.runtime.forking import wait_for_at_forks

T = TypeVar("T")


class Background(Generic[T]):
    """Runs `work(progress)` in a thread. Once it is given up, its next progress report ends it."""

    _value: T

    def __init__(
        self, work: Callable[[Progress], T], discard: Callable[[T], None], timeout: float | None
    ) -> None:
        self._discard = discard
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._stage = "Importing"
        self._given_up = False
        self._error: BaseException | None = None
        self._ended, self._process = Latch(), os.getpid()
        wait_for_at_forks(self)
        start_thread(lambda: self._run(work), "kneron-mdl compiler")

    @property
    def is_lost(self) -> bool:
        """Whether a fork has left the work behind in the parent."""
        return self._process != os.getpid() and not self._ended.is_set

    def work_in_other_thread(self) -> object:
        """Itself, until the work has ended."""
        return None if self._ended.is_set else self

    def wait(self, timeout: float | None = None) -> bool:
        """Whether `result` would return or raise at once, after waiting for that."""
        limits = [seconds for seconds in (timeout, self._seconds_left()) if seconds is not None]
        return self._ended.wait(min(limits, default=None)) or self._seconds_left() == 0

    def result(self) -> T:
        """What the work made, or its error, raised."""
        try:
            while not self.wait():
                pass
        finally:
            self._given_up = True  # after Ctrl-C
        if not self._ended.is_set:
            raise self._late()
        if self._error is not None:
            raise self._error
        return self._value

    def abandon(self) -> None:
        """Stop the work, and discard whatever it has made."""
        self._given_up = True
        if not self.is_lost and self._ended.wait() and self._error is None:
            self._discard(self._value)

    def _run(self, work: Callable[[Progress], T]) -> None:
        try:
            with ExitStack() as unless_wanted:
                self._value = work(self._report)
                unless_wanted.callback(self._discard, self._value)
                self._report(self._stage, 1, 1)
                unless_wanted.pop_all()
        except BaseException as error:  # it belongs to whoever asks for the result
            self._error = error
        self._ended.set()

    def _report(self, stage: str, done: int, total: int) -> None:
        self._stage = stage
        if self._seconds_left() == 0:
            raise self._late()
        if self._given_up or not threading.main_thread().is_alive():
            raise CancelledError("the compilation was cancelled")

    def _seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def _late(self) -> DeadlineError:
        return DeadlineError(
            f"compilation was still {self._stage.lower()} when its timeout of "
            f"{self._timeout:g} s passed"
        )
