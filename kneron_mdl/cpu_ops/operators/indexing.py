"""Operators that pick or place elements by index."""

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.cpu_ops.operators._common import Array, axis_of, check_size, choose, indices, ints
from kneron_mdl.cpu_ops.registry import built_in

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@built_in("Gather")
def gather(x: Array, chosen: Array, *, axis: int = 0) -> Array:
    axis = axis_of(axis, x.ndim)
    check_size(x.shape[:axis] + chosen.shape + x.shape[axis + 1 :])
    return np.take(x, indices(chosen), axis)


@built_in("GatherElements")
def gather_elements(x: Array, chosen: Array, *, axis: int = 0) -> Array:
    return x[_element_positions(chosen, axis)]


@built_in("GatherND")
def gather_nd(x: Array, chosen: Array, *, batch_dims: int = 0) -> Array:
    check_size(chosen.shape[:-1] + x.shape[batch_dims + chosen.shape[-1] :])
    batches = np.indices(chosen.shape[:-1], sparse=True)[:batch_dims]
    return x[(*batches, *np.moveaxis(indices(chosen), -1, 0))]


@built_in("ScatterND")
def scatter_nd(x: Array, chosen: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _scatter(x, tuple(np.moveaxis(indices(chosen), -1, 0)), updates, reduction)


@built_in("ScatterElements", "Scatter")
def scatter_elements(
    x: Array, chosen: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    return _scatter(x, _element_positions(chosen, axis), updates, reduction)


@built_in("OneHot")
def one_hot(chosen: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    count = int(depth.item())
    check_size((*chosen.shape, count))
    chosen = chosen.astype(np.int64)
    hot = np.where(chosen < 0, chosen + count, chosen)[..., None] == np.arange(count)
    return np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)


@built_in("ArgMax")
def arg_max(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    found = np.argmax(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)


@built_in("ArgMin")
def arg_min(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    return arg_max(_reversed(x), axis=axis, keepdims=keepdims, select_last_index=select_last_index)


@built_in("TopK")
def top_k(
    x: Array,
    operand: Array | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Array, Array]:
    count = k if operand is None else ints(operand)[0]
    if not 0 <= count <= x.shape[axis]:
        raise InputError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    order = np.argsort(_reversed(x) if largest else x, axis, kind="stable")
    chosen = np.take(order, np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, chosen, axis), chosen


def _reversed(x: Array) -> Array:
    """Values in the opposite order. Negating would overflow the lowest integer."""
    return -x if x.dtype.kind == "f" else ~x


def _element_positions(chosen: Array, axis: int) -> tuple[Array, ...]:
    positions: list[Array] = list(np.indices(chosen.shape, sparse=True))
    positions[axis] = indices(chosen)
    return tuple(positions)


def _scatter(x: Array, positions: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    choose("reduction", reduction, ("none", "mean", *_COMBINE))
    if reduction == "mean":
        counts = _scatter(np.ones(x.shape), positions, np.ones(updates.shape), "add")
        sums = _scatter(x.astype(np.float64), positions, updates, "add")
        return (sums / counts if x.dtype.kind == "f" else sums // counts).astype(x.dtype)
    result = x.copy()
    if reduction == "none":
        result[positions] = updates
    else:
        _COMBINE[reduction].at(result, positions, updates)
    return result
