"""Rewrites for pools whose windows a target lacks."""

import math
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.fusion import is_linear
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.rewrites.resampling import picked, then_pick, within
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.graph import Add, FloatFinish, Layer, MaxPool, Pass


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


def skip_afterwards(layer: MaxPool, walk: Fitting) -> Layer | None:
    """A pool with stride 1, and then only the pixels that are wanted."""
    if layer.strides == (1, 1):
        return None
    _, rows, columns = layer.result_shape([walk.shape(layer.inputs[0])])
    rest = np.arange(rows) * layer.strides[0], np.arange(columns) * layer.strides[1]
    return then_pick(layer, walk, replace(layer, strides=(1, 1)), *rest)


def square_first(layer: MaxPool, walk: Fitting) -> Layer | None:
    """The largest square pool that fits into the window, and then one for what is left of it."""
    size = min(layer.kernel)
    top, left, bottom, right = (min(pad, size // 2) for pad in layer.pads)
    square = replace(layer, kernel=(size, size), pads=(top, left, bottom, right))
    rest = np.subtract(layer.pads, square.pads).tolist()
    kernel = layer.kernel[0] - size + 1, layer.kernel[1] - size + 1
    covered = all(rest[axis] + rest[axis + 2] < kernel[axis] for axis in (0, 1))
    if size == 1 or kernel == (1, 1) or not covered or layer.zero_padding:
        return None
    x = walk.insert(square, f"{layer.name}/square", *layer.inputs)
    return replace(layer, inputs=(x,), kernel=kernel, pads=tuple(rest))  # type: ignore[arg-type]


def compare_neighbours(layer: MaxPool, walk: Fitting) -> Layer | None:
    """Each maximum of two neighbours as a + relu(b - a)."""
    x, kernel, pads = layer.inputs[0], list(layer.kernel), list(layer.pads)
    axis = int(np.argmax(kernel))
    _, channels, *sizes = walk.shape(x)
    covered = all(min(pads) >= 0 and pads[i] + pads[i + 2] < kernel[i] for i in (0, 1))
    if layer.zero_padding or not covered or kernel[axis] == 1 or sizes[axis] == 1:
        return None
    # Widen the window by one. At a padded end, the missing neighbour adds nothing.
    side = axis if pads[axis] else axis + 2 if pads[axis + 2] else None
    taps = np.expand_dims([1, -1] if side == axis else [-1, 1], 1 - axis)
    rectified = replace(depthwise(taps, channels), finish=FloatFinish(low=np.zeros(channels, "f4")))
    gain = walk.insert(rectified, f"{layer.name}/gain", x)
    picks = [np.arange(size) for size in sizes]
    if side is None:
        picks[axis] = picks[axis][:-1]
        x = picked(walk, f"{layer.name}/first", x, *picks)
    else:
        picks[axis] = within(picks[axis] - (side == axis), sizes[axis] - 1)
        gain = picked(walk, f"{layer.name}/padded", gain, *picks)
        pads[side] -= 1
    kernel[axis] -= 1
    larger = Add(layer.name, (x, gain), layer.outputs, FloatFinish())
    if kernel == [1, 1]:
        return larger
    x = walk.insert(larger, f"{layer.name}/larger", *larger.inputs)
    return replace(layer, inputs=(x,), kernel=tuple(kernel), pads=tuple(pads))  # type: ignore[arg-type]


def average_in_stages(layer: Pass, walk: Fitting) -> Layer | None:
    """Averages of 2x2 pixels, until few enough are left for one global average."""
    finish, (_, channels, rows, columns) = float_finish(layer), walk.shape(layer.inputs[0])
    if finish is None or not finish.global_average or rows * columns == 1:
        return None
    if not is_linear(replace(finish, global_average=False)):
        return None
    kernel = min(rows, 2), min(columns, 2)
    pads = (0, 0, rows % kernel[0], columns % kernel[1])
    stage = depthwise(np.full(kernel, 1 / math.prod(kernel)), channels, strides=kernel, pads=pads)
    x = walk.insert(stage, f"{layer.name}/stage", *layer.inputs)
    diluted = (rows + pads[2]) * (columns + pads[3]) / (rows * columns)
    scale = np.full(channels, diluted, np.float32) * (1 if finish.scale is None else finish.scale)
    return replace(layer, inputs=(x,), finish=replace(finish, scale=scale))
