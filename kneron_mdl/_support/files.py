"""Writing files so that nothing is lost."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kneron_mdl.core.errors import InputError

PathLike = str | os.PathLike[str]
_LOOSE_FILES = ("fw_info.bin", "all_models.bin")  # naming one, or their folder, reads both


def refuse_overwrite(target: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `target` is one of `inputs`, under any name, or is read together with one."""
    if not os.path.exists(target):
        return
    for source in map(Path, inputs):
        folder = source.parent if source.name.lower() in _LOOSE_FILES else source
        for path in (source, *(folder / name for name in _LOOSE_FILES)):
            if os.path.exists(path) and os.path.samefile(target, path):
                raise InputError(f"{target} is also an input; choose another name for the output")


@contextmanager
def atomic_writer(target: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `target` only once the block has ended without an error."""
    refuse_overwrite(target, inputs)
    path = Path(os.path.realpath(target))
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {target}: it exists and is not a regular file")
    partial = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        stream = partial.open("xb")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from error
    try:
        with stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(
    target: PathLike, data: bytes | bytearray | memoryview, inputs: Iterable[PathLike] = ()
) -> None:
    with atomic_writer(target, inputs) as stream:
        stream.write(data)
