"""Long work that can be given up."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, TypeVar

from kneron_mdl._support.progress import Progress
from kneron_mdl.core.errors import CancelledError, DeadlineError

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
        self._thread = threading.Thread(target=self._run, args=(work,), name="kneron-mdl compiler")
        self._thread.start()

    def has_ended(self) -> bool:
        """Whether `result` would return or raise at once."""
        return not self._thread.is_alive() or self._seconds_left() == 0

    def wait(self, timeout: float | None = None) -> bool:
        limits = [seconds for seconds in (timeout, self._seconds_left()) if seconds is not None]
        self._thread.join(min(limits, default=None))
        return self.has_ended()

    def result(self) -> T:
        try:
            while not self.wait():
                pass
        finally:
            self._given_up = True  # after Ctrl-C
        if self._thread.is_alive():
            raise self._late()
        if self._error is not None:
            raise self._error
        return self._value

    def abandon(self) -> None:
        """Stop the work, and discard whatever it has made."""
        self._given_up = True
        self._thread.join()
        if self._error is None:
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
