"""Reading and writing .npy files, without pickle and without trusting their headers."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from kneron_mdl._support.files import PathLike, atomic_writer
from kneron_mdl._support.guard import note_input
from kneron_mdl.core.errors import FormatError, InputError

NPY_MAGIC = b"\x93NUMPY"


def looks_channels_last(shape: Sequence[int]) -> bool:
    """Whether sizes alone suggest NHWC, for when no model tells. An open size is -1."""
    if len(shape) != 4 or shape[3] < 0:
        return False
    return shape[1] < 0 or shape[3] <= 4 < shape[1]  # channels are few, and never open


def channels_last_hint(found: Sequence[int], wanted: Sequence[int]) -> str:
    """The end of a message about an array's shape, if a transposition would mend it."""
    is_nhwc = len(wanted) == 4 and tuple(found[-3:]) == (*wanted[2:], wanted[1])
    return "; it seems to be NHWC, so transpose it to NCHW" if is_nhwc else ""


def read_array(path: PathLike) -> np.ndarray:
    """The numbers in a .npy file, mapped read-only so that a large file costs no memory."""
    note_input(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file")
    try:
        with open(path, "rb") as stream:
            start = stream.read(len(NPY_MAGIC))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if start != NPY_MAGIC:
        hint = "; save one array with numpy.save" if start.startswith(b"PK") else ""
        raise FormatError(f"{path} is not a .npy file{hint}")
    try:
        with np.errstate(over="ignore"):
            array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # the header is a Python literal, which fails in many ways
        raise FormatError(
            f"{path} is damaged, cut short or holds Python objects ({error})"
        ) from error
    if array.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {array.dtype}, but floats or integers are needed")
    return np.asarray(array)


def write_array(path: PathLike, array: np.ndarray, inputs: Iterable[PathLike] = ()) -> None:
    """Save a .npy file atomically, never over one of `inputs`."""
    with atomic_writer(path, inputs) as stream:
        np.save(stream, array, allow_pickle=False)


def same_but_for_ones(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are equal once their axes of size 1 are left out."""
    return [size for size in first if size != 1] == [size for size in second if size != 1]


def fits(shape: Sequence[int], declared: Sequence[int]) -> bool:
    """Whether `shape` is one that `declared` allows, in which an open size is negative."""
    return len(shape) == len(declared) and all(
        size == wanted or wanted < 0 for size, wanted in zip(shape, declared, strict=True)
    )
