"""Time and memory of compiling, in a process of its own."""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

from kneron_mdl import compiler


class Measured(NamedTuple):
    result: compiler.Compilation
    seconds: float
    megabytes: float


def timed(job: Callable[[], Any]) -> tuple[Any, float]:
    """A job's result and its seconds. On a busy machine, processor time stands in for the clock."""
    clock, processor = time.perf_counter(), time.process_time()
    result = job()
    return result, min(time.perf_counter() - clock, time.process_time() - processor)


def compile_apart(*arguments: Any, target: str) -> Measured:
    """`compile_model`. The server forks while it is small, so the peak is the compiler's own."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_compile, arguments, target).result()


def _compile(arguments: tuple[Any, ...], target: str) -> Measured:
    with warnings.catch_warnings(record=True) as caught:
        result, seconds = timed(lambda: compiler.compile_model(*arguments, target=target))
    for warning in caught:
        print(f"{Path(arguments[0]).stem} warns: {warning.message}", flush=True)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
    return Measured(result, seconds, peak / 1e6)
