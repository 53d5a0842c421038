"""The range of each tensor over the first runs, from which a model is then quantised."""

import json
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.runtime.jobs import check_timeout

VERSION = 1
Ranges = Mapping[str, tuple[np.ndarray, np.ndarray]]  # each channel's least and greatest value

_KIND = "kneron_mdl records"
_MAX_FILE_BYTES = 1 << 28


def widened(ranges: Ranges, values: Mapping[str, np.ndarray]) -> Ranges:
    """The ranges that also hold these NCHW values."""
    seen = {name: (x.min(axis=(0, 2, 3)), x.max(axis=(0, 2, 3))) for name, x in values.items()}
    for name, (low, high) in ranges.items():
        seen[name] = np.minimum(low, seen[name][0]), np.maximum(high, seen[name][1])
    return seen


class Records:
    """`count` runs are recorded so far; compilation starts at `needed`."""

    def __init__(
        self,
        model: str,
        channels: Mapping[str, int],
        needed: int,
        path: PathLike | None,
        wait: Callable[[float | None], bool],
    ) -> None:
        self.needed = needed
        self.path = None if path is None else Path(path)
        self.count = 0
        self.ranges: Ranges = {}
        self.model = model  # a hash, which keeps one model's records from another
        self.names = tuple(channels)
        self._channels, self._wait = channels, wait
        self._lock = threading.Lock()
        if self.path is not None and self.path.exists():
            self._load(self.path)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for a compilation that is under way. True once the session has switched to it."""
        return self._wait(check_timeout(timeout))

    def save(self, path: PathLike | None = None) -> None:
        """Write the records to `path`, or to the session's `records_file`."""
        target = self.path if path is None else path
        if target is None:
            raise InputError("give a path, or open the session with a records_file")
        with self._lock:
            ranges = {name: [end.tolist() for end in ends] for name, ends in self.ranges.items()}
            head = {"kind": _KIND, "version": VERSION, "model": self.model, "count": self.count}
        write_atomically(target, json.dumps({**head, "ranges": ranges}).encode())

    def delete(self) -> None:
        """Forget the records and remove their file. A model that is compiled stays so."""
        with self._lock:
            self.count, self.ranges = 0, {}
        try:
            if self.path is not None:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot remove {self.path}: {error.strerror}") from error

    def add(self, values: Mapping[str, np.ndarray]) -> None:
        """Take in one run, unless it overflowed."""
        with self._lock:
            ranges = widened(self.ranges, values)
            if all(np.isfinite(ends).all() for ends in ranges.values()):
                self.count, self.ranges = self.count + 1, ranges

    def _load(self, path: Path) -> None:
        try:
            if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
                raise ValueError("it is not a file of at most 256 MiB")
            self._accept(json.loads(path.read_bytes()), path)
        except (OSError, ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
            raise FormatError(
                f"{path} does not hold records ({type(error).__name__}: {error}); "
                "delete it, or name another records_file"
            ) from error

    def _accept(self, content: Any, path: Path) -> None:
        if content["kind"] != _KIND:
            raise ValueError("it is another kind of file")
        if content["version"] > VERSION:
            raise UnsupportedError(f"{path} was written by a newer kneron_mdl; upgrade to read it")
        if content["model"] != self.model:
            raise InputError(
                f"{path} holds the records of another model or placement; "
                "delete it, or name another records_file"
            )
        self.count = max(int(content["count"]), 0)
        ranges = {}
        for name, channels in self._channels.items() if self.count else ():
            low, high = np.array(content["ranges"][name], np.float32).reshape(2, channels)
            if not (np.isfinite([low, high]).all() and (low <= high).all()):
                raise ValueError(f"the range of {name!r} is impossible")
            ranges[name] = low, high
        self.ranges = ranges
