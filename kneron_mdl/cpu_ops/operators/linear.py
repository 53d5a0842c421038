"""Matrix products and convolutions."""

from dataclasses import replace

import numpy as np

from kneron_mdl.cpu_ops.operators._common import Array, Ints, along, check_size, choose, ints
from kneron_mdl.cpu_ops.operators._windows import (
    AUTO_PADS,
    count_windows,
    given_axes,
    padded,
    split_padding,
    taps,
)
from kneron_mdl.cpu_ops.registry import built_in


@built_in("MatMul")
def matmul(a: Array, b: Array) -> Array:
    if a.ndim > 1 and b.ndim > 1:
        check_size((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    return a @ b


@built_in("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Array:
    a = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    product = alpha * matmul(a, b.T if transB else b)
    if c is not None and beta:
        product += beta * c
    return product.astype(a.dtype, copy=False)


@built_in("Conv")
def conv(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> Array:
    axes = count_windows(given_axes(x, weights.shape[2:], strides, dilations, pads), auto_pad)
    shape = (len(x), len(weights), *(axis.count for axis in axes))
    check_size(shape)
    source = padded(x, axes, 0)
    result = np.zeros(shape, x.dtype)
    for position, tap in taps(axes):
        matrices = _tap_matrices(weights, position, group)
        result += _grouped_product(matrices, source[tap])
    return result if bias is None else result + along(bias, 1, x.ndim)


@built_in("ConvTranspose")
def conv_transpose(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Array:
    choose("auto_pad", auto_pad, AUTO_PADS)
    given = given_axes(x, weights.shape[2:], strides, dilations, pads)
    axes = [replace(axis, count=axis.size) for axis in given]
    extras = ints(output_padding) or [0] * len(axes)
    wanted = ints(output_shape)[-len(axes) :] or [axis.size * axis.stride for axis in axes]
    sizes, kept = [], [slice(None)] * 2
    for axis, extra, size in zip(axes, extras, wanted, strict=True):
        full = (axis.size - 1) * axis.stride + axis.reach + extra
        before, after = axis.before, axis.after
        if ints(output_shape) or auto_pad.startswith("SAME"):
            full = max(full, size)
            before, after = split_padding(full - size, auto_pad)
        sizes.append(full)
        kept.append(slice(before, full - after))
    shape = (len(x), weights.shape[1] * group, *sizes)
    check_size(shape)
    result = np.zeros(shape, np.result_type(x, weights))
    for position, tap in taps(axes):
        matrices = _tap_matrices(weights, position, group)
        result[tap] += _grouped_product(matrices.swapaxes(1, 2), x)
    result = result[tuple(kept)].astype(x.dtype, copy=False)
    return result if bias is None else result + along(bias, 1, x.ndim)


def _tap_matrices(weights: Array, position: tuple[int, ...], groups: int) -> Array:
    """The weights at one position of the kernel, as one matrix for each group."""
    return np.moveaxis(weights, (0, 1), (-2, -1))[position].reshape(groups, -1, weights.shape[1])


def _grouped_product(matrices: Array, x: Array) -> Array:
    """Apply (groups, out, in) matrices to the channels of `x`."""
    groups, outputs, inputs = matrices.shape
    columns = x.reshape(len(x), groups, x.shape[1] // groups, -1)
    if inputs == columns.shape[2] == 1:
        product = matrices * columns
    else:
        product = np.ascontiguousarray(matrices) @ columns
    return product.reshape(len(x), groups * outputs, *x.shape[2:])
