"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Callable

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.cpu_ops.operators._common import (
    Array,
    Ints,
    along,
    axes_of,
    check_size,
    choose,
    ints,
)
from kneron_mdl.cpu_ops.registry import built_in

_TIE = 1e-6  # a float32 place this near to a half is meant to be one
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x.astype(np.float64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x.astype(np.float64) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"),
    *("asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


@built_in("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    transform = coordinate_transformation_mode
    choose("mode", mode, ("nearest", "linear", "cubic"))
    choose("coordinate_transformation_mode", transform, _TRANSFORMS)
    choose("nearest_mode", nearest_mode, _ROUNDINGS)
    chosen = axes_of(axes, x.ndim)
    lengths = [x.shape[axis] for axis in chosen]
    counts, factors = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    cropping = transform == "tf_crop_and_resize"
    regions = np.reshape(roi, (2, -1)).T if cropping and roi is not None else [(0, 1)] * len(chosen)
    result = x
    inside = np.ones((), bool)
    for axis, count, factor, region in zip(chosen, counts, factors, regions, strict=True):
        length = x.shape[axis]
        check_size((*result.shape[:axis], count, *result.shape[axis + 1 :]))
        if count == length and factor == 1 and not cropping:
            continue
        places = _source_places(transform, length, count, factor, *region)
        if mode == "nearest":
            nearest = _ROUNDINGS[nearest_mode](places).clip(0, length - 1)
            result = np.take(result, nearest.astype(np.intp), axis)
        else:
            width = max(1 / factor, 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            result = _interpolate(result, axis, places, width, cubic, exclude_outside)
        if cropping:
            inside = inside & along((places >= 0) & (places <= length - 1), axis, x.ndim)
    if cropping:
        result = np.where(inside, result, extrapolation_value)
    if x.dtype.kind in "iu" and result.dtype != x.dtype:
        result = np.rint(result).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return result.astype(x.dtype, copy=False)


@built_in("Resize", "Upsample")
def upsample(
    x: Array, operand: Array | None = None, *, mode: str = "nearest", scales: Ints = None
) -> Array:
    return resize(
        x,
        scales=np.asarray(scales if operand is None else operand, np.float32),
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )


def _targets(
    lengths: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> tuple[list[int], list[float]]:
    """The new length of each axis, and its scale."""
    choose("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if counts := ints(sizes):
        factors = [count / length for count, length in zip(counts, lengths, strict=True)]
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * len(lengths)
            counts = [math.floor(factors[0] * length + 0.5) for length in lengths]
    elif scales is not None and scales.size == len(lengths):
        factors = scales.reshape(-1).tolist()
        exact = np.asarray(lengths, np.float32) * scales.reshape(-1).astype(np.float32)
        counts = [math.floor(count) for count in exact.tolist()]
    else:
        raise InputError(f"it needs {len(lengths)} scales or sizes")
    if min(factors) <= 0:
        raise InputError(f"the scales {factors} are not all positive")
    return counts, factors


def _source_places(
    transform: str, length: int, count: int, factor: float, start: float, end: float
) -> Array:
    """Where each output sample lies in the input. In float32, which decides ties in runtimes."""
    index = np.arange(count, dtype=np.float32)
    scale = np.float32(factor)
    if transform == "asymmetric":
        return index / scale
    if transform == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    if transform == "align_corners":
        return index * (length - 1) / max(count - 1, 1)
    if transform == "tf_crop_and_resize":
        if count == 1:
            return index + (start + end) * (length - 1) / 2
        return start * (length - 1) + index * (end - start) * (length - 1) / (count - 1)
    if transform == "pytorch_half_pixel" and count == 1:
        return index
    places = (index + 0.5) / scale - 0.5
    if transform == "half_pixel_symmetric":
        places += length / 2 * (1 - count / (factor * length))
    return places


def _interpolate(
    x: Array, axis: int, places: Array, width: float, cubic: float | None, exclude_outside: int
) -> Array:
    """A linear or cubic filter, stretched `width` times."""
    length = x.shape[axis]
    radius = math.ceil((1 if cubic is None else 2) * width)
    check_size((len(places), 2 * radius))
    sources = np.floor(places).astype(np.intp) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(sources - places.astype(np.float64)) / width
    weights = np.maximum(1 - distances, 0) if cubic is None else _cubic_weights(distances, cubic)
    if exclude_outside:
        weights *= (sources >= 0) & (sources < length)
    weights /= weights.sum(0)
    total = np.zeros((*x.shape[:axis], len(places), *x.shape[axis + 1 :]))
    for source, weight in zip(sources.clip(0, length - 1), weights, strict=True):
        total += np.take(x, source, axis) * along(weight, axis, x.ndim)
    return total


def _cubic_weights(d: Array, a: float) -> Array:
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))
