import asyncio

from kneron_mdl.core.errors import (
    CancelledError,
    DeadlineError,
    DeviceError,
    InputError,
    StateError,
)
from kneron_mdl.core.scheduler import ENDED, QUEUED, RUNNING, QueueFullError, Scheduler
from tests.core.portable.helpers import Bench, raised


def test_segments_and_knots_alternate_after_the_constants():
    bench = Bench(knot_count=2)
    assert bench.scheduler.run(bench.scheduler.submit(1, "a")) == "A"
    events = " ".join(line.split()[0] for line in bench.log)
    assert events == "load constants start wait knot resume wait knot resume wait read"


def test_higher_priorities_start_first_and_equal_ones_in_order():
    bench = Bench()
    for name, priority in (("a", 0), ("b", 5), ("c", 0), ("d", 5), ("e", -1)):
        bench.scheduler.submit(1, name, priority)
    bench.scheduler.run()
    assert bench.events("start") == ["b", "d", "a", "c", "e"]


def test_the_next_input_loads_into_the_other_buffer_while_one_runs():
    bench = Bench()
    bench.stalled = True
    first, second, third = [bench.scheduler.submit(1, name) for name in "abc"]
    bench.scheduler.step()
    assert (first.state, second.state) == (RUNNING, QUEUED)
    assert (first.buffer, second.buffer, third.buffer) == (0, 1, -1)


def test_with_one_buffer_nothing_loads_early():
    bench = Bench(knot_count=0, buffers=1)
    bench.scheduler.submit(1, "a")
    bench.scheduler.submit(1, "b")
    bench.scheduler.run()
    assert bench.log.index("read a") < bench.log.index("load b")


def test_an_urgent_request_takes_the_buffer_of_a_loaded_one():
    bench = Bench()
    bench.stalled = True
    bench.scheduler.submit(1, "a")
    bench.scheduler.submit(1, "b")
    bench.scheduler.step()
    bench.scheduler.submit(1, "urgent", 1)
    bench.stalled = False
    bench.scheduler.run()
    assert bench.events("load") == ["a", "b", "urgent", "b"]
    assert bench.events("start") == ["a", "urgent", "b"]


def test_a_fault_anywhere_fails_that_request_alone():
    for event in ("load", "constants", "start", "wait", "knot", "resume", "read"):
        bench = Bench()
        requests = [bench.scheduler.submit(1, name) for name in ("a", "bad " + event, "b")]
        bench.scheduler.run()
        assert raised(DeviceError, requests[1].result) == "bad " + event
        assert (requests[0].result(), requests[2].result()) == ("A", "B")
        assert ("reset" in bench.log) == (event != "load")


def test_a_hung_npu_is_reset_and_the_next_request_works():
    bench = Bench(hang_ms=100)
    hung, after = bench.scheduler.submit(1, "hang"), bench.scheduler.submit(1, "a")
    assert bench.scheduler.run(after) == "A"
    assert "segment 0 within 100 ms" in raised(DeviceError, hung.result)
    assert bench.log.index("reset") < bench.log.index("start a")


def test_deadlines_end_queued_and_running_requests():
    bench = Bench()
    running = bench.scheduler.submit(1, "hang", deadline_ms=50)
    queued = bench.scheduler.submit(1, "a", deadline_ms=10)
    patient = bench.scheduler.submit(1, "b", deadline_ms=500)
    bench.scheduler.run()
    assert "running" in raised(DeadlineError, running.result)
    assert "queued" in raised(DeadlineError, queued.result)
    assert patient.result() == "B"
    assert "a" not in bench.events("start")


def test_cancelling_ends_a_request_once():
    bench = Bench()
    ended = []
    requests = [bench.scheduler.submit(1, x, callback=ended.append) for x in ("hang", "a", "b")]
    bench.scheduler.step()
    assert "running" in raised(StateError, requests[0].result)
    assert bench.scheduler.cancel(requests[0])
    assert bench.scheduler.cancel(requests[1])
    bench.scheduler.run()
    assert sorted(request.data for request in ended) == ["a", "b", "hang"]
    raised(CancelledError, requests[0].result)
    raised(CancelledError, requests[1].result)
    assert not bench.scheduler.cancel(requests[2])
    assert requests[2].result() == "B"


def test_the_queue_is_bounded():
    bench = Bench(capacity=2)
    bench.scheduler.submit(1, "a")
    bench.scheduler.submit(1, "b")
    raised(QueueFullError, bench.scheduler.submit, 1, "c")
    bench.scheduler.step()
    assert bench.scheduler.run(bench.scheduler.submit(1, "c")) == "C"


def test_models_come_and_go():
    bench, other = Bench(), Bench(knot_count=3)
    scheduler = bench.scheduler
    scheduler.add_model(2, other)
    raised(InputError, scheduler.add_model, 2, other)
    assert scheduler.run(scheduler.submit(2, "a")) == "A"
    assert (len(other.events("knot")), bench.events("knot")) == (3, [])
    dropped, kept = scheduler.submit(2, "b"), scheduler.submit(1, "c")
    scheduler.remove_model(2)
    assert scheduler.run(kept) == "C"
    raised(CancelledError, dropped.result)
    raised(InputError, scheduler.submit, 2, "d")


def test_bad_arguments_are_refused_at_once():
    bench = Bench()
    raised(InputError, bench.scheduler.submit, 1, "a", "high")
    raised(InputError, bench.scheduler.submit, 1, "a", 0, "soon")
    raised(InputError, Scheduler, bench, 0)
    raised(InputError, Scheduler, bench, 1, 3)


def test_a_step_from_an_interrupt_is_done_by_the_interrupted_one():
    bench = Bench()
    scheduler = bench.scheduler
    late = []

    def interrupted_knot(request, index):
        if not late:
            late.append(scheduler.submit(1, "late"))
            length = len(bench.log)
            assert scheduler.step()
            assert len(bench.log) == length
            raised(StateError, scheduler.run)

    bench.run_knot = interrupted_knot
    first = scheduler.submit(1, "a")
    scheduler.step()
    assert first.result() == "A"
    assert late[0].state == RUNNING


def test_one_step_for_each_stop_of_the_npu_is_enough():
    bench = Bench(knot_count=2)
    requests = [bench.scheduler.submit(1, name) for name in "abc"]
    for _ in range(3 * 3):
        bench.scheduler.step()
    assert [request.result() for request in requests] == ["A", "B", "C"]


def test_a_failing_callback_or_ctrl_c_leaves_the_scheduler_usable():
    bench = Bench()
    scheduler = bench.scheduler
    done = scheduler.submit(1, "a", callback=lambda request: 1 // 0)
    raised(ZeroDivisionError, scheduler.run)
    assert done.result() == "A"

    def press_ctrl_c(request, index):
        if request.data == "b":
            raise KeyboardInterrupt

    bench.run_knot = press_ctrl_c
    stopped = scheduler.submit(1, "b")
    raised(KeyboardInterrupt, scheduler.run)
    raised(CancelledError, stopped.result)
    assert scheduler.run(scheduler.submit(1, "c")) == "C"


def test_requests_can_be_awaited_and_cancelled_with_their_task():
    bench = Bench()
    scheduler = bench.scheduler
    hung, first, second = [scheduler.submit(1, name) for name in ("hang", "a", "b")]

    async def main():
        tasks = [asyncio.create_task(scheduler.run_async(r)) for r in (hung, first, second)]
        await asyncio.sleep(0.005)
        assert first.state != ENDED
        tasks[0].cancel()
        return [await tasks[1], await tasks[2]]

    assert asyncio.run(main()) == ["A", "B"]
    raised(CancelledError, hung.result)
