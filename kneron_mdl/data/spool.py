"""Arrays that wait in a temporary file, so that their number costs no memory."""

import mmap
import tempfile
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kneron_mdl.core.errors import InputError


class LazyArray(NamedTuple):
    """An array that `load` fetches, read-only."""

    shape: tuple[int, ...]
    load: Callable[[], np.ndarray]


class Spool:
    """One thread adds to it, and any may load. Its file ends with the last reference to it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, array: np.ndarray) -> LazyArray:
        """Keep a copy of the array."""
        offset, size, shape, dtype = self._file.tell(), array.size, array.shape, array.dtype
        try:
            self._file.write(array.tobytes() or b"\0")  # an empty file cannot be mapped
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from error

        def load() -> np.ndarray:  # a mapping has no position for threads or forks to share
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            return np.frombuffer(mapped, dtype, size, offset).reshape(shape)

        return LazyArray(shape, load)
