"""Builds kept in a folder, each in one file that is named by all that decided it."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kneron_mdl import __version__, cpu_ops, graph, parser
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl.compiler.partitioning import archive
from kneron_mdl.compiler.partitioning.build import Build, SourceTensor, Stage, StageLayer
from kneron_mdl.compiler.support import HostOperator
from kneron_mdl.core.errors import Error, FormatError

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


def cached(folder: PathLike, decided_by: Iterable[Any], make: Callable[[], Build]) -> Build:
    """The build from `folder`, or else a new one, which is kept there.

    An entry is replaced whole, so processes need no lock: a reader sees all of it or none.
    """
    key = fingerprint(itertools.chain([__version__, archive.VERSION, _FIELDS], decided_by))
    path = Path(folder) / f"{key}.kmcache"
    try:
        if path.is_file():
            stored = archive.loads(path.read_bytes(), _CLASSES)
            if isinstance(stored, dict) and isinstance(stored.get(key), Build):
                return stored[key]
            raise FormatError("it holds another build")
    except (FormatError, OSError) as error:
        warn(f"the cache entry {path} is damaged ({error}), so it is built again")
    build = make()
    try:
        write_atomically(path, archive.dumps({key: build}))
    except (Error, OSError) as error:
        warn(f"the compiled model is not cached: {error}")
    return build
