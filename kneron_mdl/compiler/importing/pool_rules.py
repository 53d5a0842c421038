"""Rules for pools and reductions."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.importing.element_rules import larger
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.importing.window_rules import pair, window
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.graph import Add, Conv, FloatFinish, Layer, MaxPool, Operator, Pass, Slice
from kneron_mdl.graph.layers import Pads

_AS_GOOD_AS_MINUS_INFINITY = -1e30


def _pool_kernel(node: Operator) -> tuple[int, int]:
    if max(node.attributes.get("dilations", (1,))) > 1:
        raise NotOnNpu("the NPU has no dilated pooling")
    return pair(node.attributes["kernel_shape"])


def max_pool(state: Lowering, node: Operator) -> None:
    """Any window that is not dilated, without the places of the maxima."""
    if any(node.outputs[1:]):
        raise NotOnNpu("the NPU does not give the positions of the maxima")
    kernel = _pool_kernel(node)
    state.require_image(node.inputs[0])
    strides, inner = window(state, node, kernel)
    source, outer = _without_harmless_pad(state, node.inputs[0], kernel, inner)
    x = state.image(source)
    top, left, bottom, right = (a + b for a, b in zip(inner, outer, strict=True))
    if kernel == (1, 1) and not any(inner):
        state.put(node, depthwise(np.ones((1, 1)), state.shape(x)[1], x, strides=strides))
        return
    state.put(node, MaxPool("", (x,), (), kernel, strides, (top, left, bottom, right)))


def _without_harmless_pad(
    state: Lowering, name: str, kernel: Sequence[int], inner: Pads
) -> tuple[str, Pads]:
    """Look through a Pad whose values never change a maximum, as ports of Darknet have."""
    pad = state.maker(name, "Pad")
    if pad and len(state.shape(name)) == 4 and not any(pad.inputs[3:]):
        amounts = [int(amount) for amount in state.constant(pad, 1)]
        outer = (amounts[2], amounts[3], amounts[6], amounts[7])
        mode = pad.attributes.get("mode", "constant")
        lowest = mode == "constant" and state.constant(pad, 2, 0) < _AS_GOOD_AS_MINUS_INFINITY
        spatial = not any(amounts[:2] + amounts[4:6]) and min(outer) >= 0
        narrow = (np.add(outer, inner) <= np.tile(kernel, 2) // 2).all()
        if (lowest or mode == "edge") and spatial and narrow:
            return pad.inputs[0], outer
    return name, (0, 0, 0, 0)


def average_pool(state: Lowering, node: Operator) -> None:
    """A depthwise convolution, corrected at the border where padding does not count."""
    x = state.image(node.inputs[0])
    kernel = _pool_kernel(node)
    strides, pads = window(state, node, kernel)
    _, channels, *size = state.shape(x)
    counted = node.attributes.get("count_include_pad")
    covers = all(kernel[i] - pads[i] >= size[i] for i in (0, 1)) and not (any(pads) and counted)
    if covers and math.prod(state.shape(node.outputs[0])[2:]) == 1:
        return global_pool(state, node)
    taps = np.full(kernel, 1 / math.prod(kernel))
    mean = state.emit(depthwise(taps, channels, x, strides=strides, pads=pads))
    declared = node.attributes.get("pads", (0, 0, 0, 0))
    for axis, count in enumerate(state.shape(mean)[2:]):
        first, end = 0, size[axis]
        if counted:  # rounding the size up may take the last window beyond the declared padding
            beyond = pair(declared[len(declared) // 2 :], 0)[axis]
            first, end = -pads[axis], end + (beyond if _rounds_up(node) else pads[axis + 2])
        starts = np.arange(count) * strides[axis] - pads[axis]
        inside = np.minimum(starts + kernel[axis], end) - np.maximum(starts, first)
        mean = _border_scaled(state, node, mean, kernel[axis] / inside.clip(1), axis)
    state.finish(node, mean, False)


def _rounds_up(node: Operator) -> bool:
    return bool(node.attributes.get("ceil_mode")) and not node.attributes.get(
        "auto_pad", ""
    ).startswith("SAME")


def _border_scaled(state: Lowering, node: Operator, x: str, factors: np.ndarray, axis: int) -> str:
    """Multiply each row (0) or column (1) by a factor; those grow towards the ends."""
    if (factors == 1).all():
        return x
    state.refuse_in_tail(node)
    _, channels, *sizes = state.shape(x)

    def times(x: str, factor: float) -> str:
        return state.emit(Pass("", (x,), (), FloatFinish(np.full(channels, factor, "f4"))))

    levels = np.unique(factors)[::-1]
    total = times(x, levels[0])
    for outer, inner in itertools.pairwise(levels):
        picks = [np.arange(size) for size in sizes]
        picks[axis] = np.where(factors <= inner, picks[axis], -1)
        less = times(state.resampled(x, *picks), inner - outer)
        total = state.emit(Add("", (total, less), (), FloatFinish()))
    return total


def global_pool(state: Lowering, node: Operator) -> None:
    """Over all rows and columns."""
    _reduce(state, node, state.image(node.inputs[0]))


def reduce(state: Lowering, node: Operator) -> None:
    """Over any of rows, columns and channels."""
    name = node.inputs[0]
    shape = state.shape(name)
    listed = np.ravel(node.attributes.get("axes", state.constant(node, 1, ())))
    axes = {int(axis) % len(shape) for axis in listed}
    kept = [axis for axis in range(len(shape)) if axis not in axes and shape[axis] > 1]
    if name not in state.views and len(shape) == 4 and axes in ({1, 2}, {2, 3}) and shape[0] == 1:
        state.require_float(name)
        last = axes == {1, 2}
        x = state.arranged(name, (1, shape[3], *shape[1:3]) if last else shape, last).value
    else:
        x = state.view(name).value
        if not axes or len(kept) != (state.shape(x)[1] > 1):
            return _reduce_some(state, node, axes)
        if kept:
            state.channel_order(name, kept[0])
    _reduce(state, node, x)


def _reduce_some(state: Lowering, node: Operator, axes: set[int]) -> None:
    """Reduce over the rows or the columns alone, or over the channels."""
    state.refuse_in_tail(node)
    view, own = state.image_axes(node.inputs[0])
    x, (_, *sizes) = view.value, state.shape(view.value)
    channels, *kernel = (size if axis in axes else 1 for axis, size in zip(own, sizes, strict=True))
    if not axes:
        raise NotOnNpu("it names no axes")
    if node.op_type == "ReduceMax" and channels > 1:
        x, channels = _channel_maximum(state, x), 1
        if kernel == [1, 1]:
            return state.finish(node, x, view.channels_last)
    share = 1 / (channels * math.prod(kernel)) if node.op_type == "ReduceMean" else 1
    layer: Layer
    if node.op_type == "ReduceMax":
        layer = MaxPool("", (x,), (), pair(kernel), (1, 1))
    elif channels > 1:
        layer = Conv("", (x,), (), np.full((1, channels, *kernel), share, "f4"), FloatFinish())
    else:
        layer = depthwise(np.full(kernel, share), sizes[0], x)
    state.put(node, layer, view.channels_last)


def _channel_maximum(state: Lowering, x: str) -> str:
    """Compare one half of the channels with the other, until one is left."""
    while (count := state.shape(x)[1]) > 1:
        half = (count + 1) // 2
        halves = (state.emit(Slice("", (x,), (), at, at + half)) for at in (0, count - half))
        x = larger(state, *halves)
    return x


def _reduce(state: Lowering, node: Operator, x: str) -> None:
    _, channels, rows, columns = state.shape(x)
    if rows * columns == 1:
        state.finish(node, x, False)
    elif node.op_type in ("ReduceMax", "GlobalMaxPool"):
        state.put(node, MaxPool("", (x,), (), (rows, columns), (1, 1)))
    else:
        count = (
            np.full(channels, rows * columns, np.float32) if node.op_type == "ReduceSum" else None
        )
        state.put(node, Pass("", (x,), (), FloatFinish(scale=count, global_average=True)))


RULES = {
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), global_pool),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceSum"), reduce),
}
