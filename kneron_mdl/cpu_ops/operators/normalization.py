"""Softmax and the normalisations. Sums are taken in float64."""

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.cpu_ops.operators._common import Array, Ints, along, axes_of, axis_of
from kneron_mdl.cpu_ops.registry import built_in


def _below_peak(x: Array, axis: int) -> Array:
    return (x - x.max(axis, keepdims=True)).astype(np.float64)


@built_in("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    powers = np.exp(_below_peak(x, axis))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)


@built_in("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = _below_peak(x, axis)
    return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))).astype(x.dtype)


@built_in("Hardmax", since=13)
def hardmax(x: Array, *, axis: int = -1) -> Array:
    result = np.zeros_like(x)
    np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _on_matrix(routine: Callable[..., Array], x: Array, *, axis: int = 1) -> Array:
    """Before opset 13, all axes from `axis` on count as one."""
    rows = math.prod(x.shape[: axis_of(axis, x.ndim)])
    return routine(x.reshape(rows, -1)).reshape(x.shape)


built_in("Softmax")(functools.partial(_on_matrix, softmax))
built_in("LogSoftmax")(functools.partial(_on_matrix, log_softmax))
built_in("Hardmax")(functools.partial(_on_matrix, hardmax))


def _standardize(x: Array, axes: Iterable[int], epsilon: float) -> tuple[Array, Array, Array]:
    """The standardised values, the mean, and one over the deviation."""
    axes = tuple(axes)
    mean = x.mean(axes, np.float64, keepdims=True)
    centred = x - mean
    inverse = 1 / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)
    return centred * inverse, mean, inverse


def _per_channel(x: Array, scale: Array, bias: Array) -> Array:
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return x * scale.reshape(shape) + bias.reshape(shape)


@built_in("BatchNormalization")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> Array:
    if training_mode:
        raise UnsupportedError("training mode is not supported")
    centred = x - along(mean, 1, x.ndim)
    gain = scale.reshape(-1) / np.sqrt(variance.reshape(-1) + epsilon)
    return _per_channel(centred, gain, bias).astype(x.dtype)


@built_in("InstanceNormalization")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _per_channel(_standardize(x, range(2, x.ndim), epsilon)[0], scale, bias).astype(x.dtype)


@built_in("GroupNormalization")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    values = _standardize(x.reshape(len(x), num_groups, -1), [2], epsilon)[0].reshape(x.shape)
    repeats = x.shape[1] // scale.size  # opset 18 has one entry a group, later ones one a channel
    return _per_channel(values, scale.repeat(repeats), bias.repeat(repeats)).astype(x.dtype)


@built_in("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    values, mean, inverse = _standardize(x, range(axis_of(axis, x.ndim), x.ndim), epsilon)
    values *= scale
    if bias is not None:
        values += bias
    return values.astype(x.dtype), mean.astype(np.float32), inverse.astype(np.float32)


@built_in("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Array, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    chosen = tuple(axes_of(axes, x.ndim))
    centred = x - x.mean(chosen, np.float64, keepdims=True)
    deviation = np.sqrt(np.square(centred).mean(chosen, keepdims=True))
    return (centred / (deviation + epsilon)).astype(x.dtype)


@built_in("LpNormalization")
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    if p not in (1, 2):
        raise UnsupportedError(f"p is {p}, but only 1 and 2 are defined")
    norm = np.linalg.norm(x.astype(np.float64), p, axis, keepdims=True)
    return np.where(norm == 0, 0, x / norm).astype(x.dtype)


@built_in("LRN")
def local_response_normalization(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size < 1:
        raise InputError(f"size is {size}, but must be positive")
    squares = np.square(x, dtype=np.float64)
    sums = np.empty_like(squares)
    for channel in range(x.shape[1]):
        first = max(channel - (size - 1) // 2, 0)
        sums[:, channel] = squares[:, first : channel + size // 2 + 1].sum(1)
    return (x / (bias + alpha / size * sums) ** beta).astype(x.dtype)
