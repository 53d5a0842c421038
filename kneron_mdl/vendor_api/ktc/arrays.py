"""A script's arrays: the toolchain's helpers for them, and fitting them to a model's inputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.data.arrays import fits, same_but_for_ones
from kneron_mdl.graph import Value


class Fitted(NamedTuple):
    """An array in the shape of its input."""

    array: np.ndarray
    was_channels_last: bool = False  # as toolchains before 0.21 took every picture


class _NoRadix(InputError, ValueError):
    """Is caught both as ours and as the error that the vendor documents."""


def get_radix(inputs: Sequence[Any]) -> int:
    """The largest radix at which eight bits hold all of these arrays."""
    peak = float(np.max([np.abs(np.asarray(x, np.float64)).max() for x in inputs], initial=0))
    if not 0 < peak < math.inf:
        raise _NoRadix(f"the inputs reach {peak}, so they have no radix")
    return math.floor(math.log2(128 / peak))


def convert_channel_last_to_first(image: Any) -> np.ndarray:
    """(H, W, C) or (N, H, W, C) as (N, C, H, W)."""
    x = np.asarray(image)
    if x.ndim not in (3, 4):
        raise InputError(f"expected (H, W, C) or (N, H, W, C), not the shape {x.shape}")
    return (x if x.ndim == 4 else x[None]).transpose(0, 3, 1, 2)


def as_input(given: Any, wanted: Value, name: str) -> Fitted:
    """The data for an input whose open sizes are -1. Axes of size 1 may be missing or spare."""
    try:
        x = np.asarray(given, wanted.dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"the data for {name!r} is not an array of numbers: {error}") from error
    shape = wanted.shape
    batched = x[None] if x.ndim == len(shape) - 1 else x
    if fits(batched.shape, shape):
        return Fitted(batched)
    if batched.ndim == 4 and fits((planes := batched.transpose(0, 3, 1, 2)).shape, shape):
        return Fitted(np.ascontiguousarray(planes), was_channels_last=True)
    # The compiler cuts a long vector up into a picture.
    is_vector = x.size == max(x.shape, default=1) == math.prod(shape)
    if -1 not in shape and (is_vector or same_but_for_ones(x.shape, shape)):
        return Fitted(x.reshape(shape))
    raise InputError(f"the input {name!r} has the shape {tuple(shape)}, but its data has {x.shape}")
