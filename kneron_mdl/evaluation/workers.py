"""Spreading batches of pictures over this process, all cores, or a Dask cluster."""

import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

from kneron_mdl.core.errors import DeviceError
from kneron_mdl.evaluation.scorer import Result, Scorer, Task

_scorer: Scorer | None = None  # of this worker process
_task: Task


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(
    batches: Iterable[Any],
    submit: Callable[[Any], Any],
    collect: Callable[[Any], list[Result]],
    window: Callable[[], int],
) -> Generator[Result, None, None]:
    """Results in the order of `batches`, with no more than `window()` of them under way."""
    pending: deque[Any] = deque()
    for batch in batches:
        pending.append(submit(batch))
        while len(pending) >= window():
            yield from collect(pending.popleft())
    while pending:
        yield from collect(pending.popleft())


def on_processes(
    task: Task, batches: Iterable[list[Path]], jobs: int
) -> Generator[Result, None, None]:
    # Forking would copy the locks of threads that the caller may be running.
    """The results of the batches, in order, from `jobs` worker processes."""
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(min(jobs, 61) if os.name == "nt" else jobs, context, _start, (task,))
    try:
        yield from in_order(
            batches,
            lambda batch: pool.submit(_score, batch),
            lambda future: future.result(),
            lambda: 3 * jobs,
        )
    except BrokenProcessPool as error:
        raise DeviceError(
            "a worker process ended early, perhaps for lack of memory; "
            "run the same command again to resume, with fewer --jobs if need be"
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(task: Task) -> None:
    global _task
    _task = task
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    warnings.simplefilter("ignore")  # the parent has opened the model, and warned
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _score(batch: list[Path]) -> list[Result]:
    global _scorer
    _scorer = _scorer or Scorer(_task)
    return _scorer.score_all(batch)
