"""Rules for the operators with weights or windows: convolutions, products, pools and resizing."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.float_layers import DilatedConv, Interpolate, depthwise
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.rewrites.resampling import spaced
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Add, Conv, Dense, FloatFinish, Layer, MaxPool, Operator, Pass, Resample
from kneron_mdl.graph.layers import Pads

_AS_GOOD_AS_MINUS_INFINITY = -1e30
_NOT_TRAINED = "its weights are not trained, but the bins of a decoder"


def _pair(sizes: Sequence[int], missing: int = 1) -> tuple[int, int]:
    """Rows and columns; a one-dimensional operator works on a single row."""
    rows, columns = (missing, *sizes)[-2:]
    return rows, columns


def _window(state: Lowering, node: Operator, kernel: Sequence[int]) -> tuple[tuple[int, int], Pads]:
    """Strides and explicit pads. The far pads follow from the inferred size of the result."""
    sizes, counts = (_pair(state.shape(name)[2:]) for name in (node.inputs[0], node.outputs[0]))
    if min(counts) < 1:
        raise InputError(f"an input of {sizes[0]}x{sizes[1]} is too small for its window")
    strides = _pair(node.attributes.get("strides", (1, 1)))
    pads = node.attributes.get("pads", (0, 0, 0, 0))
    before = _pair(pads[: len(pads) // 2], 0)
    spans = [(counts[i] - 1) * strides[i] + kernel[i] - sizes[i] for i in (0, 1)]
    mode = node.attributes.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        before = _pair([(max(span, 0) + (mode == "SAME_LOWER")) // 2 for span in spans])
    after = [max(span - first, 0) for span, first in zip(spans, before, strict=True)]
    if node.op_type != "MaxPool":  # for a single window, any stride will do that leaves no second
        least = [1 << max(-span, 0).bit_length() for span in spans]
        strides = _pair(
            [min(strides[i], least[i]) if counts[i] == 1 else strides[i] for i in (0, 1)]
        )
    return strides, (*before, after[0], after[1])


def _weights(state: Lowering, node: Operator, index: int) -> np.ndarray:
    weights = np.asarray(state.constant(node, index, 0), np.float32)
    if not np.isfinite(weights).all():
        raise InputError(f"its weights {node.inputs[index]!r} hold NaN or infinity")
    return weights


def _bias(state: Lowering, node: Operator, channels: int) -> np.ndarray:
    bias = _weights(state, node, 2).ravel()
    if bias.size not in (1, channels):
        raise InputError(f"its bias has {bias.size} values for {channels} channels")
    return np.broadcast_to(bias, channels).copy()


def conv(state: Lowering, node: Operator) -> None:
    state.refuse_in_tail(node, _NOT_TRAINED)
    x = state.image(node.inputs[0])
    weights = _weights(state, node, 1)
    weights = weights.reshape(*weights.shape[:2], *_pair(weights.shape[2:]))
    groups = node.attributes.get("group", 1)
    if weights.shape[1] * groups != state.shape(x)[1] or len(weights) % groups:
        raise InputError(
            f"weights of shape {weights.shape} in {groups} group(s) do not fit an input of "
            f"{state.shape(x)[1]} channels"
        )
    down, across = _pair(node.attributes.get("dilations", (1, 1)))
    span = ((weights.shape[2] - 1) * down + 1, (weights.shape[3] - 1) * across + 1)
    finish = FloatFinish(bias=_bias(state, node, len(weights)))
    layer = Conv("", (x,), (), weights, finish, *_window(state, node, span), groups)
    dilated = span != layer.kernel
    state.put(node, DilatedConv("", (x,), (), layer, (down, across)) if dilated else layer)


def conv_transpose(state: Lowering, node: Operator) -> None:
    x, attributes = state.image(node.inputs[0]), node.attributes
    weights, groups = _weights(state, node, 1), attributes.get("group", 1)
    if len(weights) != state.shape(x)[1] or len(weights) % groups:
        raise InputError(f"weights of shape {weights.shape} do not fit the input {state.shape(x)}")
    kernel = _pair(weights.shape[2:])
    weights = weights.reshape(groups, -1, weights.shape[1], *kernel).swapaxes(1, 2)
    weights = weights.reshape(-1, *weights.shape[2:])
    strides, dilations = (_pair(attributes.get(key, (1, 1))) for key in ("strides", "dilations"))
    size, mode = _pair(state.shape(node.outputs[0])[2:]), attributes.get("auto_pad", "NOTSET")
    pads = attributes.get("pads", (0, 0, 0, 0))
    cropped = _pair(pads[: len(pads) // 2], 0)
    if mode.startswith("SAME") or "output_shape" in attributes:
        extra = _pair(attributes.get("output_padding", (0, 0)), 0)
        full = (
            np.subtract(state.shape(x)[2:], 1) * strides + np.subtract(kernel, 1) * dilations
        ) + 1
        cropped = _pair(
            ((np.maximum(full + extra - size, 0) + (mode != "SAME_UPPER")) // 2).tolist()
        )
    finish = FloatFinish(bias=_bias(state, node, len(weights)))
    layer = Conv("", (x,), (), weights, finish, strides, groups=groups)
    state.put(node, transposed(state, node, layer, cropped, size, dilations))


def transposed(
    state: Lowering,
    node: Operator,
    layer: Conv,
    cropped: Sequence[int],
    size: Sequence[int],
    dilations: tuple[int, int] = (1, 1),
) -> Layer:
    """The transposed form of a convolution, less `cropped` at the top and left, up to `size`."""
    x = layer.inputs[0]
    x = resampled(state, node, x, *map(spaced, state.shape(x)[2:], layer.strides))
    top, left = ((layer.kernel[i] - 1) * dilations[i] - cropped[i] for i in (0, 1))
    bottom, right = (size[i] + cropped[i] - state.shape(x)[2 + i] for i in (0, 1))
    mirrored = np.ascontiguousarray(layer.weights[..., ::-1, ::-1])
    pads = (top, left, bottom, right)
    plain = replace(layer, inputs=(x,), weights=mirrored, strides=(1, 1), pads=pads)
    return plain if dilations == (1, 1) else DilatedConv("", (x,), (), plain, dilations)


def space_to_depth(
    state: Lowering, node: Operator, x: str, corners: Sequence[np.ndarray], block: tuple[int, int]
) -> str:
    """For each new channel, `corners` has its source channel, and its row and column in a block."""
    shape = (len(corners[0]), state.shape(x)[1], *block)
    state.require_room(math.prod(shape))
    weights = np.zeros(shape, np.float32)
    weights[np.arange(shape[0]), corners[0], corners[1], corners[2]] = 1
    return state.emit(node, Conv("", (x,), (), weights, FloatFinish(), block))


def gemm(state: Lowering, node: Operator) -> None:
    if node.attributes.get("transA"):
        raise NotOnNpu("the NPU does not transpose its input")
    weights = _weights(state, node, 1) * np.float32(node.attributes.get("alpha", 1))
    weights = weights if node.attributes.get("transB") else weights.T
    if state.shape(node.inputs[0])[0] > 1 and np.shape(state.constant(node, 2))[:-1] > (1,):
        raise NotOnNpu("its bias varies with the position; the NPU has one a channel")
    bias = _bias(state, node, len(weights)) * np.float32(node.attributes.get("beta", 1))
    _product(state, node, weights, FloatFinish(bias=bias))


def matmul(state: Lowering, node: Operator) -> None:
    weights = _weights(state, node, 1)
    if weights.ndim != 2:
        raise NotOnNpu("the NPU multiplies by one constant matrix only")
    _product(state, node, weights.T, FloatFinish())


def _product(state: Lowering, node: Operator, weights: np.ndarray, finish: FloatFinish) -> None:
    state.refuse_in_tail(node, _NOT_TRAINED)
    name = node.inputs[0]
    state.require_float(name)
    shape = state.shape(name)
    if shape[-1] != weights.shape[1]:
        raise InputError(f"it has weights for {weights.shape[1]} inputs, but gets {shape[-1]}")
    if math.prod(shape[:-1]) > 1:
        if name not in state.views or not state.channel_order(name, -1):
            raise NotOnNpu(f"the NPU multiplies one vector, or each pixel's channels, not {shape}")
        kernels = np.ascontiguousarray(weights[..., None, None])
        state.put(node, Conv("", (state.view(name).value,), (), kernels, finish), True)
        return
    view = state.views.get(name) or state.arranged(name, (1, shape[-1], 1, 1), False)
    if view.channels_last:
        weights = weights.reshape(len(weights), -1, state.shape(view.value)[1]).swapaxes(1, 2)
    weights = np.ascontiguousarray(weights).reshape(len(weights), -1)
    state.put(node, Dense("", (view.value,), (), weights, finish))


def _pool_kernel(node: Operator) -> tuple[int, int]:
    if max(node.attributes.get("dilations", (1,))) > 1:
        raise NotOnNpu("the NPU has no dilated pooling")
    return _pair(node.attributes["kernel_shape"])


def max_pool(state: Lowering, node: Operator) -> None:
    if any(node.outputs[1:]):
        raise NotOnNpu("the NPU does not give the positions of the maxima")
    kernel = _pool_kernel(node)
    source, outer = _without_harmless_pad(state, node.inputs[0], kernel)
    x = state.image(source)
    strides, inner = _window(state, node, kernel)
    top, left, bottom, right = (a + b for a, b in zip(inner, outer, strict=True))
    if kernel == (1, 1) and not any(inner):
        state.put(node, depthwise(np.ones((1, 1)), state.shape(x)[1], x, strides=strides))
        return
    state.put(node, MaxPool("", (x,), (), kernel, strides, (top, left, bottom, right)))


def _without_harmless_pad(state: Lowering, name: str, kernel: Sequence[int]) -> tuple[str, Pads]:
    """Look through a Pad whose values never change a maximum, as ports of Darknet have."""
    pad = state.maker(name, "Pad")
    if pad and len(state.shape(name)) == 4 and not any(pad.inputs[3:]):
        amounts = [int(amount) for amount in state.constant(pad, 1)]
        mode = pad.attributes.get("mode", "constant")
        lowest = mode == "constant" and state.constant(pad, 2, 0) < _AS_GOOD_AS_MINUS_INFINITY
        spatial = not any(amounts[:2] + amounts[4:6])
        if (
            (lowest or mode == "edge")
            and spatial
            and 0 <= min(amounts) <= max(amounts) < min(kernel)
        ):
            return pad.inputs[0], (amounts[2], amounts[3], amounts[6], amounts[7])
    return name, (0, 0, 0, 0)


def average_pool(state: Lowering, node: Operator) -> None:
    x = state.image(node.inputs[0])
    kernel = _pool_kernel(node)
    strides, pads = _window(state, node, kernel)
    _, channels, *size = state.shape(x)
    counted = node.attributes.get("count_include_pad")
    covers = all(kernel[i] - pads[i] >= size[i] for i in (0, 1)) and not (any(pads) and counted)
    if covers and math.prod(state.shape(node.outputs[0])[2:]) == 1:
        return global_pool(state, node)
    taps = np.full(kernel, 1 / math.prod(kernel))
    mean = state.emit(node, depthwise(taps, channels, x, strides=strides, pads=pads))
    declared = node.attributes.get("pads", (0, 0, 0, 0))
    for axis, count in enumerate(state.shape(mean)[2:]):
        first, end = 0, size[axis]
        if counted:  # rounding the size up may take the last window beyond the declared padding
            beyond = _pair(declared[len(declared) // 2 :], 0)[axis]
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
        return state.emit(node, Pass("", (x,), (), FloatFinish(np.full(channels, factor, "f4"))))

    levels = np.unique(factors)[::-1]
    total = times(x, levels[0])
    for outer, inner in itertools.pairwise(levels):
        picks = [np.arange(size) for size in sizes]
        picks[axis] = np.where(factors <= inner, picks[axis], -1)
        less = times(resampled(state, node, x, *picks), inner - outer)
        total = state.emit(node, Add("", (total, less), (), FloatFinish()))
    return total


def global_pool(state: Lowering, node: Operator) -> None:
    _reduce(state, node, state.image(node.inputs[0]))


def reduce(state: Lowering, node: Operator) -> None:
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
    """Reduce over the rows or the columns alone, or take the mean of the channels."""
    state.refuse_in_tail(node)
    view, own = state.image_axes(node.inputs[0])
    x, (_, *sizes) = view.value, state.shape(view.value)
    channels, *kernel = (size if axis in axes else 1 for axis, size in zip(own, sizes, strict=True))
    if not axes or (node.op_type == "ReduceMax" and channels > 1):
        raise NotOnNpu("the NPU reduces over rows and columns, and takes the mean of channels only")
    share = 1 / (channels * math.prod(kernel)) if node.op_type == "ReduceMean" else 1
    layer: Layer
    if node.op_type == "ReduceMax":
        layer = MaxPool("", (x,), (), _pair(kernel), (1, 1))
    elif channels > 1:
        layer = Conv("", (x,), (), np.full((1, channels, *kernel), share, "f4"), FloatFinish())
    else:
        layer = depthwise(np.full(kernel, share), sizes[0], x)
    state.put(node, layer, view.channels_last)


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


def resize(state: Lowering, node: Operator) -> None:
    name, mode = node.inputs[0], node.attributes.get("mode", "nearest")
    source, result = state.shape(name), state.shape(node.outputs[0])
    cropping = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    shrinks = any(after < before for after, before in zip(result, source, strict=True))
    if (
        mode == "cubic"
        or cropping
        or (mode == "linear" and shrinks and node.attributes.get("antialias"))
    ):
        raise NotOnNpu("the NPU resizes whole images by nearest or bilinear sampling only")
    if len(source) != 4 or min(result) < 1:
        raise NotOnNpu("the NPU resizes images to a fixed size only")
    if name in state.views:
        view, (channel_axis, *_) = state.image_axes(name)
        x, last = view.value, view.channels_last
    else:
        x, last, channel_axis = state.image(name), False, 1
    if (result[0], result[channel_axis]) != state.shape(x)[:2]:
        raise NotOnNpu("the NPU resizes rows and columns only")
    rows, columns = (_places(state, node, axis) for axis in (1, 2, 3) if axis != channel_axis)
    if mode == "nearest":
        x = resampled(state, node, x, rows.astype(int), columns.astype(int))
    else:
        x = state.emit(node, Interpolate("", (x,), (), rows, columns))
    state.finish(node, x, last)


def _places(state: Lowering, node: Operator, axis: int) -> np.ndarray:
    """Where along an axis each sample of the result comes from: the node's result for 0, 1, 2..."""
    source, result = state.shape(node.inputs[0]), state.shape(node.outputs[0])
    scales, given = np.divide(result, source, dtype=np.float32), state.constant(node, 2, ())
    if len(given):
        scales[node.attributes.get("axes", slice(None))] = given
    elif node.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotOnNpu("the NPU takes each size as it is given")
    operands = (scales[[axis]],) if len(given) else (None, np.array([result[axis]]))
    along_one = replace(node, attributes={**node.attributes, "axes": None, "antialias": 0})
    size, count = source[axis], result[axis]
    places = cpu_ops.run_operator(along_one, [np.arange(size, dtype="f4"), None, *operands])[0]
    if node.attributes.get("mode", "nearest") == "nearest" or count == 1:
        return places
    # The operator has kept its places inside the input; draw the line through the middle one.
    corners = node.attributes.get("coordinate_transformation_mode") == "align_corners"
    step = (size - 1) / (count - 1) if corners else 1 / float(scales[axis])
    middle = np.abs(places - (size - 1) / 2).argmin()
    return places[middle] + step * (np.arange(count) - middle)


def resampled(state: Lowering, node: Operator, x: str, *picks: np.ndarray) -> str:
    """These rows and columns of a value."""
    if all(map(np.array_equal, picks, map(np.arange, state.shape(x)[2:]))):
        return x
    return state.emit(node, Resample("", (x,), (), picks[0], picks[1]))


RULES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Gemm": gemm,
    "MatMul": matmul,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), global_pool),
    **dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceSum"), reduce),
    "Resize": resize,
}
