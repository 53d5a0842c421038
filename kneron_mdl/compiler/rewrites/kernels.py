"""Rewrites for convolutions whose windows a target lacks."""

import functools
import itertools
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.float_layers import DilatedConv
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.rewrites.resampling import picked, then_pick, within
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.graph import Add, Concat, Conv, FloatFinish, Layer


def spread_taps(layer: DilatedConv, walk: Fitting) -> Layer | None:
    """A larger kernel with zeros between the taps."""
    return layer.spread() if max(layer.span) <= walk.target.max_kernel else None


def shift_for_each_tap(layer: DilatedConv, walk: Fitting) -> Layer:
    """A 1x1 convolution over a shifted copy of the input for each tap."""
    conv = replace(layer.conv, name=layer.name, inputs=layer.inputs, outputs=layer.outputs)
    counts = layer.result_shape([walk.shape(layer.inputs[0])])[1:]
    return _in_tiles(conv, walk, (1, 1), layer.dilations, counts)


def split_kernel(layer: Conv, walk: Fitting) -> Layer | None:
    """Smaller kernels over shifted copies of the input."""
    limit = walk.target.max_kernel
    if max(layer.kernel) <= limit:
        return None
    down, across = (-(-size // -(-size // limit)) for size in layer.kernel)  # equal parts
    counts = layer.result_shape([walk.shape(layer.inputs[0])])[1:]
    return _in_tiles(layer, walk, (down, across), (down, across), counts)


def _in_tiles(
    layer: Conv,
    walk: Fitting,
    tile: tuple[int, int],
    distances: tuple[int, int],
    counts: tuple[int, ...],
) -> Layer:
    """The kernel as tiles whose corners lie `distances` apart in the input."""
    x, sizes = layer.inputs[0], walk.shape(layer.inputs[0])[2:]
    spare = [(0, -size % part) for size, part in zip(layer.kernel, tile, strict=True)]
    weights = np.pad(layer.weights, [(0, 0), (0, 0), *spare])

    def window(axis: int, number: int) -> np.ndarray:
        start = number * distances[axis] - layer.pads[axis]
        length = (counts[axis] - 1) * layer.strides[axis] + tile[axis]
        return within(start + np.arange(length), sizes[axis])

    @functools.cache
    def shifted_rows(number: int) -> str:
        return picked(walk, f"{layer.name}/rows", x, window(0, number), np.arange(sizes[1]))

    copies, kernels = [], []
    for i, j in itertools.product(*(range(weights.shape[2 + k] // tile[k]) for k in (0, 1))):
        if window(0, i).max() >= 0 and window(1, j).max() >= 0:  # not all padding
            rows = np.arange(len(window(0, i)))
            copies.append(picked(walk, f"{layer.name}/copy", shifted_rows(i), rows, window(1, j)))
            kernels.append(weights[..., i * tile[0] :, j * tile[1] :][..., : tile[0], : tile[1]])
    plain = replace(layer, pads=(0, 0, 0, 0))
    if not copies:
        raise NotOnNpu("all of its windows lie in the padding")
    # One convolution over all the copies adds in 16 bits, so it is the more exact way.
    joined = Concat("", tuple(copies), ())
    if layer.groups == 1 and len(copies) > 1 and not walk.refusal(joined):
        x = walk.insert(joined, f"{layer.name}/copies", *copies)
        return replace(plain, inputs=(x,), weights=np.concatenate(kernels, axis=1))
    parts: list[Layer] = []
    for copy, kernel in zip(copies, kernels, strict=True):
        finish = replace(layer.finish, bias=None) if parts else layer.finish  # type: ignore[arg-type]
        parts.append(replace(plain, inputs=(copy,), weights=kernel.copy(), finish=finish))
    while len(parts) > 1:  # in pairs, which keeps the partial sums small
        pair = [walk.insert(part, f"{layer.name}/part", *part.inputs) for part in parts[:2]]
        parts = [*parts[2:], Add(layer.name, tuple(pair), layer.outputs, FloatFinish())]
    return parts[0]


def skip_afterwards(layer: Conv, walk: Fitting) -> Layer | None:
    """A smaller stride, and then only the pixels that are wanted."""
    down, across = (
        max(own for own in walk.target.strides if stride % own == 0) for stride in layer.strides
    )
    if (down, across) == layer.strides:
        return None
    _, rows, columns = layer.result_shape([walk.shape(layer.inputs[0])])
    rest = (
        np.arange(rows) * layer.strides[0] // down,
        np.arange(columns) * layer.strides[1] // across,
    )
    return then_pick(layer, walk, replace(layer, strides=(down, across)), *rest)


def crop_or_pad_first(layer: Conv, walk: Fitting) -> Layer | None:
    """A crop or a wide border as a step of its own."""
    x, sizes = layer.inputs[0], walk.shape(layer.inputs[0])[2:]
    top, left, bottom, right = np.clip(layer.pads, 0, walk.target.max_pad).tolist()
    inner = replace(layer, pads=(top, left, bottom, right))
    rest = np.subtract(layer.pads, inner.pads)
    if not rest.any():
        return None
    picks = (within(np.arange(-rest[i], sizes[i] + rest[i + 2]), sizes[i]) for i in (0, 1))
    return replace(inner, inputs=(picked(walk, f"{layer.name}/window", x, *picks),))
