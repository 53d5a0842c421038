"""Rewrites for layers that treat every pixel alike."""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.float_layers import PickChannels
from kneron_mdl.compiler.rewrites.fitting import Fitting
from kneron_mdl.compiler.support import NotOnNpu, float_finish
from kneron_mdl.compiler.walker import in_place_of
from kneron_mdl.graph import Conv, FloatFinish, Layer, Pass, Slice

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
