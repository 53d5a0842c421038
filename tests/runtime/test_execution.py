import asyncio
import concurrent.futures
import gc
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import cpu_ops, dram_formats
from kneron_mdl.runtime import dispatcher
from tests.runtime import stress
from tests.runtime.networks import assert_same, compiled, samples, split

ROOT = Path(__file__).parents[2]


def test_a_future_gives_the_result_and_its_timing(on_board, session, x):
    future = on_board.run_async(x)
    assert_same(future.result(30), session.run(x))
    assert future.timing.device == 0.0185
    assert 0 <= future.timing.queued < future.timing.total
    assert 0 < session.last_timing.device < session.last_timing.total


def test_the_inputs_may_be_reused_at_once(board, on_board, x):
    q = np.ones(x.shape, np.int8)
    wanted = on_board.run_raw(q)
    board.hold(on_board, x)
    future = on_board.run_async(q, raw=True)
    q[...] = 100
    board.gate.set()
    assert_same(future.result(30), wanted)


def test_higher_priorities_start_first(board, on_board, x):
    board.hold(on_board, x)
    inputs = [np.full(x.shape, number, np.int8) for number in range(5)]
    priorities = [0, 2, -1, 2, 1]
    futures = [
        on_board.run_async(q, raw=True, priority=priority)
        for q, priority in zip(inputs, priorities, strict=True)
    ]
    board.gate.set()
    concurrent.futures.wait(futures, 30)
    tensor = on_board.model.inputs[0]
    assert [dram_formats.unpack(b, tensor, "KL520").max() for b in board.seen[1:]] == [
        1,
        3,
        4,
        0,
        2,
    ]


def test_a_cancelled_run_leaves_the_callers_arrays_alone(board, on_board, x):
    out = [np.full(info.shape, 7, np.float32) for info in on_board.outputs]
    board.gate.clear()
    running = on_board.run_async(x, out=out)
    assert board.entered.wait(30)
    queued = on_board.run_async(x, out=out)
    assert running.cancel()
    assert queued.cancel()
    board.gate.set()
    assert not concurrent.futures.wait([running, queued], 30).not_done
    assert len(board.seen) == 1
    assert all((array == 7).all() for array in out)
    for kind in (km.CancelledError, concurrent.futures.CancelledError):
        with pytest.raises(kind):
            running.result()


def test_deadlines_end_waiting_runs(board, on_board, x):
    held = board.hold(on_board, x)
    late = on_board.run_async(x, timeout=0.001)
    with pytest.raises(km.DeadlineError):
        on_board.run(x, timeout=0.02)
    assert not held.done()
    board.gate.set()
    assert isinstance(late.exception(30), km.DeadlineError)
    assert len(on_board.run(x, timeout=float("inf"))) == 2
    assert len(board.seen) == 2


def test_a_deadline_ends_a_batch_between_samples(board, on_board):
    board.gate.clear()
    threading.Timer(0.3, board.gate.set).start()
    with pytest.raises(km.DeadlineError):
        on_board.run(samples(5), timeout=0.1)
    assert len(board.seen) <= 1


@pytest.mark.parametrize("wrong", [{"timeout": -1}, {"timeout": np.nan}, {"priority": "high"}])
def test_wrong_timeouts_and_priorities(session, x, wrong):
    with pytest.raises(km.InputError, match=next(iter(wrong))):
        session.run_async(x, **wrong)


def test_futures_can_be_awaited_and_cancelled_by_asyncio(board, on_board, session):
    batch = samples(3)[:, None]

    async def main():
        results = await asyncio.gather(*(on_board.run_async(x) for x in batch))
        board.hold(on_board, batch[0])
        future = on_board.run_async(batch[0])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        return results, future

    results, future = asyncio.run(main())
    assert future.cancelled()
    for x, result in zip(batch, results, strict=True):
        assert_same(result, session.run(x))


def test_a_full_queue_makes_the_caller_wait(board, x, monkeypatch):
    monkeypatch.setattr(dispatcher, "CAPACITY", 2)
    with km.Session(compiled(), device="bench") as session:
        futures = [board.hold(session, x), session.run_async(x), session.run_async(x)]
        assert isinstance(session.run_async(x, timeout=0.01).exception(0), km.DeadlineError)
        board.gate.set()
        futures += [session.run_async(x) for _ in range(20)]
        assert all(len(future.result(30)) == 2 for future in futures)


def test_closing_cancels_what_is_left(board, x):
    session = km.Session(compiled(), device="bench")
    futures = [board.hold(session, x), session.run_async(x)]
    threading.Timer(0.2, board.gate.set).start()
    session.close()
    assert all(future.done() for future in futures)
    assert futures[1].cancelled()
    assert board.open_count == 0


def test_a_callback_may_use_the_session(board, on_board, x):
    chained = concurrent.futures.Future()
    board.hold(on_board, x).add_done_callback(lambda _: chained.set_result(on_board.run(-x)))
    board.gate.set()
    assert_same(chained.result(30), on_board.run(-x))


def test_a_run_from_inside_a_run_is_refused(x):
    cpu_ops.register("Inner", lambda value: session.run(x))
    try:
        session = km.Session(split("Inner", domain="example"), device="cpu")
        with pytest.raises(km.StateError, match="inside one of its own runs"):
            session.run(x)
    finally:
        cpu_ops.unregister("Inner")


def test_ctrl_c_leaves_the_session_usable(board, on_board, session, x):
    board.failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        on_board.run(x)
    board.failure = None
    assert_same(on_board.run(x), session.run(x))


def test_ctrl_c_cannot_land_in_a_transfer_to_a_board(on_board, x, monkeypatch):
    backend, threads = on_board._setup.backend, []
    monkeypatch.setattr(
        backend,
        "run",
        lambda *job, run=backend.run: threads.append(threading.current_thread()) or run(*job),
    )
    on_board.run(x)
    assert threads[0] is not threading.main_thread()


def test_a_forgotten_session_is_collected(x):
    session = km.Session(compiled())
    future = session.run_async(x)
    future.result(30)
    backend = weakref.ref(session._setup.backend)
    del session
    for thread in threading.enumerate():
        if thread.name == "kneron-mdl session":
            thread.join(30)
    gc.collect()
    assert backend() is None


def test_eight_threads_with_cancellations_and_timeouts():
    tally = stress.run(compiled(), runs=10_000)
    assert tally.ended == 10_000
    assert tally.wrong == 0
    assert min(tally.correct, tally.cancelled, tally.late) > 100
    assert tally.objects_gained < 500


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork or interval timer")
@pytest.mark.parametrize(
    ("mishap", "count"), [("interrupt", 5000), ("fork", 20), ("fork_in_product", 8)]
)
def test_sessions_survive(mishap, count):
    command = [sys.executable, "-m", "tests.runtime.survival", mishap, str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.stdout == "survived\n", done.stderr


def test_a_forked_process_is_told_what_stayed_with_its_parent(board, on_board, x, monkeypatch):
    held = board.hold(on_board, x)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(km.StateError, match="ends only in the parent"):
            held.result()
        with pytest.raises(km.StateError, match="serves only the parent"):
            on_board.run(x)
    board.gate.set()
    assert len(held.result(30)) == 2


def test_a_timeout_holds_while_the_device_hangs(board, on_board, x):
    board.gate.clear()
    with pytest.raises(km.DeadlineError):
        on_board.run(x, timeout=0.05)
    late = on_board.run_async(x, timeout=0.01)
    assert not concurrent.futures.wait([late], 20).not_done
    assert isinstance(late.exception(), km.DeadlineError)
    assert not board.gate.is_set()


def test_a_callback_may_wait_for_another_future(board, on_board, x):
    chained = concurrent.futures.Future()
    board.hold(on_board, x).add_done_callback(
        lambda _: chained.set_result(on_board.run_async(-x).result(20))
    )
    board.gate.set()
    assert_same(chained.result(30), on_board.run(-x))


def test_a_callback_that_hangs_does_not_hold_up_the_queue(board, on_board, x):
    let_go = threading.Event()
    board.hold(on_board, x).add_done_callback(lambda _: let_go.wait(60))
    behind = on_board.run_async(x)
    board.gate.set()
    assert len(behind.result(20)) == 2
    let_go.set()
