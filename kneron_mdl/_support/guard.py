"""The one guard for outputs: none replaces an input, another output or a read-only file.

Within `one_job()`, whatever reads a user's file calls `note_input`, and whatever will write one
calls `note_output`. A clash is refused at whichever of the two comes second.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from kneron_mdl.core.errors import InputError

PathLike = str | os.PathLike[str]

_LOOSE_FILES = ("fw_info.bin", "all_models.bin")  # naming one, or their folder, reads both


class _Ledger:
    def __init__(self) -> None:
        self.inputs: set[int] = set()
        self.outputs: dict[int, PathLike] = {}  # those that exist already
        self.destinations: set[str] = set()


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def one_job() -> Iterator[None]:
    """Keep track of inputs and outputs. A job within a job is part of it."""
    token = _ledger.set(_ledger.get() or _Ledger())
    try:
        yield
    finally:
        _ledger.reset(token)


@contextmanager
def outside_the_job() -> Iterator[None]:
    """For a user's own script, which may well rewrite a file that it has read."""
    token = _ledger.set(None)
    try:
        yield
    finally:
        _ledger.reset(token)


def file_identity(path: PathLike) -> int | None:
    """A number that all names of one regular file share, or None if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    # Some network drives number no files, and a deleted file's number is soon given to another.
    number = status.st_ino or os.path.normcase(os.path.realpath(path))
    return hash(f"{status.st_dev} {number} {status.st_mtime_ns}")  # a million cost little memory


def note_input(path: PathLike) -> None:
    """The job reads this file, so it must not replace it."""
    ledger = _ledger.get()
    if ledger and (identity := file_identity(path)):
        if identity in ledger.outputs:
            raise _clash(ledger.outputs[identity])
        ledger.inputs.add(identity)


def note_output(path: PathLike) -> None:
    """Call once for each file that the job will write. Raises before any work is lost."""
    refuse_overwrite(path)
    if (ledger := _ledger.get()) is None:
        return
    destination = os.path.normcase(os.path.realpath(path))
    if destination in ledger.destinations:
        raise InputError(f"two outputs would be written to {path}; they need different names")
    ledger.destinations.add(destination)
    if identity := file_identity(path):
        ledger.outputs[identity] = path


def refuse_overwrite(target: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise if `target` is read-only, or is an input of the job or one of `inputs`."""
    identity = file_identity(target)
    if identity is None:
        return
    ledger = _ledger.get()
    named = (file_identity(path) for source in inputs for path in read_with(source))
    if (ledger and identity in ledger.inputs) or identity in named:
        raise _clash(target)
    # The administrator may write to anything, so the file's own mode counts too.
    if not (os.stat(target).st_mode & 0o222 and os.access(target, os.W_OK)):
        raise InputError(f"{target} is read-only; make it writable, or choose another name")


def read_with(source: PathLike) -> Iterator[Path]:
    """A path that a user names, and the files of a model that are read along with it."""
    path = Path(source)
    folder = path.parent if path.name.lower() in _LOOSE_FILES else path
    yield from (path, *(folder / name for name in _LOOSE_FILES))


def _clash(target: PathLike) -> InputError:
    return InputError(f"{target} is also an input; choose another name for the output")
