"""Many threads on shared and private sessions, with cancellations and timeouts."""

import gc
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

import kneron_mdl as km

THREADS = 8


def run(source, runs, after_round=None):
    """Counts of how the runs ended, and the objects that were gained after the first tenth."""
    with km.Session(source, engine="reference") as oracle:
        shape = (6, *oracle.inputs[0].shape)
        inputs = np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype(np.float32)
        cases = [(x, oracle.run(x)) for x in inputs]
    shared = [km.Session(source, threads=1) for _ in range(2)]
    private = [km.Session(source, threads=1) for _ in range(THREADS)]
    tally, objects = Counter(), []
    with ThreadPoolExecutor(THREADS) as pool:
        for turn in range(10):
            workers = [
                pool.submit(_work, [*shared, own], cases, runs // 10 // THREADS, turn * THREADS + k)
                for k, own in enumerate(private)
            ]
            for worker in workers:
                tally += worker.result(120)
            if turn in (0, 9):
                gc.collect()
                objects.append(len(gc.get_objects()))
            if after_round:
                after_round()
    for session in shared + private:
        session.close()
    counts = {name: tally[name] for name in ("correct", "wrong", "cancelled", "late")}
    return SimpleNamespace(**counts, ended=tally.total(), objects_gained=objects[1] - objects[0])


def _work(sessions, cases, count, seed):
    rng, tally, pending = random.Random(seed), Counter(), []
    for _ in range(count):
        session, (x, wanted) = rng.choice(sessions), rng.choice(cases)
        options = {"priority": rng.randrange(3), "timeout": rng.choice([None] * 4 + [0, 0.002])}
        if rng.random() < 0.5:
            tally[_outcome(wanted, options["timeout"], False, session.run, x, **options)] += 1
        else:
            pending.append((session.run_async(x, **options), wanted, options["timeout"]))
        if len(pending) == 4:
            tally += _collect(pending, rng)
    return tally + _collect(pending, rng)


def _collect(pending, rng):
    tally = Counter()
    while pending:
        future, wanted, timeout = pending.pop()
        cancelled = rng.random() < 0.4 and future.cancel()
        tally[_outcome(wanted, timeout, cancelled, future.result, 120)] += 1
    return tally


def _outcome(wanted, limit, cancelled, call, *arguments, **options):
    try:
        got = call(*arguments, **options)
    except km.CancelledError:
        return "cancelled" if cancelled else "wrong"
    except km.DeadlineError:
        return "wrong" if limit is None else "late"
    same = all(np.array_equal(a, b) for a, b in zip(got, wanted, strict=True))
    return "correct" if same and not cancelled else "wrong"
