"""A stream of items through stages that work at the same time.

Ctrl-C may end a caller at any instruction. So each change under the lock is a series of single
steps, after any of which the pipeline still works; at worst the caller's own item is lost.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from kneron_mdl._support.arguments import whole_number
from kneron_mdl._support.threads import Latch
from kneron_mdl.core.errors import DeadlineError, InputError, StateError
from kneron_mdl.runtime.jobs import check_timeout
from kneron_mdl.runtime.session import Session

Worker = Session | Callable[[Any], Any]
T = TypeVar("T")

_RECHECK_SECONDS = 0.1  # in case Ctrl-C has ended a caller before it told of its change


@dataclass(eq=False)
class Outcome:
    """What became of one item. `index` counts pushes from 0, so a gap marks dropped items."""

    index: int
    value: Any
    error: BaseException | None = None
    _is_ready: bool = field(default=False, init=False, repr=False)

    def result(self) -> Any:
        """The last stage's value, or the item's error, raised."""
        if self.error is not None:
            raise self.error
        return self.value


class Pipeline:
    """Each stage takes the value of the one before it, in a thread of its own.

    A stage is a function of one argument, a session (meaning its `run`), or a list of those, which
    share the load. At most `capacity` items are between `push` and `pop`. When that many are,
    `push` waits; with `drop`, the oldest item that has not begun gives way instead.
    """

    def __init__(
        self,
        stages: Sequence[Worker | Sequence[Worker]],
        capacity: int | None = None,
        drop: bool = False,
    ) -> None:
        if not isinstance(stages, list | tuple) or not stages:
            raise InputError("a pipeline takes a list of at least one stage")
        workers_by_stage = [_functions(stage, number) for number, stage in enumerate(stages)]
        if capacity is None:
            count = sum(map(len, workers_by_stage))
            # One item in each worker; without dropping, also one that waits for it and each end.
            capacity = count + 1 if drop else 2 * count + 2
        self.capacity = whole_number(capacity, "capacity")
        self.dropped = 0
        self._drop = drop
        self._pushed = 0
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._changed = Latch()  # for `push` and `pop`; each change sets and replaces it
        self._bells: list[SimpleQueue[None]] = [SimpleQueue() for _ in workers_by_stage]
        self._waiting: list[deque[Outcome]] = [deque() for _ in workers_by_stage]
        self._in_order: deque[Outcome] = deque()
        self._finished = self._closed = False
        self._threads = [
            threading.Thread(target=self._work, args=(number, function), daemon=True)
            for number, workers in enumerate(workers_by_stage)
            for function in workers
        ]
        for thread in self._threads:
            thread.start()

    def push(self, item: Any, timeout: float | None = None) -> int:
        """Put an item in, and return its index. It is not copied: leave it unchanged."""
        overdue = "the pipeline stayed full for {:g} s; pop its results"
        return self._when(self._may_push, lambda: self._put(item), timeout, overdue)

    def pop(self, timeout: float | None = None) -> Outcome | None:
        """The oldest item's outcome, or None once `finish` was called and all have been popped."""
        overdue = "the pipeline gave no result within {:g} s"
        return self._when(self._may_pop, self._take, timeout, overdue)

    def finish(self) -> None:
        """Say that no more items come. Those inside can still be popped."""
        self._refuse_fork()
        with self._lock:
            self._finished = True
            self._announce()

    def map(self, items: Iterable[Any]) -> Iterator[Outcome]:
        """Push every item and yield the outcomes in order, taking items only as there is room."""
        for item in items:
            yield from self._pop_while(self._is_next_ready)
            self.push(item)
            if not self._drop:
                yield from self._pop_while(self._is_full)
        yield from self._pop_while(lambda: bool(self._in_order))

    def close(self) -> None:
        """Discard what is inside, once the calls under way have returned. Sessions stay open."""
        if self._process != os.getpid():
            return
        with self._lock:
            for bell in self._bells:
                bell.put(None)
            self._finished = self._closed = True
            self._announce()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        with self._lock:
            for items in (self._in_order, *self._waiting):
                items.clear()

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.pop, None)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_fork(self) -> None:
        if self._process != os.getpid():
            raise StateError("the pipeline was made before a fork, and works only in the parent")

    def _when(
        self, is_due: Callable[[], bool], act: Callable[[], T], timeout: float | None, overdue: str
    ) -> T:
        """Call `act` under the lock, once `is_due` holds."""
        self._refuse_fork()
        timeout = check_timeout(timeout)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            with self._lock:
                if is_due():
                    return act()
                changed = self._changed
            if (left := deadline - time.monotonic()) <= 0:
                raise DeadlineError(overdue.format(timeout))
            changed.wait(min(left, _RECHECK_SECONDS))

    def _announce(self) -> None:
        changed, self._changed = self._changed, Latch()
        changed.set()

    def _put(self, item: Any) -> int:
        if self._finished:
            raise StateError("the pipeline takes no more items after finish() or close()")
        outcome = Outcome(self._pushed, item)
        self._pushed += 1
        while self._is_full():
            self.dropped += 1
            if not self._waiting[0]:
                return outcome.index
            with suppress(ValueError):  # an interrupted push has left it behind
                self._in_order.remove(self._waiting[0][0])
            self._waiting[0].popleft()
        self._hand_to(0, outcome)
        self._in_order.append(outcome)
        return outcome.index

    def _take(self) -> Outcome | None:
        if self._closed:
            raise StateError("the pipeline is closed")
        self._announce()
        return self._in_order.popleft() if self._in_order else None

    def _pop_while(self, condition: Callable[[], bool]) -> Iterator[Outcome]:
        while condition() and (outcome := self.pop()) is not None:
            yield outcome

    def _is_full(self) -> bool:
        return len(self._in_order) >= self.capacity

    def _is_next_ready(self) -> bool:
        return bool(self._in_order) and self._in_order[0]._is_ready

    def _may_push(self) -> bool:
        return self._drop or self._finished or not self._is_full()

    def _may_pop(self) -> bool:
        return self._closed or self._is_next_ready() or (self._finished and not self._in_order)

    def _hand_to(self, stage: int, outcome: Outcome) -> None:
        if stage == len(self._waiting) or outcome.error is not None:
            outcome._is_ready = True
            self._announce()
        else:
            if self._bells[stage].empty():
                self._bells[stage].put(None)
            self._waiting[stage].append(outcome)

    def _work(self, stage: int, function: Callable[[Any], Any]) -> None:
        waiting, bell = self._waiting[stage], self._bells[stage]
        while True:
            bell.get()
            with self._lock:
                if (self._closed or len(waiting) > 1) and bell.empty():
                    bell.put(None)  # for the next worker that is free
                if self._closed:
                    return
                if not waiting:
                    continue
                outcome = waiting.popleft()
            try:
                outcome.value = function(outcome.value)
            except BaseException as error:  # it belongs to whoever pops this item
                outcome.value, outcome.error = None, error
            with self._lock:
                self._hand_to(stage + 1, outcome)


def _functions(stage: Worker | Sequence[Worker], number: int) -> list[Callable[[Any], Any]]:
    workers: Sequence[Any] = stage if isinstance(stage, list | tuple) else [stage]
    functions = [worker.run if isinstance(worker, Session) else worker for worker in workers]
    if not functions or not all(map(callable, functions)):
        raise InputError(f"stage {number} must be a function, a session or a list of those")
    return functions
