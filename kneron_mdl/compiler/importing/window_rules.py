"""Rules for convolutions, products with a matrix, and resizing."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.float_layers import DilatedConv, Interpolate
from kneron_mdl.compiler.importing.lowering import Lowering, image_shape
from kneron_mdl.compiler.importing.rearranging import transposed
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Conv, Dense, FloatFinish, Layer, Operator
from kneron_mdl.graph.layers import Pads

_LONGEST_BAND = 2048  # of a convolution that becomes a dense layer
_NOT_TRAINED = "its weights are not trained, but the bins of a decoder"


def pair(sizes: Sequence[int], missing: int = 1) -> tuple[int, int]:
    """Rows and columns; a one-dimensional operator works on a single row."""
    rows, columns = (missing, *sizes)[-2:]
    return rows, columns


def window(state: Lowering, node: Operator, kernel: Sequence[int]) -> tuple[tuple[int, int], Pads]:
    """Strides and explicit pads. The far pads follow from the inferred size of the result."""
    sizes, counts = (pair(state.shape(name)[2:]) for name in (node.inputs[0], node.outputs[0]))
    if min(counts) < 1:
        raise InputError(f"an input of {sizes[0]}x{sizes[1]} is too small for its window")
    strides = pair(node.attributes.get("strides", (1, 1)))
    pads = node.attributes.get("pads", (0, 0, 0, 0))
    before = pair(pads[: len(pads) // 2], 0)
    spans = [(counts[i] - 1) * strides[i] + kernel[i] - sizes[i] for i in (0, 1)]
    mode = node.attributes.get("auto_pad", "NOTSET")
    if mode.startswith("SAME"):
        before = pair([(max(span, 0) + (mode == "SAME_LOWER")) // 2 for span in spans])
    after = [max(span - first, 0) for span, first in zip(spans, before, strict=True)]
    if node.op_type != "MaxPool":  # for a single window, any stride will do that leaves no second
        least = [1 << max(-span, 0).bit_length() for span in spans]
        strides = pair(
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
    """One or two spatial axes, any groups and dilation, and constant weights."""
    state.refuse_in_tail(node, _NOT_TRAINED)
    vector = _long_vector(state, node)
    x = vector or state.image(node.inputs[0])
    source = image_shape(state.shape(node.inputs[0]), False)
    weights = _weights(state, node, 1)
    weights = weights.reshape(*weights.shape[:2], *pair(weights.shape[2:]))
    groups = node.attributes.get("group", 1)
    if weights.shape[1] * groups != source[1] or len(weights) % groups:
        raise InputError(
            f"weights of shape {weights.shape} in {groups} group(s) do not fit an input of "
            f"{source[1]} channels"
        )
    down, across = pair(node.attributes.get("dilations", (1, 1)))
    span = ((weights.shape[2] - 1) * down + 1, (weights.shape[3] - 1) * across + 1)
    finish = FloatFinish(bias=_bias(state, node, len(weights)))
    layer = Conv("", (x,), (), weights, finish, *window(state, node, span), groups)
    whole = layer if span == layer.kernel else DilatedConv("", (x,), (), layer, (down, across))
    state.put(node, _as_dense(whole, source) if vector else whole)


def _long_vector(state: Lowering, node: Operator) -> str | None:
    """The value, if a convolution runs along a vector's channels, as in ECA's attention."""
    view, shape = state.views.get(node.inputs[0]), state.shape(node.inputs[0])
    count = math.prod(shape)
    if view and state.shape(view.value) == (1, count, 1, 1) and shape[:2] == (1, 1):
        fits = math.prod(state.shape(node.outputs[0])) <= count <= _LONGEST_BAND
        return view.value if fits and count > 1 else None
    return None


def _as_dense(layer: Layer, source: tuple[int, ...]) -> Dense:
    """The matrix of a linear layer, from its results for zero and for each unit vector."""
    count = math.prod(source)
    units = np.eye(count + 1, count, dtype=np.float32).reshape(-1, *source[1:])
    results = layer.evaluate([units]).reshape(count + 1, -1)
    bias = results[-1]
    return Dense("", layer.inputs, (), (results[:-1] - bias).T.copy(), FloatFinish(bias=bias))


def conv_transpose(state: Lowering, node: Operator) -> None:
    """Zeros between the pixels, then a convolution."""
    x, attributes = state.image(node.inputs[0]), node.attributes
    weights, groups = _weights(state, node, 1), attributes.get("group", 1)
    if len(weights) != state.shape(x)[1] or len(weights) % groups:
        raise InputError(f"weights of shape {weights.shape} do not fit the input {state.shape(x)}")
    kernel = pair(weights.shape[2:])
    weights = weights.reshape(groups, -1, weights.shape[1], *kernel).swapaxes(1, 2)
    weights = weights.reshape(-1, *weights.shape[2:])
    strides, dilations = (pair(attributes.get(key, (1, 1))) for key in ("strides", "dilations"))
    size, mode = pair(state.shape(node.outputs[0])[2:]), attributes.get("auto_pad", "NOTSET")
    pads = attributes.get("pads", (0, 0, 0, 0))
    cropped = pair(pads[: len(pads) // 2], 0)
    if mode.startswith("SAME") or "output_shape" in attributes:
        extra = pair(attributes.get("output_padding", (0, 0)), 0)
        full = (
            np.subtract(state.shape(x)[2:], 1) * strides + np.subtract(kernel, 1) * dilations
        ) + 1
        cropped = pair(
            ((np.maximum(full + extra - size, 0) + (mode != "SAME_UPPER")) // 2).tolist()
        )
    finish = FloatFinish(bias=_bias(state, node, len(weights)))
    layer = Conv("", (), (), weights, finish, strides, groups=groups)
    chain = transposed(state.shape(x)[1:], layer, cropped, size, dilations)
    state.finish(node, state.emit_chain(x, chain), False)


def gemm(state: Lowering, node: Operator) -> None:
    """By a constant matrix, on one vector or on each pixel's channels."""
    if node.attributes.get("transA"):
        raise NotOnNpu("the NPU does not transpose its input")
    weights = _weights(state, node, 1) * np.float32(node.attributes.get("alpha", 1))
    weights = weights if node.attributes.get("transB") else weights.T
    if state.shape(node.inputs[0])[0] > 1 and np.shape(state.constant(node, 2))[:-1] > (1,):
        raise NotOnNpu("its bias varies with the position; the NPU has one a channel")
    bias = _bias(state, node, len(weights)) * np.float32(node.attributes.get("beta", 1))
    _product(state, node, weights, FloatFinish(bias=bias))


def matmul(state: Lowering, node: Operator) -> None:
    """By a constant matrix, along the last axis."""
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
        kernels = np.ascontiguousarray(weights[..., None, None])
        x = state.channels_at_the_end(name).value
        state.put(node, Conv("", (x,), (), kernels, finish), True)
        return
    view = state.views.get(name) or state.arranged(name, (1, shape[-1], 1, 1), False)
    if view.channels_last:
        weights = weights.reshape(len(weights), -1, state.shape(view.value)[1]).swapaxes(1, 2)
    weights = np.ascontiguousarray(weights).reshape(len(weights), -1)
    state.put(node, Dense("", (view.value,), (), weights, finish))


def resize(state: Lowering, node: Operator) -> None:
    """Nearest or bilinear, along rows and columns."""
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
    if len(source) not in (3, 4) or min(result) < 1:
        raise NotOnNpu("the NPU resizes images to a fixed size only")
    view, (channel_axis, *axes) = state.image_axes(name, channels_last=source[1] != result[1])
    x, last = view.value, view.channels_last
    if (result[0], result[channel_axis]) != state.shape(x)[:2]:
        raise NotOnNpu("the NPU resizes rows and columns only")
    rows, columns = (np.zeros(1) if axis is None else _places(state, node, axis) for axis in axes)
    if len(columns) < state.shape(x)[3]:
        state.refuse_in_tail(node)
    if mode == "nearest":
        x = state.resampled(x, rows.astype(int), columns.astype(int))
    else:
        x = state.emit(Interpolate("", (x,), (), rows, columns))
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


RULES = {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "Gemm": gemm,
    "MatMul": matmul,
    "Resize": resize,
}
