"""Pieces for threads that outlast Ctrl-C and a fork.

Ctrl-C raises in the main thread between any two Python instructions. A lock survives that only in
a `with` whose `__enter__` and `__exit__` are C functions. `threading`'s `Condition`, `Event` and
`Thread.start` are Python code, and can be left with their locks held.
"""

import _thread
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.05  # Windows delivers Ctrl-C only between waits


def per_process(make: Callable[[], T]) -> Callable[[], T]:
    """A getter of one `make()` for each process, as a fork copies held locks but no threads."""
    made: dict[int, T] = {}

    def get() -> T:
        process = os.getpid()
        return made[process] if process in made else made.setdefault(process, make())

    return get


class Latch:
    """Like `threading.Event`, but it stays set."""

    def __init__(self) -> None:
        self.is_set = False
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        """Wake every waiter."""
        self.is_set = True
        release(self._unset)

    def wait(
        self, timeout: float | None = None, meanwhile: Callable[[], object] | None = None
    ) -> bool:
        """Whether it was set within `timeout` seconds. `meanwhile` is called now and then."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not self.is_set and (left := deadline - time.monotonic()) > 0:
            if self._unset.acquire(timeout=min(left, _SLICE_SECONDS)):
                release(self._unset)
            elif meanwhile is not None:
                meanwhile()
        return self.is_set


def release(lock: "threading.Lock") -> None:
    """Release a lock that serves as a signal, and may be free already."""
    try:
        lock.release()
    except RuntimeError:
        return


def start_thread(work: Callable[[], object], name: str) -> None:
    """Start a thread that the process waits for at its end."""
    thread, started = threading.Thread(target=work, name=name, daemon=False), Latch()
    failures: list[RuntimeError] = []

    def start() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            failures.append(error)
        started.set()

    _thread.start_new_thread(start, ())  # one C call, and signals reach only the main thread
    started.wait()
    if failures:
        raise failures[0]
