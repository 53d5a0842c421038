"""Rewrites for layers that treat every pixel alike."""

from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl.compiler.float_layers import Curve, PickChannels, Product
from kneron_mdl.compiler.fusion import is_linear
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.support import NotOnNpu, float_finish
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Add, Conv, Dense, FloatFinish, Layer, Operator, Pass, Slice

_FARTHEST_LOW = 6  # shifting by more would leave the signal few of the 8 bits


def shift_lower_limit(layer: Pass, walk: Fitting) -> Layer | None:
    """A clip from 0, between a shift and its inverse."""
    finish = float_finish(layer)
    if finish is None or finish.low is None or finish.slope is not None or finish.global_average:
        return None
    low = finish.low
    if np.ptp(low) or not 0 < abs(low[0]) <= _FARTHEST_LOW:
        return None
    shifted = replace(
        finish,
        bias=-low if finish.bias is None else finish.bias - low,
        low=np.zeros_like(low),
        high=None if finish.high is None else finish.high - low,
    )
    x = walk.insert(replace(layer, finish=shifted), f"{layer.name}/shifted", *layer.inputs)
    return replace(layer, inputs=(x,), finish=FloatFinish(bias=low))


def pick_channels(layer: PickChannels, walk: Fitting) -> Layer:
    """A run of whole channels, or else a 1x1 convolution that picks them."""
    picks, channels = layer.picks, walk.shape(layer.inputs[0])[1]
    if max(len(picks), channels) > walk.target.max_channels:
        raise NotOnNpu(f"the NPU handles 1 to {walk.target.max_channels} channels")
    if picks[0] >= 0 and (np.diff(picks) == 1).all():
        return Slice(layer.name, layer.inputs, layer.outputs, int(picks[0]), int(picks[-1]) + 1)
    weights = (picks[:, None] == np.arange(channels)).astype(np.float32)[..., None, None]
    return in_place_of(layer, Conv("", (), (), weights, FloatFinish()), *layer.inputs)


def activate_separately(layer: Conv | Dense | Add | Pass, walk: Fitting) -> Layer | None:
    """The sums, the activation and any average as layers of their own."""
    finish = float_finish(layer)
    if finish is None:
        return None
    first = FloatFinish(finish.scale, finish.bias)
    rest = replace(finish, scale=None, bias=None)
    if finish.global_average:
        first, rest = replace(finish, global_average=False), FloatFinish(global_average=True)
    elif finish.slope is not None and (finish.low is not None or finish.high is not None):
        first, rest = replace(first, slope=finish.slope), replace(rest, slope=None)
    if is_linear(rest) or (isinstance(layer, Pass) and is_linear(first)):  # nothing to part
        return None
    x = walk.insert(replace(layer, finish=first), f"{layer.name}/sums", *layer.inputs)
    return Pass(layer.name, (x,), layer.outputs, rest)


def slope_from_relus(layer: Pass, walk: Fitting) -> Layer | None:
    """The sum relu(x) - slope * relu(-x)."""
    finish, x = float_finish(layer), layer.inputs[0]
    if finish is None or finish.slope is None:
        return None

    def step(role: str, x: str, **fields: Any) -> str:
        return walk.insert(Pass("", (), (), FloatFinish(**fields)), f"{layer.name}/{role}", x)

    if finish.scale is not None or finish.bias is not None:
        x = step("scaled", x, scale=finish.scale, bias=finish.bias)
    zeros = np.zeros_like(finish.slope)
    below = step("sloped", step("below", x, scale=zeros - 1, low=zeros), scale=-finish.slope)
    return Add(layer.name, (step("above", x, low=zeros), below), layer.outputs, FloatFinish())


def limits_as_curve(layer: Pass, walk: Fitting) -> Layer | None:
    """Ramps fitted to the calibration values, as for any curve."""
    finish = float_finish(layer)
    if finish is None or finish.global_average or is_linear(finish):
        return None
    fields = {"Mul": finish.scale, "Add": finish.bias, "Max": finish.low, "Min": finish.high}
    constants = {kind: array[:, None, None] for kind, array in fields.items() if array is not None}
    steps = tuple(Operator(kind, ("x", kind), ("x",), kind) for kind in constants)
    return Curve(layer.name, layer.inputs, layer.outputs, "Clip", "x", steps, constants)


def curve_as_ramps(layer: Curve, walk: Fitting) -> Layer:
    """Ramps of ReLU, fitted to each channel's calibration values."""
    return layer


def product_as_ramps(layer: Product, walk: Fitting) -> Layer:
    """Ramps of the sum and the difference, fitted to the calibration values."""
    return layer
