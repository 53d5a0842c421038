"""Real values to and from the integers that a chip stores."""

from functools import lru_cache
from typing import Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl import native
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.dram_formats.layouts import find_layout
from kneron_mdl.parser.model import Tensor

Ties = Literal["even", "away"]

_CHUNK = 1 << 16  # elements that stay in the cache through all steps of quantisation


class Scaled(Protocol):
    """Anything in fixed point: a model's tensor, a graph's value, a session's input or output."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def scale(self) -> tuple[float, ...]: ...
    @property
    def radix(self) -> tuple[int, ...]: ...


POOR_SNR = 10.0  # decibels; under two bits of an output are left


def stored_dtype(tensor: Tensor) -> np.dtype:
    """The type of the tensor's stored values: int8, int16, or float32 for RAW_FLOAT."""
    return np.dtype(find_layout(tensor.layout).dtype[-2:])


def factor(tensor: Scaled) -> np.ndarray:
    """`scale * 2**radix` in float32, shaped to broadcast over the tensor."""
    axis = getattr(tensor, "quantized_axis", 1)
    return _factor(tuple(tensor.radix), tuple(tensor.scale), tuple(tensor.shape), axis)


def step_size(tensor: Tensor) -> float:
    """The largest gap between two real values that the tensor can hold side by side."""
    return 0.0 if tensor.layout == "RAW_FLOAT" else float(1 / np.abs(factor(tensor)).min())


def quantize(x: ArrayLike, tensor: Tensor, ties: Ties = "even") -> np.ndarray:
    """Round and saturate real values, in float32 as the vendor's host code does.

    `x` has the tensor's shape, or is a batch of such arrays. NaN is refused.
    """
    if ties not in ("even", "away"):
        raise InputError(f"ties must be 'even' or 'away', not {ties!r}")
    real = _as_float32(x, tensor)
    dtype = stored_dtype(tensor)
    if dtype.kind == "f":
        _refuse_nan(real, tensor)
        return real
    factors = _factor_for(real, tensor)
    if dtype.itemsize == 1 and native.available():
        quick = native.quantize(real, factors, real.ndim - factors.ndim, ties == "away")
        if quick is not None:  # a NaN is reported below
            return quick
    stored = np.empty(real.shape, dtype)
    with np.errstate(over="ignore"):
        if factors.size > 1:
            _round_into(stored, real * factors, ties, tensor)
        else:
            source, target = real.reshape(-1), stored.reshape(-1)
            for start in range(0, source.size, _CHUNK):
                part = slice(start, start + _CHUNK)
                _round_into(target[part], source[part] * factors, ties, tensor)
    if find_layout(tensor.layout).split:
        stored &= ~1
    return stored


def dequantize(q: ArrayLike, tensor: Tensor) -> np.ndarray:
    """The float32 values that stored integers stand for."""
    return scale_down(np.asarray(q).astype(np.float32, order="C"), tensor)


def scale_down(real: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Dequantise, in place, stored values that are float32 already."""
    if tensor.layout != "RAW_FLOAT":
        # Multiplying by the reciprocal would change the last bit.
        real /= _factor_for(real, tensor)
    return real


def as_stored(q: ArrayLike, tensor: Tensor) -> np.ndarray:
    """`q` in the tensor's stored type. Values that the type cannot hold are refused."""
    array, dtype = np.asarray(q), stored_dtype(tensor)
    if array.dtype == dtype:
        return array
    if dtype.kind == "f":
        return _as_float32(array, tensor)
    if array.dtype.kind not in "iu":
        raise InputError(f"{describe(tensor)} stores integers, but the array holds {array.dtype}")
    limits = np.iinfo(dtype)
    if array.size and (array.min() < limits.min or array.max() > limits.max):
        raise InputError(
            f"{describe(tensor)} stores {dtype} ({limits.min} to {limits.max}), "
            f"but the array holds values from {array.min()} to {array.max()}"
        )
    return array.astype(dtype)


def describe(tensor: Tensor) -> str:
    return f"tensor {tensor.name!r}" if tensor.name else "the tensor"


@lru_cache(maxsize=256)
def _factor(
    radix: tuple[int, ...], scale: tuple[float, ...], shape: tuple[int, ...], axis: int
) -> np.ndarray:
    count = max(len(radix), len(scale))
    channels = shape[axis] if -len(shape) <= axis < len(shape) else 1
    if not {len(radix), len(scale)} <= {1, channels}:
        raise FormatError(
            f"{len(radix)} radixes and {len(scale)} scales do not suit axis {axis} "
            f"of the shape {shape}"
        )
    exponents = np.array([max(-400, min(value, 400)) for value in radix], np.int32)
    with np.errstate(all="ignore"):
        factors = np.ldexp(np.array(scale, np.float32), exponents)
    if not (np.isfinite(factors) & (factors != 0)).all():
        raise FormatError("a tensor's scale * 2**radix is zero, infinite or not a number")
    later_axes = len(shape) - axis % len(shape) - 1 if count > 1 else 0
    factors = factors.reshape((count,) + (1,) * later_axes if count > 1 else ())
    factors.flags.writeable = False
    return factors


def _factor_for(array: np.ndarray, tensor: Tensor) -> np.ndarray:
    factors = factor(tensor)
    if factors.ndim and (array.ndim < factors.ndim or array.shape[-factors.ndim] != len(factors)):
        raise InputError(
            f"{describe(tensor)} has the shape {tensor.shape}, but the array has {array.shape}"
        )
    return factors


def _as_float32(x: ArrayLike, tensor: Tensor) -> np.ndarray:
    array = np.asarray(x)
    if array.dtype == np.float32:
        return np.asarray(array, order="C")
    if array.dtype.kind not in "fiu":
        raise InputError(f"{describe(tensor)} takes real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="C")


def _refuse_nan(real: np.ndarray, tensor: Tensor) -> None:
    if np.isnan(real.min(initial=0)):
        raise InputError(f"the values for {describe(tensor)} contain NaN")


def _round_into(stored: np.ndarray, scaled: np.ndarray, ties: Ties, tensor: Tensor) -> None:
    _refuse_nan(scaled, tensor)
    limit = 1 << (8 * stored.itemsize - 1)
    np.clip(scaled, -limit, limit - 1, out=scaled)
    if ties == "even":
        stored[...] = np.rint(scaled, out=scaled)
    else:
        # In float32, adding a half would round the value just below a tie up to it.
        stored[...] = np.trunc(scaled.astype(np.float64) + np.copysign(0.5, scaled))
