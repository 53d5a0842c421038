"""Rules for the operators that work on each element, or that move channels about."""

import math
from typing import Any

import numpy as np

from kneron_mdl.compiler.float_layers import PickChannels, depthwise
from kneron_mdl.compiler.importing.lowering import (
    REARRANGES,
    REARRANGES_ON_HOST,
    Lowering,
    TensorView,
)
from kneron_mdl.compiler.importing.window_rules import resampled
from kneron_mdl.compiler.support import LAYOUT_OPERATORS, NotOnNpu
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Add, Concat, FloatFinish, Layer, Operator, Pass, Slice

_NO_LIMIT = 1e30  # exporters write the largest float for an open end
# From an operator's attributes to the fields of a finish.
_FINISHES = {
    "Relu": lambda a: {"low": 0},
    "LeakyRelu": lambda a: {"slope": a.get("alpha", 0.01)},
    "Neg": lambda a: {"scale": -1},
    "Abs": lambda a: {"slope": -1},
    "HardSigmoid": lambda a: {
        "scale": a.get("alpha", 0.2),
        "bias": a.get("beta", 0.5),
        "low": 0,
        "high": 1,
    },
}


def _step(state: Lowering, node: Operator, name: str, **constants: Any) -> None:
    """Replace a node by a finish whose fields are broadcast against the tensor `name`."""
    view = state.view(name)
    fields: dict[str, Any] = {
        key: state.per_channel(name, np.asarray(constant))
        for key, constant in constants.items()
        if constant is not None
    }
    if not all(np.isfinite(array).all() for array in fields.values()):
        raise InputError("its constants lead to NaN or infinity")
    state.put(node, Pass("", (view.value,), (), FloatFinish(**fields)), view.channels_last)


def activation(state: Lowering, node: Operator) -> None:
    _step(state, node, node.inputs[0], **_FINISHES[node.op_type](node.attributes))


def prelu(state: Lowering, node: Operator) -> None:
    _step(state, node, node.inputs[0], slope=state.constant(node, 1))


def clip(state: Lowering, node: Operator) -> None:
    low, high = state.constant(node, 1, -np.inf), state.constant(node, 2, np.inf)
    _limit(state, node, node.inputs[0], low, high)


def _limit(state: Lowering, node: Operator, name: str, low: Any, high: Any) -> None:
    low = None if np.all(low < -_NO_LIMIT) else low
    if low is None and _is_rectified(state, name):
        low = 0
    high = None if np.all(high > _NO_LIMIT) else high
    _step(state, node, name, low=low, high=high)


def _is_rectified(state: Lowering, name: str) -> bool:
    """Whether a ReLU comes just before, as when ReLU6 is written as two operators."""
    if maximum := state.maker(name, "Max"):
        return any(not state.constants.get(x, np.ones(1)).any() for x in maximum.inputs)
    return state.maker(name, "Relu") is not None


def extreme(state: Lowering, node: Operator) -> None:
    if len(node.inputs) != 2:
        raise NotOnNpu("the NPU compares one tensor with one constant only")
    name, constant = _tensor_and_constant(state, node)
    if constant is None:
        _leaky_as_maximum(state, node)
    elif node.op_type == "Max":
        _limit(state, node, name, constant, np.inf)
    else:
        _limit(state, node, name, -np.inf, constant)


def _leaky_as_maximum(state: Lowering, node: Operator) -> None:
    """Old TensorFlow models write a leaky ReLU as max(x, slope * x)."""
    for name, other in (node.inputs, node.inputs[::-1]):
        if node.op_type == "Max" and (product := state.maker(other, "Mul")):
            scaled, slope = _tensor_and_constant(state, product)
            if scaled == name and slope is not None and (slope <= 1).all():
                return _step(state, node, name, slope=slope)
    raise NotOnNpu("the NPU does not compare two tensors")


def _tensor_and_constant(state: Lowering, node: Operator) -> tuple[str, np.ndarray | None]:
    first, second = node.inputs
    if first in state.constants:
        return second, state.constants[first]
    return first, state.constants.get(second)


def batch_norm(state: Lowering, node: Operator) -> None:
    if node.attributes.get("training_mode") or any(node.outputs[1:]):
        raise NotOnNpu("it was exported for training; export the model in evaluation mode")
    shape = state.shape(node.inputs[0])
    operands = [np.asarray(state.constant(node, index), np.float64) for index in (1, 2, 3, 4)]
    if any(operand.shape != shape[1:2] for operand in operands):
        raise InputError(f"its constants do not have one value for each of {shape[1]} channels")
    gamma, beta, mean, variance = (x.reshape(-1, *[1] * (len(shape) - 2)) for x in operands)
    scale = gamma / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    _step(state, node, node.inputs[0], scale=scale, bias=beta - mean * scale)


def multiply(state: Lowering, node: Operator) -> None:
    name, constant = _tensor_and_constant(state, node)
    if constant is None or (node.op_type == "Div" and name != node.inputs[0]):
        raise NotOnNpu("the NPU multiplies by constants only")
    _step(state, node, name, scale=1 / constant if node.op_type == "Div" else constant)


def add(state: Lowering, node: Operator) -> None:
    sign = -1 if node.op_type == "Sub" else 1
    if len(node.inputs) == 2:
        name, constant = _tensor_and_constant(state, node)
        if constant is not None and name == node.inputs[0]:
            return _step(state, node, name, bias=sign * constant)
        if constant is not None:
            return _step(state, node, name, scale=sign, bias=constant)
    if node.op_type == "Add" and (parametric := _prelu_as_sum(state, node)):
        return _step(state, node, parametric[0], slope=parametric[1])
    counts = {math.prod(state.shape(name)) for name in (*node.inputs, *node.outputs)}
    if len(counts) > 1:
        raise NotOnNpu("the NPU adds tensors of one shape only, without broadcasting")
    like = state.view(next((name for name in node.inputs if name in state.views), node.inputs[0]))
    shape = state.shape(like.value)
    for name in node.inputs:
        state.require_float(name)
    total, *others = (state.arranged(x, shape, like.channels_last).value for x in node.inputs)
    for other in others:
        if sign < 0:
            negated = FloatFinish(scale=np.full(shape[1], -1, np.float32))
            other = state.emit(node, Pass("", (other,), (), negated))
        total = state.emit(node, Add("", (total, other), (), FloatFinish()))
    state.finish(node, total, like.channels_last)


def _prelu_as_sum(state: Lowering, node: Operator) -> tuple[str, np.ndarray] | None:
    """The input and the slopes of `relu(x) + c * relu(-x)`, which is how Keras writes a PReLU."""
    positive, product = state.maker(node.inputs[0], "Relu"), state.maker(node.inputs[1], "Mul")
    if positive is None or product is None:
        return None
    name, constant = _tensor_and_constant(state, product)
    negative = state.maker(name, "Relu")
    negated = negative and state.maker(negative.inputs[0], "Neg")
    if constant is None or negated is None or negated.inputs != positive.inputs:
        return None
    return positive.inputs[0], -constant


def quantized_limits(scale: Any, zero_point: Any, dtype: Any) -> tuple[float, float]:
    """The real values at both ends of a quantised tensor."""
    limits = np.iinfo(dtype)
    low, high = (float((end - int(zero_point)) * scale) for end in (limits.min, limits.max))
    return low, high


def dequantize(state: Lowering, node: Operator) -> None:
    """Drop a quantise-dequantise pair, but keep the ReLU that its range may stand for."""
    quantize = state.maker(node.inputs[0], "QuantizeLinear")
    if quantize is None:
        raise NotOnNpu("its input is an integer tensor of the host")
    scale, zero_point = state.constant(node, 1), state.constant(node, 2, np.zeros(()))
    same = np.array_equal(scale, state.constant(quantize, 1))
    if not same or not np.array_equal(zero_point, state.constant(quantize, 2, np.zeros(()))):
        raise NotOnNpu("it does not undo the quantisation before it")
    name, dtype = quantize.inputs[0], np.dtype(state.values[node.inputs[0]].dtype)
    view = state.view(name)
    if scale.size == 1 and dtype.kind in "iu" and name not in state.inputs:
        low, high = quantized_limits(scale.item(), zero_point.item(), dtype)
        if low == 0:
            return _step(state, node, name, low=low, high=high)
    state.finish(node, view.value, view.channels_last)


def rearrange(state: Lowering, node: Operator) -> None:
    """Layout operators cost nothing while the NPU's value can stand for their result."""
    name = node.inputs[0]
    if name not in state.views:
        raise NotOnNpu(REARRANGES_ON_HOST)
    view = state.views[name]
    if node.op_type == "Cast" and state.values[node.outputs[0]].dtype != "float32":
        raise NotOnNpu("the NPU has no other types to convert to")
    if node.op_type == "Dropout" and state.constant(node, 2, False):
        raise NotOnNpu("it was exported for training; export the model in evaluation mode")
    if node.op_type == "Transpose":
        shape = state.shape(name)
        order = [a for a in node.attributes.get("perm", range(len(shape))[::-1]) if shape[a] > 1]
        if order != sorted(order):
            if not _moves_channel_axis(state, view, shape, order):
                return _shuffle(state, node, view, order)
            view = TensorView(view.value, not view.channels_last)
    state.keep(node, REARRANGES)
    state.views[node.outputs[0]] = view


def _moves_channel_axis(
    state: Lowering, view: TensorView, shape: tuple[int, ...], order: list[int]
) -> bool:
    """Whether a transpose of the axes longer than 1 only takes the channels to the other end."""
    axes = sorted(order)
    if view.channels_last:
        channel_axis, moved = axes[-1], [axes[-1], *axes[:-1]]
    else:
        channel_axis, moved = axes[0], [*axes[1:], axes[0]]
    return order == moved and shape[channel_axis] == state.shape(view.value)[1]


def _shuffle(state: Lowering, node: Operator, view: TensorView, order: list[int]) -> None:
    """A transpose of two axes that the channels were split into."""
    axes, shape = sorted(order), state.shape(node.inputs[0])
    at = len(axes) - 2 if view.channels_last else 0
    groups, each = (shape[axis] for axis in axes[at : at + 2])
    axes[at : at + 2] = axes[at : at + 2][::-1]
    if order != axes or groups * each != state.shape(view.value)[1]:
        raise NotOnNpu("the NPU cannot exchange rows, columns and channels in this way")
    picks = np.arange(groups * each).reshape(groups, each).T.ravel()
    state.put(node, _pick_channels(view.value, picks), view.channels_last)


def _pick_channels(x: str, picks: np.ndarray) -> Layer:
    if not len(picks):
        raise NotOnNpu("it leaves no channels")
    return PickChannels("", (x,), (), picks)


def concat(state: Lowering, node: Operator) -> None:
    axis = node.attributes["axis"]
    like = next((name for name in node.inputs if name in state.views), node.inputs[0])
    last, size = state.channel_order(like, axis), state.shape(state.view(like).value)[2:]
    for name in node.inputs:
        state.require_float(name)
    parts = (state.arranged(x, (1, state.shape(x)[axis], *size), last) for x in node.inputs)
    state.put(node, Concat("", tuple(part.value for part in parts), ()), last)


def split(state: Lowering, node: Operator) -> None:
    axis = node.attributes.get("axis", 0)
    last, x = state.channel_order(node.inputs[0], axis), state.view(node.inputs[0]).value
    start = 0
    for index, name in enumerate(node.outputs):
        state.require_float(name)
        stop = start + state.shape(name)[axis]
        state.finish(node, state.emit(node, Slice("", (x,), (), start, stop)), last, index)
        start = stop


def gather(state: Lowering, node: Operator) -> None:
    axis = node.attributes.get("axis", 0)
    last, x = state.channel_order(node.inputs[0], axis), state.view(node.inputs[0]).value
    picks = np.arange(state.shape(x)[1])[state.constant(node, 1).ravel()]
    state.put(node, _pick_channels(x, picks), last)


def slice_(state: Lowering, node: Operator) -> None:
    name = node.inputs[0]
    view, shape = state.view(name), state.shape(name)
    starts, stops = state.constant(node, 1), state.constant(node, 2)
    axes, steps = (
        state.constant(node, 3, range(len(starts))),
        state.constant(node, 4, [1] * len(starts)),
    )
    x, last = view.value, view.channels_last
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        picks = range(shape[axis])[slice(*map(int, bounds))]
        if picks == range(shape[axis]):
            continue
        if not picks:
            raise NotOnNpu("it leaves nothing")
        if len(shape) == 4 and axis % 4 in state.image_axes(name)[1][1:]:
            view, (_, row_axis, _) = state.image_axes(name)
            rows, columns = (picks, None) if axis % 4 == row_axis else (None, picks)
            x, last = resampled(state, node, x, rows, columns), view.channels_last
        else:
            last = state.channel_order(name, axis)
            x = state.emit(node, _pick_channels(x, np.array(picks)))
    state.finish(node, x, last)


def pad(state: Lowering, node: Operator) -> None:
    name = node.inputs[0]
    if node.attributes.get("mode", "constant") != "constant" or state.constant(node, 2, 0) != 0:
        raise NotOnNpu("the NPU pads with zeros only")
    view, (channel_axis, row_axis, column_axis) = state.image_axes(name)
    amounts = np.zeros((2, len(state.shape(name))), np.int64)
    amounts[:, state.constant(node, 3, slice(None))] = state.constant(node, 1).reshape(2, -1)
    if amounts.min() < 0 or amounts[:, 0].any():
        raise NotOnNpu("the NPU neither crops nor pads the batch")
    x, channels = view.value, state.shape(view.value)[1]
    top, bottom = (0, 0) if row_axis is None else amounts[:, row_axis].tolist()
    left, right = amounts[:, column_axis].tolist()
    if top or left or bottom or right:
        x = state.emit(
            node, depthwise(np.ones((1, 1)), channels, x, pads=(top, left, bottom, right))
        )
    if amounts[:, channel_axis].any():
        picks = np.pad(np.arange(channels), amounts[:, channel_axis], constant_values=-1)
        x = state.emit(node, _pick_channels(x, picks))
    state.finish(node, x, view.channels_last)


RULES = {
    **dict.fromkeys((*LAYOUT_OPERATORS, "Cast"), rearrange),
    **dict.fromkeys(("Add", "Sub", "Sum"), add),
    **dict.fromkeys(("Mul", "Div"), multiply),
    **dict.fromkeys(("Max", "Min"), extreme),
    **dict.fromkeys(_FINISHES, activation),
    "PRelu": prelu,
    "Clip": clip,
    "BatchNormalization": batch_norm,
    "DequantizeLinear": dequantize,
    "Concat": concat,
    "Split": split,
    "Gather": gather,
    "Slice": slice_,
    "Pad": pad,
}
