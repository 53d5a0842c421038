"""Ctrl-C and forks at random moments. Both need a process of their own, so this is a script."""

import concurrent.futures
import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings

import numpy as np
import threadpoolctl

import kneron_mdl as km
from kneron_mdl import cpu_ops
from kneron_mdl.runtime import Pipeline, Trace
from tests.runtime.networks import assert_same, compiled, samples, split

X = samples(1)
PICTURE = np.zeros((8, 12, 3), np.uint8)


def sessions():
    nefs = [km.Session(compiled(), engine=name) for name in ("auto", "numpy", "reference")]
    return [*nefs, km.Session(split("Erf"), calibration=samples(), placement={"middle": "cpu"})]


def poll(session):
    future = session.run_async(X)
    for _ in range(50):
        future.done()
    future.cancel()


def wait(session):
    concurrent.futures.wait([session.run_async(X)], 0)


def watched(session):
    with session.watch(Trace()):
        session.run(X)


CALLS = [
    lambda session: session.run(X),
    lambda session: session.run(np.concatenate([X, X])),
    lambda session: session.run(X, timeout=30),
    lambda session: session.run_pictures(PICTURE),
    lambda session: session.run_async(X).result(),
    lambda session: session.run_async(X, timeout=30).result(),
    wait,
    lambda session: session.set_output_layout(0, "NCHW"),
    poll,
    watched,
]


def interrupt(count):
    rng, armed = random.Random(0), []
    pipelines = [Pipeline([[abs, abs], str], 3, drop) for drop in (False, True)]

    def stream(_):
        for pipeline in pipelines:
            list(pipeline.map(range(5)))

    def ctrl_c(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, ctrl_c)
    sys.unraisablehook = lambda _: None  # an interrupt may land in a finaliser
    cases = [(session, session.run(X)) for session in sessions()]
    for _ in range(count):
        (session, wanted), call = rng.choices(cases, [6, 2, 1, 1])[0], rng.choice([*CALLS, stream])
        try:
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3))
            while armed:
                call(session)
        except KeyboardInterrupt:
            pass
        except RuntimeError as error:  # the Event inside concurrent.futures.wait
            if call is not wait or not isinstance(error.__context__, KeyboardInterrupt):
                raise
        assert_same(session.run_async(X, timeout=30).result(), wanted)
        assert_same(session.run(X), wanted)
        for pipeline in pipelines if call is stream else ():
            list(pipeline.map([]))
            pipeline.push(-7, timeout=30)
            assert pipeline.pop(timeout=30).result() == "7"
    for session, wanted in cases:
        assert_same(session.run(X), wanted)
        session.close()


def fork(count):
    cases = [(session, session.run(X)) for session in sessions()]
    stop = threading.Event()

    def keep_busy(session):
        while not stop.is_set():
            session.run_async(X, timeout=30)
            session.run(np.concatenate([X] * 4))

    threads = [threading.Thread(target=keep_busy, args=[each], daemon=True) for each, _ in cases]
    for thread in threads:
        thread.start()
    for _ in range(count):
        time.sleep(0.003)
        if not (child := os.fork()):
            signal.alarm(30)
            for session, wanted in cases:
                assert_same(session.run(X), wanted)
                assert_same(session.run_async(X).result(), wanted)
                session.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads:
        thread.join()


def fork_in_product(count):
    """OpenBLAS hangs the parent if its threads are at work."""
    threadpoolctl.threadpool_limits(2, "blas")
    matrix = np.ones((600, 600), np.float32)
    cpu_ops.register("Large", lambda x: x * (matrix @ matrix)[0, 0])
    session = km.Session(split("Large", domain="example"), device="cpu")

    def blas_threads():
        return [each["num_threads"] for each in threadpoolctl.threadpool_info()]

    def keep_busy():
        while True:
            session.run(X)

    session.run(X)
    before = blas_threads()
    threading.Thread(target=keep_busy, daemon=True).start()
    faulthandler.dump_traceback_later(100, exit=True)
    for _ in range(count):
        time.sleep(0.01)
        if not (child := os.fork()):
            os._exit(blas_threads() != before)
        assert os.waitpid(child, 0)[1] == 0
    assert blas_threads() == before


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    try:
        globals()[sys.argv[1]](int(sys.argv[2]))
        print("survived", flush=True)
    except BaseException:
        traceback.print_exc()
        faulthandler.dump_traceback()
    os._exit(0)  # that Event may have been left locked, with a thread waiting for it
