"""Pooling in any number of dimensions."""

import functools
import math

import numpy as np

from kneron_mdl.cpu_ops.operators._common import Array, Ints, along
from kneron_mdl.cpu_ops.operators._windows import Axis, count_windows, given_axes, padded, taps
from kneron_mdl.cpu_ops.registry import built_in


def _combine(ufunc: np.ufunc, x: Array, axes: list[Axis], fill: float) -> Array:
    """Combine every window, one axis after the other."""
    x = padded(x, axes, fill)
    for number, axis in enumerate(axes):
        leading = (slice(None),) * (2 + number)
        x = functools.reduce(ufunc, [x[(*leading, axis.tap(k))] for k in range(axis.kernel)])
    return x


@built_in("MaxPool")
def max_pool(
    x: Array,
    *,
    output_count: int,
    kernel_shape: Ints,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> tuple[Array, ...]:
    axes = count_windows(given_axes(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    peaks = _combine(np.maximum, x, axes, lowest)
    if output_count == 1:
        return (peaks,)
    plane = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:], order="CF"[storage_order])  # type: ignore[call-overload]
    starts = np.arange(0, x.size, plane.size).reshape(x.shape[:2] + (1,) * plane.ndim)
    values, places = padded(x, axes, lowest), padded(starts + plane, axes, -1)
    found = np.full(peaks.shape, -1, np.int64)
    for _, tap in taps(axes):
        found = np.where((found < 0) & (values[tap] == peaks), places[tap], found)
    return peaks, found


@built_in("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Array:
    axes = count_windows(given_axes(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    means = _combine(np.add, x.astype(np.float64), axes, 0)
    for number, axis in enumerate(axes):
        counted = np.zeros(axis.count * axis.stride + axis.reach)
        if count_include_pad:
            counted[: axis.before + axis.size + axis.after] = 1
        else:
            counted[axis.before : axis.before + axis.size] = 1
        counts = np.sum([counted[axis.tap(k)] for k in range(axis.kernel)], 0)
        means = means / along(counts, 2 + number, x.ndim)
    return means.astype(x.dtype)


@built_in("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    p: int = 2,
) -> Array:
    axes = count_windows(given_axes(x, kernel_shape, strides, dilations, pads), auto_pad, ceil_mode)
    return (_combine(np.add, np.abs(x, dtype=np.float64) ** p, axes, 0) ** (1 / p)).astype(x.dtype)


@built_in("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return x.mean(tuple(range(2, x.ndim)), np.float64, keepdims=True).astype(x.dtype)


@built_in("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@built_in("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    sums = np.sum(np.abs(x, dtype=np.float64) ** p, tuple(range(2, x.ndim)), keepdims=True)
    return (sums ** (1 / p)).astype(x.dtype)
