"""Views and small changes of a layer's weights and finish."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Conv, Dense, FloatFinish, Layer, SummingLayer

AnyLayer = TypeVar("AnyLayer", bound=Layer)
Weighted = TypeVar("Weighted", bound=Conv | Dense)


def weights_by_channel(layer: Conv | Dense, channels: int) -> np.ndarray:
    """The weights as (groups, outputs of a group, inputs of a group, taps)."""
    groups = layer.groups if isinstance(layer, Conv) else 1
    return layer.weights.reshape(groups, len(layer.weights) // groups, channels // groups, -1)


def own_finish(layer: SummingLayer) -> FloatFinish:
    """The finish of a layer, which must be float."""
    if not isinstance(layer.finish, FloatFinish):
        raise InputError(f"layer {layer.name}: expected a float layer, not fixed point")
    return layer.finish


def with_finish(layer: AnyLayer, finish: FloatFinish) -> AnyLayer:
    """A summing layer with another finish."""
    return replace(layer, finish=finish)  # type: ignore[call-arg]


def with_scale_folded(layer: Weighted) -> Weighted:
    """The same float layer, with the scale of its finish in the weights."""
    finish = layer.finish
    if not isinstance(finish, FloatFinish) or finish.scale is None:
        return layer
    weights = layer.weights * finish.scale.reshape(-1, *[1] * (layer.weights.ndim - 1))
    return replace(layer, weights=weights, finish=replace(finish, scale=None))  # type: ignore[return-value]
