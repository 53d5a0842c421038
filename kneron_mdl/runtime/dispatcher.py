"""Turns on one model, for callers in any number of threads.

Ctrl-C may end a caller at any instruction, so a caller does only what needs no undoing: it holds
`_turn` in a plain `with`, queues with one C call, and sets flags. The rest is the worker thread's.
"""

import heapq
import itertools
import threading
import time
import weakref
from functools import partial
from typing import TYPE_CHECKING, Any

from kneron_mdl._support.threads import Latch, release, start_thread
from kneron_mdl.core.errors import CancelledError, DeadlineError, StateError
from kneron_mdl.runtime.forking import wait_for_at_forks
from kneron_mdl.runtime.jobs import Job

if TYPE_CHECKING:
    from kneron_mdl.runtime.futures import RunFuture

CAPACITY = 256  # jobs that may wait; one more makes its caller wait
_LINGER_SECONDS = 0.1  # the worker thread ends after this long without work
_ROOM_POLL_SECONDS = 0.001
_THREAD_NAME = "kneron-mdl session"


class _Ticket:
    """A queued job, and what became of it."""

    value: Any = None
    error: BaseException | None = None

    def __init__(self, job: Job, future: "RunFuture | None") -> None:
        self.job, self.future = job, future
        self.ended = Latch()
        self._claim = threading.Lock()

    def end(self, value: Any, error: BaseException | None) -> None:
        """Of the worker and the deadline's timer, the first to call this decides."""
        if not self._claim.acquire(blocking=False):
            return
        self.value, self.error = value, error
        self.ended.set()
        if self.future is not None:
            self._settle(self.future)

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.job.deliver(self.value)

    def end_at_deadline(self) -> None:
        if not self.ended.wait(self.job.seconds_left()):
            self.end(None, self.job.deadline_error())

    def _settle(self, future: "RunFuture") -> None:
        if isinstance(self.error, CancelledError):
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        try:
            value = self.result()
        except BaseException as error:  # it belongs to whoever asks for the result
            future.set_exception(error)
        else:
            future.timing = self.job.timing
            future.set_result(value)


class Dispatcher:
    """Runs jobs one at a time: by priority, and then by arrival. It belongs to one process.

    A `shielded` one runs every job in its worker thread, which Ctrl-C does not reach. A board that
    got half a message would take the next for its rest.
    """

    def __init__(self, shielded: bool = False) -> None:
        self._shielded = shielded
        self._turn = threading.Lock()
        self._running: tuple[int, Job] | None = None  # the thread that has the turn, and its job
        self._queue: list[tuple[int, int, _Ticket]] = []  # a heap
        self._arrivals = itertools.count()
        self._serving = threading.Lock()  # held by the worker that will look at the queue next
        self._doorbell = threading.Lock()  # released to wake that worker
        self._closed = False
        wait_for_at_forks(self)

    def call(self, job: Job) -> Any:
        """Run a job and return its result."""
        self._refuse_nesting()
        # The caller's own thread saves two switches, but could not return at a deadline.
        if job.timeout is None and not (self._shielded or self._queue or self._turn.locked()):
            with self._turn:
                value = self._run(job)
            return job.deliver(value)
        ticket = _Ticket(job, None)
        try:
            self._enqueue(ticket)
            if not ticket.ended.wait(job.seconds_left(), self._keep_going):
                raise job.deadline_error()
        finally:
            job.is_abandoned = True  # it matters only if the job has not ended
        return ticket.result()

    def submit(self, job: Job) -> "RunFuture":
        """Queue a job, first waiting for room if need be."""
        from kneron_mdl.runtime.futures import RunFuture  # it imports logging, which is slow

        job.future = future = RunFuture(self._keep_going)
        # Held weakly, so that a future that is kept does not keep its inputs too.
        future.add_done_callback(partial(_abandon, weakref.ref(job)))
        ticket = _Ticket(job, future)
        try:
            self._enqueue(ticket)
        except DeadlineError as error:
            future.set_exception(error)
            return future
        if job.timeout is not None:
            start_thread(ticket.end_at_deadline, _THREAD_NAME)
        return future

    def close(self) -> None:
        """Cancel every job, and return once none is running."""
        self._refuse_nesting()
        self._closed = True
        release(self._doorbell)
        jobs = [ticket.job for *_, ticket in self._queue.copy()]
        if (running := self._running) is not None:
            jobs.append(running[1])
        for job in jobs:
            job.is_abandoned = True
            if job.future is not None:
                job.future.cancel()
        with self._turn:
            pass

    def work_in_other_thread(self) -> Job | None:
        """The running job, unless it is the caller's own."""
        running = self._running
        return running[1] if running and running[0] != threading.get_ident() else None

    def _refuse_nesting(self) -> None:
        running = self._running
        if running is not None and running[0] == threading.get_ident() and self._turn.locked():
            raise StateError("the session was called from inside one of its own runs")

    def _run(self, job: Job) -> Any:
        """Needs the turn."""
        try:
            self._running = threading.get_ident(), job
            if self._closed:
                raise CancelledError("the session was closed")
            job.checkpoint()
            job.started = time.perf_counter()
            value = job.work()
            job.checkpoint()
            return value
        finally:
            self._running = None

    def _enqueue(self, ticket: _Ticket) -> None:
        job = ticket.job
        while len(self._queue) >= CAPACITY:
            self._refuse_nesting()
            self._wake_worker()
            if job.seconds_left() == 0:
                raise job.deadline_error()
            time.sleep(_ROOM_POLL_SECONDS)
        heapq.heappush(self._queue, (-job.priority, next(self._arrivals), ticket))
        self._wake_worker()

    def _keep_going(self) -> None:
        """The worker may be held up in a future's callback, with jobs queued behind it."""
        if self._queue:
            self._wake_worker()

    def _wake_worker(self) -> None:
        release(self._doorbell)
        if not self._serving.locked():
            start_thread(self._serve, _THREAD_NAME)

    def _serve(self) -> None:
        while self._serving.acquire(blocking=False):
            if not self._serve_next() and not self._queue:
                return

    def _serve_next(self) -> bool:
        """Run one job and release `_serving`. False if none came."""
        value, error = None, None
        try:
            while not self._queue:
                if self._closed or not self._doorbell.acquire(timeout=_LINGER_SECONDS):
                    return False
            with self._turn:
                *_, ticket = heapq.heappop(self._queue)
                try:
                    value = self._run(ticket.job)
                except BaseException as caught:  # it belongs to the job's caller
                    error = caught
        finally:
            # A future's callbacks may wait for the session, which then starts another worker.
            self._serving.release()
        ticket.end(value, error)
        return True


def _abandon(job: "weakref.ref[Job]", future: object) -> None:
    if (pending := job()) is not None:
        pending.is_abandoned = True
