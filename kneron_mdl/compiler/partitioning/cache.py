"""Builds kept in a folder, each in one file that is named by all that decided it."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kneron_mdl import __version__, cpu_ops, graph, parser
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.partitioning import archive
from kneron_mdl.compiler.partitioning.build import Build, SourceTensor, Stage, StageLayer
from kneron_mdl.compiler.partitioning.feeding import CalibrationFeed
from kneron_mdl.compiler.partitioning.ranges import Ranges
from kneron_mdl.compiler.partitioning.source import SourceModel, custom_operators
from kneron_mdl.compiler.support import HostOperator
from kneron_mdl.core.errors import Error, FormatError

if TYPE_CHECKING:
    from kneron_mdl.compiler.partitioning.building import RegionCompiler

_CLASSES = (
    *(Build, Stage, StageLayer, SourceTensor, HostOperator),
    *(cpu_ops.KnotRoutine, parser.Knot, parser.Tensor),
    *(each for each in vars(graph).values() if hasattr(each, "__dataclass_fields__")),
)
# In every key, so that an entry whose classes have changed since is never read.
_FIELDS = sorted((each.__name__, *getattr(each, "__dataclass_fields__", ())) for each in _CLASSES)


def fingerprint(parts: Iterable[Any]) -> str:
    """A hash of plain data, graphs and arrays."""
    digest = hashlib.blake2b(digest_size=32)
    for part in parts:
        content, chunks = archive.flatten(part)
        digest.update(json.dumps(content).encode())
        for chunk in chunks:
            digest.update(chunk)
    return digest.hexdigest()


class CachingCompiler:
    """A `RegionCompiler` that is needed, and imported, only for builds that `folder` lacks."""

    def __init__(
        self,
        model: SourceModel,
        data: CalibrationFeed | Ranges | None,
        threads: int | None,
        progress: Progress,
        folder: PathLike | None,
        token: str | bytes | None,
    ) -> None:
        self._model, self._data, self._threads, self._progress = model, data, threads, progress
        self._folder, self._token = folder, token

    def build(self, unavailable: Mapping[str, str]) -> Build:
        """`unavailable` gives the reason for each device that has failed."""
        if self._folder is None:
            return self._compiler.build(unavailable)
        entry = _Entry(self._folder, self._key(unavailable))
        if (build := entry.read()) is None:
            entry.write(build := self._compiler.build(unavailable))
        return build

    @cached_property
    def _compiler(self) -> "RegionCompiler":
        from kneron_mdl.compiler.partitioning.building import RegionCompiler

        return RegionCompiler(self._model, self._data, self._threads, self._progress)

    def _key(self, unavailable: Mapping[str, str]) -> Iterator[Any]:
        model, data = self._model, self._data
        yield self._token, model.options, model.shapes, custom_operators(), unavailable
        yield from model.content()
        yield from data.content() if isinstance(data, CalibrationFeed) else [data]


class _Entry:
    """Is replaced whole, so that processes need no lock: a reader sees all of an entry or none."""

    def __init__(self, folder: PathLike, parts: Iterable[Any]) -> None:
        self._key = fingerprint([__version__, archive.VERSION, _FIELDS, *parts])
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
