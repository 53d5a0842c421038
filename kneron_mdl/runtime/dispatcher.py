"""The core scheduler, driven for callers in any number of threads."""

import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from kneron_mdl.core.errors import CancelledError, DeadlineError, StateError
from kneron_mdl.core.scheduler import ENDED, Npu, Program, Request, Scheduler
from kneron_mdl.npu_sim.simulator import Steps
from kneron_mdl.runtime.jobs import Job

if TYPE_CHECKING:
    from kneron_mdl.runtime.futures import RunFuture

CAPACITY = 256  # jobs that may wait; one more makes its caller wait
_LINGER_SECONDS = 0.1  # the worker thread ends after this long without work


class _Stepper(Npu, Program):
    """Shows a job to the scheduler as one segment, which each `wait` takes a step further."""

    _steps: Steps[Any] | None = None
    _value: Any = None

    def start(self, request: Request) -> None:
        self._job: Job = request.data
        self._steps = None

    def wait(self, timeout_ms: int) -> bool:
        if self._steps is None:
            self._job.started = time.perf_counter()
            self._steps = self._job.work()
        try:
            next(self._steps)
        except StopIteration as end:
            self._value = end.value
            return True
        return False

    def read(self, request: Request) -> Any:
        value = self._value
        self.reset()
        return value

    def reset(self) -> None:
        steps, self._steps, self._value = self._steps, None, None
        del self._job
        if steps is not None:
            steps.close()


class Dispatcher:
    """Runs jobs one at a time, by priority.

    Whoever holds `turn` steps the scheduler: a caller that finds it free, which saves two thread
    switches, and otherwise a worker thread that exists only while there are futures to serve.
    """

    def __init__(self) -> None:
        stepper = _Stepper()
        # One spare place: another thread may count a request twice while a step moves it.
        self._scheduler = Scheduler(stepper, CAPACITY + 1, buffers=1, hang_ms=None)
        self._scheduler.add_model(None, stepper)
        self.turn = threading.RLock()
        self._stepping = False
        self._changed = threading.Condition(threading.Lock())  # guards submissions and the worker
        self._worker: threading.Thread | None = None
        self._ended: deque[tuple[Request, RunFuture]] = deque()
        self._closed = False

    def call(self, job: Job) -> Any:
        """Run a job and return its result."""
        if not self.turn.acquire(blocking=False):
            return self._wait_for(job)
        try:
            self._refuse_nesting()
            request = self._enqueue(job, None)
            try:
                while request.state != ENDED:
                    self._step()
            finally:
                if self._scheduler.cancel(request):  # after Ctrl-C
                    self._step()
        finally:
            self.turn.release()
        return job.deliver(request.result())

    def submit(self, job: Job) -> "RunFuture":
        """Queue a job, first waiting for room if need be."""
        from kneron_mdl.runtime.futures import RunFuture  # it imports logging, which is slow

        future = RunFuture()
        try:
            # Held weakly, so that a future that is kept does not keep its inputs too.
            request = weakref.ref(self._enqueue(job, future))
        except DeadlineError as error:
            future.set_exception(error)
            return future

        def withdraw(_: object) -> None:
            if (pending := request()) is not None:
                self._scheduler.cancel(pending)

        future.add_done_callback(withdraw)
        return future

    def close(self) -> None:
        """Cancel every job, and return once none is running."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._scheduler.cancel_all()
        with self.turn:
            self._refuse_nesting()
            self._drain()

    def is_unused(self) -> bool:
        """Whether the holder of `turn` may use the model directly, overtaking nobody."""
        return not (self._closed or self._stepping or self._scheduler.busy())

    def _refuse_nesting(self) -> None:
        if self._stepping:
            raise StateError("the session was called from inside one of its own runs")

    def _wait_for(self, job: Job) -> Any:
        import concurrent.futures

        future = self.submit(job)
        try:
            with suppress(concurrent.futures.TimeoutError, concurrent.futures.CancelledError):
                future.exception(job.seconds_left())
            if not future.done() and future.cancel():
                raise _late(job)
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def _enqueue(self, job: Job, future: "RunFuture | None") -> Request:
        while True:
            with self._changed:
                if self._closed:
                    raise StateError("the session is closed")
                if self._scheduler.waiting() < CAPACITY:
                    return self._admit(job, future)
            if job.seconds_left() == 0:
                raise _late(job)
            self._make_room()

    def _admit(self, job: Job, future: "RunFuture | None") -> Request:
        left = job.seconds_left()
        deadline_ms = None if left is None else left * 1000
        if future is None:
            return self._scheduler.submit(None, job, job.priority, deadline_ms)
        if self._worker is None or not self._worker.is_alive():  # a forked process loses it
            self._worker = threading.Thread(target=self._serve, name="kneron-mdl session")
            self._worker.start()
        self._changed.notify_all()
        return self._scheduler.submit(
            None, job, job.priority, deadline_ms, lambda ended: self._ended.append((ended, future))
        )

    def _make_room(self) -> None:
        # A future's callback that submits more holds the turn itself, and must not wait for it.
        if self.turn.acquire(blocking=False):
            try:
                self._refuse_nesting()
                self._step()
            finally:
                self.turn.release()
        else:
            with self._changed:
                self._changed.wait_for(lambda: self._scheduler.waiting() < CAPACITY, 0.05)

    def _step(self) -> None:
        self._stepping = True
        try:
            self._scheduler.step()
        finally:
            self._stepping = False
            # Futures end outside the step, so that their callbacks may use the session.
            while self._ended:
                with self._changed:
                    self._changed.notify_all()
                _settle(*self._ended.popleft())

    def _drain(self) -> None:
        while self._scheduler.busy():
            self._step()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: self._closed or self._scheduler.waiting(), _LINGER_SECONDS
                )
                if not self._scheduler.waiting() and self._is_idle():
                    self._worker = None
                    return
            # A job that raised SystemExit has been ended; the others still need this thread.
            with self.turn, suppress(BaseException):
                self._drain()

    def _is_idle(self) -> bool:
        """Whether nothing runs. It is known only while nobody else is stepping."""
        if not self.turn.acquire(blocking=False):
            return False
        try:
            return not self._scheduler.busy()
        finally:
            self.turn.release()


def _late(job: Job) -> DeadlineError:
    return DeadlineError(f"the run did not end within its timeout of {job.timeout:g} s")


def _settle(request: Request, future: "RunFuture") -> None:
    if isinstance(request.error, CancelledError):
        future.cancel()
    if not future.set_running_or_notify_cancel():
        return
    try:
        value = request.data.deliver(request.result())
    except Exception as error:
        future.set_exception(error)
    else:
        future.timing = request.data.timing
        future.set_result(value)
