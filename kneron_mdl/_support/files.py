"""Writing files so that nothing is lost."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kneron_mdl._support.guard import PathLike as PathLike
from kneron_mdl._support.guard import refuse_overwrite as refuse_overwrite
from kneron_mdl.core.errors import InputError

_MAX_NAME_BYTES = 255


@contextmanager
def atomic_writer(target: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `target` only once the block has ended without an error."""
    refuse_overwrite(target, inputs)
    path = Path(os.path.realpath(target))
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"cannot write {target}: it exists and is not a regular file")
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(OSError):  # a new file, or a file system without modes
            partial.chmod(stat.S_IMODE(path.stat().st_mode))
        refuse_overwrite(target)  # the block may have read it
        os.replace(partial, path)
    except OSError as error:
        if error.filename and Path(error.filename) not in (partial, *path.parents):
            raise  # about some other file
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_atomically(
    target: PathLike, data: bytes | bytearray | memoryview, inputs: Iterable[PathLike] = ()
) -> None:
    """Write a whole file, or leave what was there."""
    with atomic_writer(target, inputs) as stream:
        stream.write(data)


def fitting_name(stem: str, suffix: str = "") -> str:
    """`stem + suffix`, or a shorter name that stands for it if a file system would refuse it."""
    whole = (stem + suffix).encode(errors="backslashreplace")
    if len(whole) <= _MAX_NAME_BYTES:
        return stem + suffix
    import hashlib  # loading OpenSSL would delay every command

    start = stem[:50]  # a character takes four bytes at most
    return f"{start}-{hashlib.sha256(whole).hexdigest()[:16]}{suffix}"
