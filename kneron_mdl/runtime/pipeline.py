"""A stream of items through stages that work at the same time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kneron_mdl._support.arguments import whole_number
from kneron_mdl.core.errors import DeadlineError, InputError, StateError
from kneron_mdl.runtime.jobs import check_timeout
from kneron_mdl.runtime.session import Session

Worker = Session | Callable[[Any], Any]


@dataclass(eq=False)
class Outcome:
    """What became of one item. `index` counts pushes from 0, so a gap marks dropped items."""

    index: int
    value: Any
    error: BaseException | None = None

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
        self._changed = threading.Condition(self._lock)  # for `push` and `pop`
        self._arrived = [threading.Condition(self._lock) for _ in workers_by_stage]
        self._waiting: list[deque[Outcome]] = [deque() for _ in workers_by_stage]
        self._in_order: deque[Outcome] = deque()
        self._ready: set[Outcome] = set()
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
        timeout = check_timeout(timeout)
        with self._lock:
            if not self._drop and not self._changed.wait_for(self._may_push, timeout):
                raise DeadlineError(f"the pipeline stayed full for {timeout:g} s; pop its results")
            if self._finished:
                raise StateError("the pipeline takes no more items after finish() or close()")
            outcome = Outcome(self._pushed, item)
            self._pushed += 1
            if self._is_full():
                self.dropped += 1
                if not self._waiting[0]:
                    return outcome.index
                self._in_order.remove(self._waiting[0].popleft())
            self._in_order.append(outcome)
            self._hand_to(0, outcome)
            return outcome.index

    def pop(self, timeout: float | None = None) -> Outcome | None:
        """The oldest item's outcome, or None once `finish` was called and all have been popped."""
        timeout = check_timeout(timeout)
        with self._lock:
            if not self._changed.wait_for(self._may_pop, timeout):
                raise DeadlineError(f"the pipeline gave no result within {timeout:g} s")
            if self._closed:
                raise StateError("the pipeline is closed")
            if not self._in_order:
                return None
            outcome = self._in_order.popleft()
            self._ready.remove(outcome)
            self._changed.notify_all()
            return outcome

    def finish(self) -> None:
        """Say that no more items come. Those inside can still be popped."""
        with self._lock:
            self._finished = True
            self._changed.notify_all()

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
        with self._lock:
            self._finished = self._closed = True
            for condition in (self._changed, *self._arrived):
                condition.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        with self._lock:
            self._ready.clear()
            for items in (self._in_order, *self._waiting):
                items.clear()

    def __iter__(self) -> Iterator[Outcome]:
        return iter(self.pop, None)

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pop_while(self, condition: Callable[[], bool]) -> Iterator[Outcome]:
        while condition() and (outcome := self.pop()) is not None:
            yield outcome

    def _is_full(self) -> bool:
        return len(self._in_order) >= self.capacity

    def _is_next_ready(self) -> bool:
        return bool(self._in_order) and self._in_order[0] in self._ready

    def _may_push(self) -> bool:
        return self._finished or not self._is_full()

    def _may_pop(self) -> bool:
        return self._closed or self._is_next_ready() or (self._finished and not self._in_order)

    def _hand_to(self, stage: int, outcome: Outcome) -> None:
        if stage == len(self._waiting) or outcome.error is not None:
            self._ready.add(outcome)
            self._changed.notify_all()
        else:
            self._waiting[stage].append(outcome)
            self._arrived[stage].notify()

    def _work(self, stage: int, function: Callable[[Any], Any]) -> None:
        waiting = self._waiting[stage]
        while True:
            with self._lock:
                self._arrived[stage].wait_for(lambda: waiting or self._closed)
                if self._closed:
                    return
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
