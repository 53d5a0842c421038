"""Rules for functions of one value that no finish holds, however an exporter has spelled them."""

from dataclasses import replace

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.float_layers import Curve
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.importing.operands import hidden_limit
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.graph import Operator

CURVES = (
    *("Sigmoid", "Tanh", "HardSwish", "Swish", "Gelu", "Mish", "Elu", "Selu", "Celu", "Softplus"),
    *("Softsign", "Erf", "Exp", "Log", "Sqrt", "Pow", "Reciprocal", "Sin", "Cos", "Atan", "Where"),
)
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_STEPS = frozenset(
    (
        *CURVES,
        *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Max", "Min", "Clip", "Identity"),
        *("Relu", "LeakyRelu", "PRelu", "HardSigmoid"),
        *_COMPARISONS,
    )
)
_MAX_STEPS = 48  # GELU by its tanh formula has 9, and three times that with quantisation
_LABELS = {"Swish": "SiLU", "HardSwish": "hard swish", "Gelu": "GELU", "Mish": "Mish"}
_NEWEST_OPSET = 24  # the first with all of those


def curve(state: Lowering, node: Operator) -> None:
    """Ramps for the whole function of one tensor that it is part of, however that is spelled."""
    if not try_curve(state, node):
        raise NotOnNpu("the NPU has functions of one tensor only")


def continues_curve(state: Lowering, node: Operator) -> bool:
    """Whether a node only takes the result of a curve further."""
    tensors = _tensors(state, node)
    computes = node.op_type in _STEPS and node.op_type not in ("Identity", *_COMPARISONS)
    return computes and len(tensors) == 1 and _is_spare_curve(state, *tensors)


def try_curve(state: Lowering, node: Operator) -> bool:
    """Replace a node by a curve of the nearest tensor that all its operands come from."""
    state.refuse_in_tail(node)
    constants: dict[str, np.ndarray] = {}
    steps, pending = [node], _tensors(state, node)
    while len(pending) > 1 or _is_spare_curve(state, *pending):
        latest = max(pending, key=lambda name: state.order.get(name, -1))
        step = _step(state, latest, constants)
        if step is None or len(steps) == _MAX_STEPS:
            return False
        steps.insert(0, step)
        pending = (pending - {latest}) | (_tensors(state, step) - constants.keys())
    (root,) = pending
    view = state.view(root)
    if state.shape(root) != state.shape(node.outputs[0]):
        return False
    for name in {x for step in steps for x in step.inputs if x in state.constants}:
        array = state.constants[name]
        if array.size == 1:
            constants[name] = array.reshape(())
        else:
            constants[name] = state.per_channel(root, view, array)[:, None, None]
    layer = Curve("", (view.value,), (), "", root, tuple(steps), constants)
    label = _label(layer, state.shape(view.value)[1])
    state.put(node, replace(layer, label=label), view.channels_last)
    state.curves.add(node.outputs[0])
    return True


def _tensors(state: Lowering, node: Operator) -> set[str]:
    return {name for name in node.inputs if name and name not in state.constants}


def _is_spare_curve(state: Lowering, name: str) -> bool:
    return name in state.curves and state.reader_counts[name] == 1


def _step(state: Lowering, name: str, constants: dict[str, np.ndarray]) -> Operator | None:
    """The operator that makes a tensor, if a curve may hold it."""
    maker = state.makers.get(name)
    if not isinstance(maker, Operator) or maker.name in state.on_host:
        return None
    quantize = maker.op_type == "DequantizeLinear" and state.maker(
        maker.inputs[0], "QuantizeLinear"
    )
    if not quantize or name not in state.views:
        return maker if maker.op_type in _STEPS and not maker.domain else None
    limit = state.constant(maker, 1), state.constant(maker, 2, 0)
    high = hidden_limit(*limit, state.values[maker.inputs[0]].dtype)
    if high is None:
        return Operator(maker.name, quantize.inputs[:1], (name,), "Identity")
    ends = {f"{name}/low": np.zeros((), np.float32), f"{name}/high": np.array(high, np.float32)}
    constants.update(ends)
    return Operator(maker.name, (quantize.inputs[0], *ends), (name,), "Clip")


def _label(layer: Curve, channels: int) -> str:
    x = np.tile(np.linspace(-4, 4, 9, dtype=np.float32), (1, channels, 1, 1))
    y = layer.evaluate([x])
    for op_type, label in _LABELS.items():
        known = Operator("", ("x",), ("y",), op_type, opset=_NEWEST_OPSET)
        if np.allclose(y, cpu_ops.run_operator(known, [x])[0], atol=2e-3):
            return label
    kinds = [step.op_type for step in layer.steps]
    return ", ".join(dict.fromkeys([kind for kind in kinds if kind in CURVES] or kinds))
