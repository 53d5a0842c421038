"""The future of a run."""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Generator
from operator import attrgetter
from typing import Any

from kneron_mdl._support.threads import Latch
from kneron_mdl.core.errors import CancelledError, StateError
from kneron_mdl.runtime.jobs import Timing


class _Cancelled(CancelledError, concurrent.futures.CancelledError):
    """Is caught both as ours and as the standard library's."""


class _InterruptibleCondition(threading.Condition):
    """`with` goes straight to the lock's C functions, so Ctrl-C cannot leave it held."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class RunFuture(concurrent.futures.Future[Any]):
    """A standard future that can also be awaited, and be cancelled even after its run has begun."""

    timing: Timing | None = None  # set once there is a result

    def __init__(self, while_waiting: Callable[[], object] | None = None) -> None:
        super().__init__()
        self._while_waiting = while_waiting
        self._condition = _InterruptibleCondition()
        self._process = os.getpid()
        self._ended = ended = Latch()
        self.add_done_callback(lambda _: ended.set())

    def result(self, timeout: float | None = None) -> Any:
        """The outputs, or the run's error, raised. It waits at most `timeout` seconds."""
        self.exception(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """The run's error, or None. It waits at most `timeout` seconds."""
        if self._process != os.getpid() and not self._ended.is_set:
            raise StateError("the run was started before a fork, and ends only in the parent")
        if not (self.done() or self._ended.wait(timeout, self._while_waiting)):
            raise concurrent.futures.TimeoutError
        if self.cancelled():
            raise _Cancelled("the run was cancelled")
        return super().exception(0)

    def __await__(self) -> Generator[Any, None, Any]:
        import asyncio

        return asyncio.wrap_future(self).__await__()
