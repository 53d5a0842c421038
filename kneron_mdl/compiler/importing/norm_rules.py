"""Rules for normalising by a tensor's own mean and variance."""

import math

import numpy as np

from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.importing.element_rules import expanded, negated
from kneron_mdl.compiler.importing.lowering import Lowering, TensorView
from kneron_mdl.compiler.support import NotOnNpu
from kneron_mdl.graph import Add, Conv, FloatFinish, Layer, Operator, Pass


def instance_norm(state: Lowering, node: Operator) -> None:
    """By means, curves and a product. So is a group norm, as PyTorch exports it."""
    name = node.inputs[0]
    state.refuse_in_tail(node)
    groups, view = state.shape(name)[1], state.views.get(name)
    channels = state.shape(view.value)[1] if view else 0
    if (
        not view
        or not state.has_order(view, False)
        or channels % groups
        or not state.is_image(name)
    ):
        view, channels = TensorView(state.image(name)), groups
    members = np.arange(channels) // (channels // groups)
    mean: list[Layer] = [Pass("", (), (), FloatFinish(global_average=True))]
    if groups < channels:
        mean.append(_mixing((members[:, None] == members) * groups / channels))
    scale, bias = (state.constant(node, index)[members] for index in (1, 2))
    _normalize(state, node, view, mean, FloatFinish(scale, bias))


def layer_norm(state: Lowering, node: Operator) -> None:
    """Over each pixel's channels, by means, curves and a product."""
    name = node.inputs[0]
    state.refuse_in_tail(node)
    state.require_float(name)
    shape = state.shape(name)
    over_last = math.prod(shape[node.attributes.get("axis", -1) :]) == shape[-1]
    if not over_last or any(node.outputs[1:]) or not state.is_image(name):
        raise NotOnNpu("the NPU normalises over each pixel's channels only")
    view = state.channels_at_the_end(name)
    scale, bias = (
        state.per_channel(name, view, np.asarray(state.constant(node, i, 0))) for i in (1, 2)
    )
    mean = _mixing(np.full((1, shape[-1]), 1 / shape[-1]))
    _normalize(state, node, view, [mean], FloatFinish(scale, bias))


def _mixing(matrix: np.ndarray) -> Conv:
    return Conv("", (), (), matrix.astype(np.float32)[..., None, None], FloatFinish())


def _normalize(
    state: Lowering, node: Operator, view: TensorView, mean: list[Layer], finish: FloatFinish
) -> None:
    x, epsilon = view.value, np.array(node.attributes.get("epsilon", 1e-5), np.float32)
    shift = expanded(state, negated(state, state.emit_chain(x, mean)), state.shape(x))
    centred = state.emit(Add("", (x, shift), (), FloatFinish()))
    square = Curve("", (), (), "square", "x", (Operator("", ("x", "x"), ("y",), "Mul"),), {})
    steps = (
        Operator("", ("x",), ("size",), "Abs"),
        Operator("", ("size", "epsilon"), ("variance",), "Add"),
        Operator("", ("variance",), ("deviation",), "Sqrt"),
        Operator("", ("deviation",), ("y",), "Reciprocal"),
    )
    inverse_root = Curve("", (), (), "inverse root", "x", steps, {"epsilon": epsilon})
    factor = state.emit_chain(centred, [square, *mean, inverse_root])
    normal = state.emit(Product("", (centred, factor), ()))
    state.put(node, Pass("", (normal,), (), finish), view.channels_last)


RULES = {"InstanceNormalization": instance_norm, "LayerNormalization": layer_norm}
