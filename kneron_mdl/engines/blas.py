"""Limiting the threads of numpy's BLAS while an engine runs."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Limit:
    """The limit belongs to the process: the first run to start sets it, the last restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.runs = 0
        self.before: list[int] = []


_limit = _Limit()


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def begin_limit(threads: int) -> None:
    """Until `end_limit`. Where limits overlap, the lowest holds."""
    with _limit.lock:
        if not _limit.runs:
            _limit.before = [library.num_threads for library in _libraries()]
        for library in _libraries():
            current = library.num_threads
            if threads < current or (threads > current and not _limit.runs):
                library.set_num_threads(threads)
        _limit.runs += 1


def end_limit() -> None:
    with _limit.lock:
        if _limit.runs == 1:
            for library, before in zip(_libraries(), _limit.before, strict=True):
                library.set_num_threads(before)
        _limit.runs = max(_limit.runs - 1, 0)


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    begin_limit(threads)
    try:
        yield
    finally:
        end_limit()


def _end_the_parents_limits() -> None:
    _limit.lock, _limit.runs = threading.Lock(), min(_limit.runs, 1)
    end_limit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_the_parents_limits)
