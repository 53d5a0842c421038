"""Bringing a file's bytes into memory."""

import mmap
import stat
from contextlib import suppress
from pathlib import Path

from kneron_mdl._support.guard import note_input
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.parser.recognise import recognise

MAX_FILE_BYTES = 2**31 - 1
_LARGE_FILE_BYTES = 2**24


def read_file(path: Path, recognised: bool = False) -> memoryview:
    """A file's bytes. With `recognised`, a large file of another kind is refused unread."""
    note_input(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"cannot read {path}: it is not a regular file")
        if recognised and status.st_size > _LARGE_FILE_BYTES:
            with path.open("rb") as stream:
                recognise(memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)))
        if status.st_size > MAX_FILE_BYTES:
            raise FormatError(f"{path.name} has {status.st_size} bytes; the limit is 2 GiB")
        if status.st_size > _LARGE_FILE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
            return _read_into_huge_pages(path, status.st_size)
        return memoryview(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot read {str(path)!r}: {error}") from error


def _read_into_huge_pages(path: Path, size: int) -> memoryview:
    """Faulting in ordinary pages would take longer than reading and checking the file.

    Mapping the file itself would crash a session whose file is rewritten while it runs.
    """
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    with path.open("rb") as stream:
        return memoryview(memory)[: stream.readinto(memory)].toreadonly()
