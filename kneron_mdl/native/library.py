"""Finding and loading the C library, and choosing an instruction set."""

import ctypes
import functools
import itertools
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p
from importlib.machinery import EXTENSION_SUFFIXES
from typing import NamedTuple

from kneron_mdl.core.errors import UnsupportedError

INTERFACE = 5  # KM_INTERFACE in src/plan.h
STEM = os.path.join(os.path.dirname(__file__), "_kernels")
CHOICE_VARIABLE = "KNERON_MDL_INSTRUCTION_SET"


class KernelSet(NamedTuple):
    """One build of the kernels."""

    name: str
    lanes: int  # int32 values in a vector
    tile_pixels: int  # a convolution makes this many pixels at a time
    unsigned_bytes: bool  # byte products take an unsigned input
    saturating_bytes: bool  # and saturate in pairs
    address: int = 0


class KernelRecord(ctypes.Structure):
    """The start of `km_kernels`."""

    _fields_ = (
        ("name", c_char_p),
        ("lanes", c_int),
        ("tile_pixels", c_int),
        ("unsigned_bytes", c_int),
        ("saturating_bytes", c_int),
    )

    def described(self) -> KernelSet:
        products = bool(self.unsigned_bytes), bool(self.saturating_bytes)
        address = ctypes.addressof(self)
        return KernelSet(self.name.decode(), self.lanes, self.tile_pixels, *products, address)


_SIGNATURES = {
    "km_instruction_set": (POINTER(KernelRecord), c_int),
    "km_pool_open": (c_void_p, c_int, c_int64),
    "km_pool_close": (None, c_void_p),
    "km_run": (None, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_void_p),
    "km_pack": (c_int64, c_void_p),
    "km_resize": (c_int, c_void_p),
    "km_quantize": (c_int, *[c_void_p] * 3, c_int64, c_int64, c_void_p, c_int64, c_int),
}


@functools.cache
def functions() -> ctypes.CDLL:
    """The library. Every call into it releases the GIL."""
    paths = [STEM + suffix for suffix in EXTENSION_SUFFIXES if os.path.exists(STEM + suffix)]
    if not paths:
        raise UnsupportedError("the C library was not built; install again with a C compiler")
    try:
        library = ctypes.CDLL(paths[0])
        interface = library.km_interface()
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"the C library does not load ({error}); install again") from error
    if interface != INTERFACE:
        raise UnsupportedError("the C library is from another version; install again")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def instruction_sets() -> dict[str, KernelSet]:
    """Those that this processor runs, fastest first."""
    pointers = itertools.takewhile(bool, map(functions().km_instruction_set, itertools.count()))
    found = (pointer.contents.described() for pointer in pointers)
    return {kernels.name: kernels for kernels in found}


def instruction_set() -> KernelSet:
    """The one in use. Raises `UnsupportedError`, with the reason, when there is none."""
    wanted = os.environ.get(CHOICE_VARIABLE, "").strip().lower()
    if wanted == "none":
        raise UnsupportedError(f"{CHOICE_VARIABLE}=none switches the C library off")
    usable = instruction_sets()
    if wanted and wanted not in usable:
        raise UnsupportedError(
            f"{CHOICE_VARIABLE} is {wanted!r}, but this processor runs {', '.join(usable)}"
        )
    return usable[wanted or next(iter(usable))]


def available() -> bool:
    """Whether the C kernels can be used."""
    try:
        instruction_set()
    except UnsupportedError:
        return False
    return True
