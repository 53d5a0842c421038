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
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.runs = 0
        self.before: list[int] = []


_limit = _Limit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_limit.reset)


@functools.cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Where runs overlap, the lowest of their limits holds."""
    with _limit.lock:
        if not _limit.runs:
            _limit.before = [library.num_threads for library in _libraries()]
        for library in _libraries():
            current = library.num_threads
            if threads < current or (threads > current and not _limit.runs):
                library.set_num_threads(threads)
        _limit.runs += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.runs -= 1
            if not _limit.runs:
                for library, before in zip(_libraries(), _limit.before, strict=True):
                    library.set_num_threads(before)
