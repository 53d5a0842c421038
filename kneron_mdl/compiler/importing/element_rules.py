"""Rules for the operators that work on each element."""

import contextlib
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from kneron_mdl.compiler.float_layers import PickChannels, Product
from kneron_mdl.compiler.importing.curves import CURVES, curve, try_curve
from kneron_mdl.compiler.importing.lowering import Lowering, TensorView, image_shape
from kneron_mdl.compiler.importing.operands import hidden_limit
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Add, FloatFinish, Operator, Pass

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
    arrays = {key: np.asarray(x) for key, x in constants.items() if x is not None}
    view = _view_for(state, name, arrays.values())
    fields: dict[str, Any] = {key: state.per_channel(name, view, x) for key, x in arrays.items()}
    if not all(np.isfinite(array).all() for array in fields.values()):
        raise InputError("its constants lead to NaN or infinity")
    state.put(node, Pass("", (view.value,), (), FloatFinish(**fields)), view.channels_last)


def _view_for(state: Lowering, name: str, constants: Collection[np.ndarray]) -> TensorView:
    """The tensor's own view, or else one whose channels are the axis along which these vary."""
    shape = state.shape(name)
    axes = {len(shape) - x.ndim + i for x in constants for i, n in enumerate(x.shape) if n > 1}
    at_hand = name in state.views or name in state.moved
    if not at_hand or state.node.name in state.tail or not state.is_image(name):
        return state.view(name)
    if name in state.views:
        with contextlib.suppress(NotOnNpu):
            for constant in constants:
                state.per_channel(name, state.views[name], constant)
            return state.views[name]
    if axes in ({1}, {len(shape) - 1}):
        return state.arranged(name, image_shape(shape, axes != {1}), axes != {1})
    return state.view(name)


def activation(state: Lowering, node: Operator) -> None:
    """A step for each channel, which joins the layer before it."""
    _step(state, node, node.inputs[0], **_FINISHES[node.op_type](node.attributes))


def prelu(state: Lowering, node: Operator) -> None:
    """One constant slope a channel."""
    _step(state, node, node.inputs[0], slope=state.constant(node, 1))


def clip(state: Lowering, node: Operator) -> None:
    """Constant limits, one pair a channel."""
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
    """With a constant for each channel, or of two tensors."""
    if len(node.inputs) != 2:
        raise NotOnNpu("the NPU compares one tensor with one constant only")
    name, constant = _tensor_and_constant(state, node)
    if constant is None:
        _compare(state, node)
    elif node.op_type == "Max":
        _limit(state, node, name, constant, np.inf)
    else:
        _limit(state, node, name, -np.inf, constant)


def _compare(state: Lowering, node: Operator) -> None:
    # Old TensorFlow models write a leaky ReLU as max(x, slope * x).
    for name, other in (node.inputs, node.inputs[::-1]):
        if node.op_type == "Max" and (product := state.maker(other, "Mul")):
            scaled, slope = _tensor_and_constant(state, product)
            if scaled == name and slope is not None and (slope <= 1).all():
                return _step(state, node, name, slope=slope)
    if not try_curve(state, node):
        values, full, last = _operands(state, node)
        a, b = (expanded(state, x, full) for x in values)
        if node.op_type == "Max":
            return state.finish(node, larger(state, a, b), last)
        state.put(node, Add("", (a, negated(state, _excess(state, a, b))), (), FloatFinish()), last)


def larger(state: Lowering, a: str, b: str) -> str:
    """The maximum of two values, as a + relu(b - a)."""
    return state.emit(Add("", (a, _excess(state, b, a)), (), FloatFinish()))


def _excess(state: Lowering, a: str, b: str) -> str:
    rectified = FloatFinish(low=np.zeros(state.shape(a)[1], np.float32))
    return state.emit(Add("", (a, negated(state, b)), (), rectified))


def _tensor_and_constant(state: Lowering, node: Operator) -> tuple[str, np.ndarray | None]:
    first, second = node.inputs
    if first in state.constants:
        return second, state.constants[first]
    return first, state.constants.get(second)


def batch_norm(state: Lowering, node: Operator) -> None:
    """In evaluation mode; folded into a neighbour's weights where possible."""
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
    """By a constant for each channel. `Mul` also takes two tensors, which become ramps."""
    name, constant = _tensor_and_constant(state, node)
    if constant is not None and (node.op_type == "Mul" or name == node.inputs[0]):
        return _step(state, node, name, scale=1 / constant if node.op_type == "Div" else constant)
    if try_curve(state, node):
        return None
    if node.op_type == "Div":
        raise NotOnNpu("the NPU divides by constants only")
    values, full, last = _operands(state, node)
    a, b = sorted(values, key=lambda x: -math.prod(state.shape(x)))
    if state.shape(b)[1:] not in ((full[1], 1, 1), (1, *full[2:])):
        b = expanded(state, b, full)
    state.put(node, Product("", (expanded(state, a, full), b), ()), last)


def add(state: Lowering, node: Operator) -> None:
    """With a constant for each channel, or of tensors that broadcast."""
    sign = -1 if node.op_type == "Sub" else 1
    if len(node.inputs) == 2:
        name, constant = _tensor_and_constant(state, node)
        if constant is not None and name == node.inputs[0]:
            return _step(state, node, name, bias=sign * constant)
        if constant is not None:
            return _step(state, node, name, scale=sign, bias=constant)
    if node.op_type == "Add" and (parametric := _prelu_as_sum(state, node)):
        return _step(state, node, parametric[0], slope=parametric[1])
    values, full, last = _operands(state, node)
    total, *others = (expanded(state, x, full) for x in values)
    for other in others:
        other = negated(state, other) if sign < 0 else other
        total = state.emit(Add("", (total, other), (), FloatFinish()))
    state.finish(node, total, last)


def negated(state: Lowering, x: str) -> str:
    """Minus a value."""
    finish = FloatFinish(scale=np.full(state.shape(x)[1], -1, np.float32))
    return state.emit(Pass("", (x,), (), finish))


def _operands(state: Lowering, node: Operator) -> tuple[list[str], tuple[int, ...], bool]:
    """A value for each tensor, the shape to which they broadcast, and whether channels are last."""
    result = state.shape(node.outputs[0])
    names = node.inputs if node.name in state.tail else _before_expanding(state, node)
    like = max(names, key=lambda x: (x in state.views, math.prod(state.shape(x))))
    view = state.view(like)
    for name in names:
        state.require_float(name)
    if all(math.prod(state.shape(name)) == math.prod(result) for name in names):
        full = state.shape(view.value)
        shapes = [full] * len(names)
    else:
        state.refuse_in_tail(node)
        if len(state.shape(like)) != len(result) or result[0] != 1:
            raise NotOnNpu("the NPU broadcasts over channels, rows and columns only")
        view, axes = state.image_axes(like)
        own = [(1,) * (len(result) - len(x)) + x for x in (result, *map(state.shape, names))]
        full, *shapes = ((1, *(1 if a is None else x[a] for a in axes)) for x in own)
    pairs = zip(names, shapes, strict=True)
    values = [state.arranged(*pair, view.channels_last).value for pair in pairs]
    return values, full, view.channels_last


def _before_expanding(state: Lowering, node: Operator) -> tuple[str, ...]:
    """The operands, less any `expand_as` that broadcasting does anyway."""
    expansions = (state.maker(name, "Expand") for name in node.inputs)
    names = tuple(
        x.inputs[0] if x else name for x, name in zip(expansions, node.inputs, strict=True)
    )
    is_whole = state.shape(node.outputs[0]) in map(state.shape, names)
    return names if is_whole and state.constants.keys().isdisjoint(names) else node.inputs


def expanded(state: Lowering, x: str, full: tuple[int, ...]) -> str:
    """A value broadcast to a shape."""
    channels, rows, columns = (np.arange(full[i]) % state.shape(x)[i] for i in (1, 2, 3))
    x = state.resampled(x, rows, columns)
    return x if state.shape(x) == full else state.emit(PickChannels("", (x,), (), channels))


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


def dequantize(state: Lowering, node: Operator) -> None:
    """Drop a quantise-dequantise pair, but keep the ReLU that its range may stand for."""
    quantize = state.maker(node.inputs[0], "QuantizeLinear")
    if quantize is None:
        raise NotOnNpu("its input is an integer tensor of the host")
    scale, zero_point = state.constant(node, 1), state.constant(node, 2, np.zeros(()))
    same = np.array_equal(scale, state.constant(quantize, 1))
    if not same or not np.array_equal(zero_point, state.constant(quantize, 2, np.zeros(()))):
        raise NotOnNpu("it does not undo the quantisation before it")
    name = quantize.inputs[0]
    view = state.view(name)
    high = hidden_limit(scale, zero_point, state.values[node.inputs[0]].dtype)
    if high is not None and name not in state.inputs:
        return _step(state, node, name, low=0, high=high)
    state.finish(node, view.value, view.channels_last)


RULES = {
    **dict.fromkeys(_FINISHES, activation),
    "PRelu": prelu,
    "Clip": clip,
    "BatchNormalization": batch_norm,
    **dict.fromkeys(("Add", "Sub", "Sum"), add),
    **dict.fromkeys(("Mul", "Div"), multiply),
    **dict.fromkeys(("Max", "Min"), extreme),
    **dict.fromkeys(CURVES, curve),
    "DequantizeLinear": dequantize,
}
