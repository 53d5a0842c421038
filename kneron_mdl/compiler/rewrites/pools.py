"""Rewrites for pools whose windows a target lacks."""

from dataclasses import replace

from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.graph import Layer, MaxPool


def square_over_one_row(layer: MaxPool, walk: Fitting) -> Layer | None:
    """A square window, which finds the same over a single row."""
    (rows, size), (_, left, _, right) = layer.kernel, layer.pads
    if rows != 1 or walk.shape(layer.inputs[0])[2] != 1 or size == 1 or layer.zero_padding:
        return None
    pads = ((size - 1) // 2, left, size // 2, right)
    return replace(layer, kernel=(size, size), strides=(layer.strides[1],) * 2, pads=pads)


def halve_until_square(layer: MaxPool, walk: Fitting) -> Layer | None:
    """Pools that halve both sides until they are equal, then one over what is left."""
    x, (rows, columns) = layer.inputs[0], layer.kernel
    if layer.kernel != walk.shape(x)[2:] or any(layer.pads) or rows == columns:
        return None
    half = replace(layer, kernel=(2, 2), strides=(2, 2), pads=(0, 0, rows % 2, columns % 2))
    if max(rows, columns) == 2:
        return half
    x = walk.insert(half, f"{layer.name}/halved", x)
    _, _, rows, columns = walk.shape(x)
    return replace(layer, inputs=(x,), kernel=(rows, columns))
