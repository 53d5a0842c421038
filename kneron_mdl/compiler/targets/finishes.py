"""What every target asks of a fixed-point finish."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Add, Conv, FixedFinish, Layer, Pass, SummingLayer
from kneron_mdl.npu_sim.lifting.channels import per_channel


def every(channels: int, value: int) -> np.ndarray:
    """One number for every channel."""
    return np.full(channels, value, np.int32)


def has_neutral_sums(finish: FixedFinish) -> bool:
    """Whether the sums reach the scale and the activation as they are."""
    return not (
        finish.sum_shift.any()
        or finish.bias_shift.any()
        or finish.sum_gain.any()
        or finish.bias.any()
    )


def has_activation(finish: FixedFinish) -> bool:
    """For a legal finish, which has a gain exactly when it has an activation."""
    return finish.gain is not None


def channels_of(finish: FixedFinish, part: slice) -> FixedFinish:
    """The finish of some of the channels."""
    return per_channel([finish], lambda arrays: arrays[0][part])


def is_never_negative(layer: Layer, inputs_never_are: bool) -> bool:
    """For a layer that a target has accepted: one with a legal finish, or one that moves bytes."""
    if not isinstance(layer, SummingLayer) or not isinstance(finish := layer.finish, FixedFinish):
        return inputs_never_are
    mirrors = finish.scale is not None and bool((finish.scale.factor < 0).any())
    copies = isinstance(layer, Conv) and layer.is_depthwise and layer.weights.min() >= 0
    keeps_sign = (
        (copies or isinstance(layer, Add | Pass)) and not mirrors and finish.bias.min() >= 0
    )
    return finish.low is not None or (inputs_never_are and keeps_sign)


def check_within(what: str, values: np.ndarray, low: int, high: int) -> None:
    """Raise unless all values lie in the range that the chip's field for `what` holds."""
    wrong = values[(values < low) | (values > high)]
    if wrong.size:
        allowed = f"only {low}" if low == high else f"{low} to {high}"
        raise UnsupportedError(f"its {what} is {wrong[0]}; the chip has {allowed}")


def check_among(what: str, values: np.ndarray, allowed: Sequence[int]) -> None:
    """Raise unless the chip's field for `what` has a code for each of the values."""
    if wrong := set(values.tolist()).difference(allowed):
        choices = ", ".join(map(str, allowed))
        raise UnsupportedError(f"its {what} is {min(wrong)}; the chip has {choices}")
