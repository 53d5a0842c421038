"""Runs requests as NPU segments with CPU knots between them.

Only `step` starts, advances and ends requests. `submit` and `cancel` just leave a note for it, so
they may be called from another thread or a soft interrupt while a step is under way.
"""

from kneron_mdl.core.clock import elapsed_ms, now_ms
from kneron_mdl.core.errors import (
    CancelledError,
    DeadlineError,
    DeviceError,
    InputError,
    StateError,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

QUEUED = "queued"
RUNNING = "running"
ENDED = "ended"

_BLOCKING_WAIT_MS = 20  # how long `run` waits for the NPU before it looks at deadlines again


class QueueFullError(StateError):
    """The scheduler holds as many requests as it may. Step it, then submit again."""


class Npu:
    """What the scheduler needs of an NPU. Any method may raise, which fails the running request."""

    def start(self, request: "Request") -> None:
        """Begin the first segment of `request.program` on the input in `request.buffer`."""
        raise NotImplementedError

    def resume(self, request: "Request") -> None:
        """Go on after a knot, with segment number `request.segment`."""
        raise NotImplementedError

    def wait(self, timeout_ms: int) -> bool:
        """Whether the segment has ended, waiting at most this long. A simulator computes here."""
        raise NotImplementedError

    def reset(self) -> None:
        """Abandon the present run, so that `start` works again."""


class Program:
    """What the scheduler needs of a model. Any method may raise, which fails that request."""

    knot_count = 0  # the NPU runs one segment more than this

    def load(self, request: "Request") -> None:
        """Put `request.data` into input buffer number `request.buffer`.

        Another request may be running from the other buffer. A request that is overtaken loses its
        buffer, and is loaded again later.
        """

    def place_constants(self, request: "Request") -> None:
        """Write the constant tensors. Called before every start, while the NPU is idle."""

    def run_knot(self, request: "Request", index: int) -> None:
        """Run one knot, while the NPU waits."""
        raise NotImplementedError

    def read(self, request: "Request") -> "Any":
        """The result. It must not refer to memory that the next request overwrites."""


class Request:
    """One inference. It ends exactly once, with either `value` or `error`."""

    def __init__(
        self,
        program: Program,
        data: "Any",
        priority: int,
        deadline_ms: "float | None",
        callback: "Callable[[Request], object] | None",
        submitted_ms: float,
    ) -> None:
        self.program = program
        self.data = data
        self.priority = priority
        self.deadline_ms = deadline_ms
        self.callback = callback
        self.submitted_ms = submitted_ms
        self.state = QUEUED
        self.buffer = -1
        self.segment = 0
        self.withdrawn = False
        self.value: "Any" = None
        self.error: "BaseException | None" = None

    def result(self) -> "Any":
        """The value of a request that has ended, or its error, raised."""
        if self.state != ENDED:
            raise StateError("the request is still " + self.state)
        if self.error is not None:
            raise self.error
        return self.value


class Scheduler:
    """Several models on one NPU. Higher priorities start first, and equal ones in order of arrival.

    `capacity` bounds the requests that wait. With two `buffers` the next input loads while the
    present one runs. A segment that lasts `hang_ms` counts as hung; None waits for ever.
    """

    def __init__(
        self,
        npu: Npu,
        capacity: int = 8,
        buffers: int = 2,
        hang_ms: "float | None" = 5000,
        clock: "Callable[[], float]" = now_ms,
    ) -> None:
        if capacity < 1 or buffers not in (1, 2):
            raise InputError("a scheduler needs a capacity of at least 1, and 1 or 2 buffers")
        self.npu = npu
        self.capacity = capacity
        self.buffers = buffers
        self.hang_ms = hang_ms
        self.running: "Request | None" = None
        self._clock = clock
        self._programs: "dict[object, Program]" = {}
        self._arrivals: "list[Request]" = []
        self._queue: "list[Request]" = []  # the next to run comes first
        self._loaded: "Request | None" = None  # a queued request that holds the free buffer
        self._free_buffer = 0
        self._segment_began_ms: float = 0
        self._needs_sweep = False
        self._needs_step = False
        # Popping a list is atomic on both Pythons, and unlike a lock it exists on every port.
        self._turn = [True]

    def add_model(self, key: object, program: Program) -> None:
        """Hold a model under `key`, which is usually its id."""
        if key in self._programs:
            raise InputError("the scheduler already holds model " + repr(key))
        self._programs[key] = program

    def remove_model(self, key: object) -> None:
        """Forget a model, and cancel its requests."""
        program = self._program(key)
        del self._programs[key]
        for request in self._requests():
            if request.program is program:
                self.cancel(request)

    def submit(
        self,
        key: object,
        data: "Any",
        priority: int = 0,
        deadline_ms: "float | None" = None,
        callback: "Callable[[Request], object] | None" = None,
    ) -> Request:
        """Queue a request. It fails unless it ends within `deadline_ms` from now.

        `callback(request)` is called once, from `step`, however the request ends.
        """
        program = self._program(key)
        # A value that cannot be compared would otherwise break a later step, for everybody.
        if not isinstance(priority, int):
            raise InputError("a priority is an integer, not " + repr(priority))
        if deadline_ms is not None and not isinstance(deadline_ms, (int, float)):
            raise InputError("a deadline is a number of milliseconds, not " + repr(deadline_ms))
        if self.waiting() >= self.capacity:
            raise QueueFullError("the queue is full; its capacity is " + str(self.capacity))
        request = Request(program, data, priority, deadline_ms, callback, self._clock())
        self._arrivals.append(request)
        return request

    def cancel(self, request: Request) -> bool:
        """Have the next step end a request, running or not. False if it has ended already."""
        if request.state == ENDED:
            return False
        request.withdrawn = True
        self._needs_sweep = True
        return True

    def cancel_all(self) -> None:
        """Have the next step end every request."""
        for request in self._requests():
            self.cancel(request)

    def waiting(self) -> int:
        """How many requests have not started."""
        return len(self._arrivals) + len(self._queue)

    def busy(self) -> bool:
        """Whether any request waits or runs."""
        return self.running is not None or self.waiting() > 0

    def step(self, wait_ms: int = 0) -> bool:
        """Do what can be done now, waiting at most `wait_ms` for the NPU. True while work remains.

        A step that interrupts another returns at once, and the interrupted one does its work.
        """
        self._needs_step = True
        while self._needs_step and self._turn:
            try:
                self._turn.pop()
            except IndexError:
                break
            try:
                self._needs_step = False
                self._step(wait_ms)
            finally:
                self._turn.append(True)
            wait_ms = 0
        return self.busy()

    def run(self, request: "Request | None" = None) -> "Any":
        """Step until `request` ends and return its result, or until every request has ended."""
        if not self._turn:
            raise StateError("run() was called during a step, where it could never end")
        while self.step(_BLOCKING_WAIT_MS):
            if request is not None and request.state == ENDED:
                break
        return None if request is None else request.result()

    async def run_async(self, request: Request, poll_ms: int = 1) -> "Any":
        """Like `run`, but other tasks go on meanwhile. Cancelling the task cancels the request."""
        import asyncio

        try:
            while self.step() and request.state != ENDED:
                await asyncio.sleep(poll_ms / 1000)
        finally:
            if self.cancel(request):
                self.step()
        return request.result()

    def _program(self, key: object) -> Program:
        if key not in self._programs:
            raise InputError("the scheduler holds no model " + repr(key))
        return self._programs[key]

    def _requests(self) -> "list[Request]":
        # In the order in which a request moves, so that a step in another thread hides none.
        found = list(self._arrivals)
        found.extend(self._queue)
        running = self.running
        return found if running is None else found + [running]

    def _step(self, wait_ms: int) -> None:
        self._start_next()
        request = self.running
        if request is not None:
            self._attempt(request, self._advance, wait_ms)
            # The NPU interrupts again only if it has work.
            self._start_next()

    def _start_next(self) -> None:
        """Start the most urgent request if the NPU is idle, and load the one after it."""
        while True:
            self._admit()
            if self._needs_sweep:
                self._sweep()
            if self._arrivals:  # from a callback
                continue
            if not self._queue or (self.running is not None and self.buffers == 1):
                return
            request = self._queue[0]
            if request is not self._loaded:
                self._attempt(request, self._load)
            elif self.running is None:
                self._attempt(request, self._start)
            else:
                return

    def _admit(self) -> None:
        queue = self._queue
        while self._arrivals:
            request = self._arrivals[0]
            place = len(queue)
            while place and queue[place - 1].priority < request.priority:
                place -= 1
            queue.insert(place, request)
            self._arrivals.pop(0)
            if request.deadline_ms is not None or request.withdrawn:
                self._needs_sweep = True

    def _sweep(self) -> None:
        """End the queued requests that were cancelled or are overdue."""
        self._needs_sweep = False
        place = 0
        while place < len(self._queue):
            request = self._queue[place]
            error = self._reason_to_stop(request)
            if error is not None or request.deadline_ms is not None:
                self._needs_sweep = True
            if error is None:
                place += 1
            else:
                self._end(request, error)

    def _reason_to_stop(self, request: Request) -> "Exception | None":
        if request.withdrawn:
            return CancelledError("the request was cancelled while " + request.state)
        limit_ms = request.deadline_ms
        if limit_ms is not None and elapsed_ms(self._clock(), request.submitted_ms) >= limit_ms:
            return DeadlineError(
                "the deadline of %g ms passed while the request was %s" % (limit_ms, request.state)
            )
        return None

    def _check(self, request: Request) -> None:
        error = self._reason_to_stop(request)
        if error is not None:
            raise error

    def _attempt(
        self, request: Request, action: "Callable[[Request, int], bool]", wait_ms: int = 0
    ) -> None:
        """Do one action for a request, which ends if it is then complete or the action fails."""
        try:
            complete = action(request, wait_ms)
        except Exception as error:
            self._end(request, error)
        except BaseException:  # Ctrl-C must leave the scheduler usable
            self._end(request, CancelledError("the request was interrupted"))
            raise
        else:
            if complete:
                self._end(request, None)

    def _load(self, request: Request, wait_ms: int) -> bool:
        if self._loaded is not None:
            self._loaded.buffer = -1
        self._loaded = request
        request.buffer = self._free_buffer
        request.program.load(request)
        return False

    def _start(self, request: Request, wait_ms: int) -> bool:
        self.running = request
        request.state = RUNNING
        self._queue.pop(0)
        self._loaded = None
        self._free_buffer = (request.buffer + 1) % self.buffers
        request.program.place_constants(request)
        self.npu.start(request)
        self._segment_began_ms = self._clock()
        return False

    def _advance(self, request: Request, wait_ms: int) -> bool:
        self._check(request)
        if not self.npu.wait(wait_ms):
            self._check_hang(request)
            return False
        self._check(request)
        program = request.program
        if request.segment == program.knot_count:
            request.value = program.read(request)
            return True
        program.run_knot(request, request.segment)
        request.segment += 1
        self.npu.resume(request)
        self._segment_began_ms = self._clock()
        return False

    def _check_hang(self, request: Request) -> None:
        limit_ms = self.hang_ms
        if limit_ms is not None and elapsed_ms(self._clock(), self._segment_began_ms) >= limit_ms:
            raise DeviceError(
                "the NPU did not finish segment %d within %g ms, and was reset"
                % (request.segment, limit_ms)
            )

    def _end(self, request: Request, error: "BaseException | None") -> None:
        if request is self.running:
            self.running = None
            if error is not None:
                self._reset_npu()
        else:
            self._queue.remove(request)
            if request is self._loaded:
                self._loaded = None
        request.error = error
        request.buffer = -1
        request.state = ENDED
        if request.callback is not None:
            request.callback(request)

    def _reset_npu(self) -> None:
        try:
            self.npu.reset()
        except Exception:
            # The request already has its error. An NPU that stays broken fails the next start.
            pass
