"""The range of each tensor over the first runs, from which a model is then quantised."""

import json
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.guard import refuse_overwrite
from kneron_mdl._support.threads import per_process
from kneron_mdl.compiler.partitioning.cache import fingerprint
from kneron_mdl.compiler.partitioning.feeding import Ranges, widened
from kneron_mdl.compiler.partitioning.source import SourceModel
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.graph import Graph
from kneron_mdl.runtime.jobs import check_timeout

VERSION = 2

_KIND = "kneron_mdl records"
_MAX_FILE_BYTES = 1 << 28


class Records:
    """`count` runs are recorded so far; compilation starts at `needed`."""

    def __init__(
        self,
        source: SourceModel,
        channels: Mapping[str, int],
        needed: int,
        path: PathLike | None,
        wait: Callable[[float | None], bool],
    ) -> None:
        self.needed = needed
        self.path = None if path is None else Path(path)
        self.count = 0
        self.ranges: Ranges = {}
        self.model = fingerprint(
            source.identity()
        )  # a hash, which keeps one model's records from another
        self.names = tuple(channels)
        self._source, self._channels, self._wait = source, channels, wait
        self._lock = per_process(threading.Lock)
        if self.path is not None and self.path.exists():
            self._load(self.path)

    def suit(self, source: SourceModel, channels: Mapping[str, int]) -> bool:
        """Whether these are the records that `source` needs, as they are after most resizes."""
        return channels == self._channels and fingerprint(source.identity()) == self.model

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for a compilation that is under way. True once the session has switched to it."""
        return self._wait(check_timeout(timeout))

    def save(self, path: PathLike | None = None) -> None:
        """Write the records to `path`, or to the session's `records_file`."""
        target = self.path if path is None else path
        if target is None:
            raise InputError("give a path, or open the session with a records_file")
        if model := self._source.path:
            refuse_overwrite(target, [model, *(self._source.weight_files or ())])
        with self._lock():
            ranges = {name: [end.tolist() for end in ends] for name, ends in self.ranges.items()}
            head = {"kind": _KIND, "version": VERSION, "model": self.model, "count": self.count}
        write_atomically(target, json.dumps({**head, "ranges": ranges}).encode())

    def delete(self) -> None:
        """Forget the records and remove their file. A model that is compiled stays so."""
        with self._lock():
            self.count, self.ranges = 0, {}
        try:
            if self.path is not None:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"cannot remove {self.path}: {error.strerror}") from error

    def add(self, values: Mapping[str, np.ndarray]) -> None:
        """Take in one run, unless it overflowed."""
        with self._lock():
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
        if not self._is_of_this_model(content):
            raise InputError(
                f"{path} holds the records of another model; "
                "delete it, or name another records_file"
            )
        self.count = max(int(content["count"]), 0)
        # Another placement or version may have recorded other values than are needed now.
        known = {name: n for name, n in self._channels.items() if name in content["ranges"]}
        if self.count and not known:
            raise ValueError("it has none of the model's ranges")
        ranges = {}
        for name, channels in known.items() if self.count else ():
            low, high = np.array(content["ranges"][name], np.float32).reshape(2, channels)
            if not (np.isfinite([low, high]).all() and (low <= high).all()):
                raise ValueError(f"the range of {name!r} is impossible")
            ranges[name] = low, high
        self.ranges = ranges

    def _is_of_this_model(self, content: Any) -> bool:
        if content["version"] > 1:
            return content["model"] == self.model
        # Version 1 also hashed the recorded channels, and a graph's classes as they were then.
        parts = list(self._source.content())
        channels = {name: len(low) for name, (low, _) in content["ranges"].items()}
        if isinstance(parts[0], Graph) or not channels:
            return True
        return content["model"] == fingerprint([*parts, channels])
