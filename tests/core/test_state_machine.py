"""The scheduler under any mix of submissions, cancellations, timeouts and faults."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kneron_mdl.core.errors import CancelledError, DeadlineError, DeviceError
from kneron_mdl.core.scheduler import ENDED, Npu, Program, QueueFullError, Scheduler

CAPACITY = 5
HANG_MS = 40
FAULTS = ("load", "constants", "start", "wait", "knot", "resume", "read", "hang")


class Job:
    def __init__(self, fault):
        self.fault = fault
        self.knots = []
        self.endings = 0
        self.cancelled = False


class Hardware(Npu):
    """Notes every broken rule, since the scheduler would take an assertion for a fault."""

    def __init__(self):
        self.now = 0
        self.open = []  # requests that have not ended, in order of submission
        self.buffers = {}
        self.active = None
        self.spinning = False
        self.ready = False
        self.broken = []
        self.interrupt = None

    def require(self, condition, rule):
        if not condition:
            self.broken.append(rule)

    def pass_through(self, place, request):
        self.require(request in self.open, f"{place} after the end")
        if place in ("knot", "read") and self.interrupt:
            interrupt, self.interrupt = self.interrupt, None
            interrupt()
        if request.data.fault == place:
            raise DeviceError(place)

    def start(self, request):
        self.require(self.active is None, "two requests run at once")
        self.require(not request.data.cancelled, "a cancelled request started")
        self.require(not self.overdue(request), "an overdue request started")
        self.require(request is max(self.open, key=lambda r: r.priority), "out of priority order")
        self.active = request
        self.begin("start", request)

    def resume(self, request):
        self.begin("resume", request)

    def begin(self, place, request):
        self.require(not self.spinning, "the NPU is started twice")
        self.spinning = True
        self.pass_through(place, request)

    def wait(self, timeout_ms):
        request = self.active
        self.require(self.buffers[request.buffer] is request, "the input was overwritten")
        self.now += timeout_ms
        if not self.ready or request.data.fault == "hang":
            return False
        self.pass_through("wait", request)
        self.spinning = False
        return True

    def reset(self):
        self.active = None
        self.spinning = False

    def overdue(self, request):
        limit = request.deadline_ms
        return limit is not None and self.now - request.submitted_ms >= limit


class Model(Program):
    def __init__(self, hardware, knot_count):
        self.hardware = hardware
        self.knot_count = knot_count

    def load(self, request):
        active = self.hardware.active
        self.hardware.require(not active or active.buffer != request.buffer, "a buffer is shared")
        self.hardware.buffers[request.buffer] = request
        self.hardware.pass_through("load", request)

    def place_constants(self, request):
        self.hardware.require(self.hardware.active is None, "constants placed during a run")
        self.hardware.pass_through("constants", request)

    def run_knot(self, request, index):
        self.hardware.require(not self.hardware.spinning, "a knot runs beside the NPU")
        self.hardware.pass_through("knot", request)
        request.data.knots.append(index)

    def read(self, request):
        self.hardware.require(not self.hardware.spinning, "the result is read too early")
        self.hardware.pass_through("read", request)
        self.hardware.active = None
        return self.hardware.buffers[request.buffer].data


class Machine(RuleBasedStateMachine):
    scheduler = None

    @initialize(buffers=st.sampled_from([2, 1]))
    def make(self, buffers):
        self.hardware = Hardware()
        self.requests = []
        self.scheduler = Scheduler(self.hardware, CAPACITY, buffers, HANG_MS, self.clock)
        for knot_count in range(3):
            self.scheduler.add_model(knot_count, Model(self.hardware, knot_count))

    def clock(self):
        return self.hardware.now

    def ended(self, request):
        job = request.data
        job.endings += 1
        self.hardware.open.remove(request)
        assert self.hardware.active is not request
        if request.error is None:
            assert request.value is job
            assert job.knots == list(range(request.program.knot_count))
            assert job.fault is None or (job.fault in ("knot", "resume") and not job.knots)
            assert not job.cancelled
            assert not self.hardware.overdue(request)
        elif isinstance(request.error, CancelledError):
            assert job.cancelled
        elif isinstance(request.error, DeadlineError):
            assert self.hardware.overdue(request)
        elif "was reset" in str(request.error):
            assert job.fault == "hang" or not self.hardware.ready
        else:
            assert str(request.error) == job.fault

    @rule(
        model=st.integers(0, 2),
        priority=st.integers(-1, 2),
        deadline_ms=st.none() | st.integers(0, 80),
        fault=st.none() | st.sampled_from(FAULTS),
    )
    def submit(self, model, priority, deadline_ms, fault):
        arguments = (model, Job(fault), priority, deadline_ms, self.ended)
        if len(self.hardware.open) - (self.scheduler.running is not None) >= CAPACITY:
            with pytest.raises(QueueFullError):
                self.scheduler.submit(*arguments)
        else:
            self.requests.append(self.scheduler.submit(*arguments))
            self.hardware.open.append(self.requests[-1])

    @rule(priorities=st.lists(st.integers(0, 2), min_size=2, max_size=4))
    def submit_several(self, priorities):
        for priority in priorities:
            self.submit(1, priority, None, None)

    @precondition(lambda self: self.requests)
    @rule(age=st.integers(0, 6))
    def cancel(self, age):
        request = self.requests[-1 - age % len(self.requests)]
        assert self.scheduler.cancel(request) == (request.data.endings == 0)
        request.data.cancelled = True

    @rule(ready=st.booleans(), wait_ms=st.sampled_from([0, 0, 10, 50]))
    def step(self, ready, wait_ms):
        self.hardware.ready = ready
        assert self.scheduler.step(wait_ms) == bool(self.hardware.open)
        assert not any(request.data.cancelled for request in self.hardware.open)
        assert not self.hardware.open or self.hardware.active

    @rule(priority=st.integers(0, 3))
    def interrupt_the_next_knot_or_read(self, priority):
        def interrupt():
            self.submit(0, priority, None, None)
            self.scheduler.step()

        self.hardware.interrupt = interrupt

    @invariant()
    def no_rule_is_broken(self):
        assert not self.hardware.broken
        held = [request.buffer for request in self.requests if request.buffer >= 0]
        assert len(held) == len(set(held))
        assert all(request.data.endings == (request.state == ENDED) for request in self.requests)

    def teardown(self):
        if self.scheduler:
            self.hardware.ready = True
            self.scheduler.run()
            self.no_rule_is_broken()
            assert all(request.data.endings == 1 for request in self.requests)


TestScheduler = Machine.TestCase
TestScheduler.settings = settings(max_examples=3 * settings().max_examples, stateful_step_count=40)
