"""Arrays that wait in a temporary file, so that their number costs no memory."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass

import numpy as np

from kneron_mdl.core.errors import InputError

_IN_MEMORY_BYTES = 8 << 20  # a small data set needs no temporary folder


class Spool:
    """A store that only grows. Its file goes away with the last reference to it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, array: np.ndarray) -> "SpooledArray":
        """Keep a copy of the array."""
        try:
            with self._lock:
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(array.tobytes())
                self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the samples in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a folder with more room"
            ) from error
        return SpooledArray(self, offset, array.shape, array.dtype)

    def read(self, offset: int, size_bytes: int) -> bytes:
        """Some of the bytes that were added."""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size_bytes)


@dataclass(frozen=True)
class SpooledArray:
    """The place of one array in a spool."""

    spool: Spool
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def load(self) -> np.ndarray:
        """The array, read-only."""
        size_bytes = int(np.prod(self.shape)) * self.dtype.itemsize
        data = self.spool.read(self.offset, size_bytes)
        return np.frombuffer(data, self.dtype).reshape(self.shape)
