"""Checks and conversions that the operators share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from kneron_mdl.core.errors import InputError, UnsupportedError

Array = np.ndarray
Ints = Any  # an attribute or an operand that holds whole numbers, or None

MAX_ELEMENTS = 1 << 28


def check_size(shape: Iterable[int]) -> None:
    """Refuse a result that only a damaged model would ask for, before it is allocated."""
    sizes = tuple(int(size) for size in shape)
    if math.prod(max(size, 1) for size in sizes) > MAX_ELEMENTS:
        raise UnsupportedError(f"a result of shape {sizes} exceeds {MAX_ELEMENTS} elements")


def check_broadcast(*arrays: Array) -> None:
    check_size(np.broadcast_shapes(*(np.shape(array) for array in arrays)))


def indices(values: Array) -> Array:
    """As int64. A knot's indices may arrive as floats, from a fixed-point tensor."""
    values = np.asarray(values)
    return (np.rint(values) if values.dtype.kind == "f" else values).astype(np.int64)


def ints(values: Ints) -> list[int]:
    return [] if values is None else indices(values).reshape(-1).tolist()


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Ints, rank: int) -> list[int]:
    """The given axes counted from 0, or all of them if none is given."""
    return [axis_of(axis, rank) for axis in ints(axes)] or list(range(rank))


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return values.reshape([-1 if k == axis else 1 for k in range(rank)])


def choose(name: str, value: str, known: Iterable[str]) -> None:
    if value not in known:
        raise UnsupportedError(f"{name} {value!r} is not supported")
