"""Operators that rearrange, join, cut or make tensors."""

import math

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.cpu_ops.operators._common import (
    Array,
    Ints,
    axes_of,
    axis_of,
    check_size,
    choose,
    ints,
)
from kneron_mdl.cpu_ops.registry import built_in


@built_in("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = ints(shape)
    if not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@built_in("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


# Later opsets turned several attributes into operands; these routines take either.
@built_in("Squeeze")
def squeeze(x: Array, operand: Ints = None, *, axes: Ints = None) -> Array:
    return np.squeeze(x, tuple(ints(operand) or ints(axes)) or None)


@built_in("Unsqueeze")
def unsqueeze(x: Array, operand: Ints = None, *, axes: Ints = None) -> Array:
    return np.expand_dims(x, tuple(ints(operand) or ints(axes)))


@built_in("Transpose")
def transpose(x: Array, *, perm: Ints = None) -> Array:
    return x.transpose(ints(perm) or None)


@built_in("Expand")
def expand(x: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(x.shape, tuple(ints(shape)))
    check_size(sizes)
    return np.broadcast_to(x, sizes).copy()


@built_in("Tile")
def tile(x: Array, repeats: Array) -> Array:
    check_size(size * count for size, count in zip(x.shape, ints(repeats), strict=True))
    return np.tile(x, ints(repeats))


@built_in("Concat")
def concat(*operands: Array, axis: int = 1) -> Array:
    return np.concatenate(operands, axis)


@built_in("Split")
def split_tensor(
    x: Array,
    operand: Ints = None,
    *,
    output_count: int,
    axis: int = 0,
    split: Ints = None,
    num_outputs: int | None = None,
) -> list[Array]:
    length = x.shape[axis]
    sizes = ints(operand) or ints(split)
    if not sizes:
        piece = -(-length // output_count)
        return np.split(x, [piece * k for k in range(1, output_count)], axis)
    if sum(sizes) != length or min(sizes) < 0:
        raise InputError(f"pieces of {sizes} do not make up an axis of {length}")
    return np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis)


@built_in("Slice", since=10)
def slice_tensor(
    x: Array, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None
) -> Array:
    count = len(ints(starts))
    chosen = axes_of(ints(axes) or range(count), x.ndim)
    cuts = [slice(None)] * x.ndim
    for axis, start, end, step in zip(
        chosen, ints(starts), ints(ends), ints(steps) or [1] * count, strict=True
    ):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(cuts)]


@built_in("Slice")
def slice_by_attributes(x: Array, *, starts: Ints, ends: Ints, axes: Ints = None) -> Array:
    return slice_tensor(x, starts, ends, axes)


@built_in("Pad", since=11)
def pad(
    x: Array, pads: Ints, value: Array | None = None, axes: Ints = None, *, mode: str = "constant"
) -> Array:
    choose("mode", mode, ("constant", "reflect", "edge", "wrap"))
    chosen = axes_of(axes, x.ndim)
    amounts = np.zeros((x.ndim, 2), np.int64)
    amounts[chosen] = np.reshape(ints(pads), (2, len(chosen))).T
    widths = np.maximum(amounts, 0).tolist()
    check_size(size + sum(width) for width, size in zip(widths, x.shape, strict=True))
    if mode != "constant":  # what is cut off is not mirrored or repeated
        return np.pad(_crop(x, amounts), widths, mode)  # type: ignore[call-overload]
    return _crop(np.pad(x, widths, constant_values=0 if value is None else value.item()), amounts)


def _crop(x: Array, amounts: Array) -> Array:
    """Apply the negative ones of the (before, after) pads of each axis."""
    cuts = zip(np.maximum(-amounts, 0).tolist(), x.shape, strict=True)
    return x[tuple(slice(before, max(size - after, 0)) for (before, after), size in cuts)]


@built_in("Pad")
def pad_by_attributes(x: Array, *, pads: Ints, mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.asarray(value), mode=mode)


@built_in("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: Ints = None) -> Array:
    chosen = axes_of(axes, x.ndim)
    growth = [size - x.shape[axis] for axis, size in zip(chosen, ints(shape), strict=True)]
    before = [math.trunc(amount / 2) for amount in growth]
    after = [amount - first for amount, first in zip(growth, before, strict=True)]
    return pad(x, before + after, None, chosen)


@built_in("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    choose("mode", mode, ("DCR", "CRD"))
    n, _, h, w = x.shape
    if mode == "DCR":
        blocks = x.reshape(n, blocksize, blocksize, -1, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, -1, blocksize, blocksize, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, -1, h * blocksize, w * blocksize)


@built_in("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    choose("mode", mode, ("DCR", "CRD"))
    n, c, h, w = x.shape
    blocks = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(n, -1, h // blocksize, w // blocksize)


@built_in("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@built_in("Size")
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@built_in("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    check_size(ints(shape))
    return np.full(ints(shape), np.float32(0) if value is None else np.reshape(value, ()))


@built_in("Range")
def number_range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
    check_size([count])
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


@built_in("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else ints(k)[0])


@built_in("CumSum")
def cumulative_sum(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
    along = axis_of(ints(axis)[0], x.ndim)
    sums = np.cumsum(np.flip(x, along) if reverse else x, along, x.dtype)
    if exclusive:
        sums = pad(sums, [1, -1], None, [along])
    return np.flip(sums, along) if reverse else sums
