"""Builds kept in a folder, each in one file that is named by all that decided it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kneron_mdl import __version__, graph
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl.compiler.support import HostOperator
from kneron_mdl.core.errors import Error, FormatError
from kneron_mdl.runtime.source import archive
from kneron_mdl.runtime.source.build import Build, Stage, Step
from kneron_mdl.runtime.tensor_info import TensorInfo

_CLASSES = (
    *(Build, Stage, Step, TensorInfo, HostOperator),
    *(each for each in vars(graph).values() if hasattr(each, "__dataclass_fields__")),
)


def fingerprint(parts: Iterable[Any]) -> str:
    """A hash of plain data, graphs and arrays."""
    digest = hashlib.blake2b(digest_size=32)
    for part in parts:
        content, chunks = archive.flatten(part)
        digest.update(json.dumps(content).encode())
        for chunk in chunks:
            digest.update(chunk)
    return digest.hexdigest()


class Entry:
    """Is replaced whole, so that processes need no lock: a reader sees all of an entry or none."""

    def __init__(self, folder: PathLike, parts: Iterable[Any]) -> None:
        self._key = fingerprint([__version__, archive.VERSION, *parts])
        self._path = Path(folder) / f"{self._key}.kmcache"

    def read(self) -> Build | None:
        try:
            if not self._path.is_file():
                return None
            stored = archive.loads(self._path.read_bytes(), _CLASSES)
            if not isinstance(stored, dict) or not isinstance(stored.get(self._key), Build):
                raise FormatError("it holds another build")
        except (FormatError, OSError) as error:
            warn(f"the cache entry {self._path} is damaged ({error}), so it is built again")
            return None
        return stored[self._key]

    def write(self, build: Build) -> None:
        try:
            write_atomically(self._path, archive.dumps({self._key: build}))
        except (Error, OSError) as error:
            warn(f"the compiled model is not cached: {error}")
