"""Forking while other threads compute.

OpenBLAS joins its threads at a fork, and hangs for ever if they are at work for another thread. So
before a fork it is limited to one thread, and products that are under way get time to end.
"""

import os
import threading
import time
import weakref
from typing import Protocol

from kneron_mdl.engines import blas

_LONGEST_PRODUCT_SECONDS = 0.5  # a job that takes longer has gone on to later, limited ones
_POLL_SECONDS = 0.001


class _Worker(Protocol):
    def work_in_other_thread(self) -> object:
        """What it is doing in a thread other than the caller's, or None."""


_workers: set["weakref.ref[_Worker]"] = set()  # unlike a WeakSet, it is copied in one step
_limiting: set[int] = set()  # the threads that are forking


def wait_for_at_forks(worker: _Worker) -> None:
    """From now on, and for as long as it exists."""
    _workers.add(weakref.ref(worker, _workers.discard))


def _before_fork() -> None:
    if not _workers or threading.active_count() == 1:
        return
    blas.begin_limit(1)
    _limiting.add(threading.get_ident())
    deadline = time.monotonic() + _LONGEST_PRODUCT_SECONDS
    workers = [worker for reference in _workers.copy() if (worker := reference())]
    for worker, work in [(worker, worker.work_in_other_thread()) for worker in workers]:
        while work and worker.work_in_other_thread() is work and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _after_fork() -> None:
    if threading.get_ident() in _limiting:
        _limiting.remove(threading.get_ident())
        blas.end_limit()


def _in_child() -> None:
    _workers.clear()
    _limiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
