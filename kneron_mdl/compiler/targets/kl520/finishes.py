"""Finishes in the one form that the KL520's weight records and stage registers can state."""

from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Add, FixedFinish, GlobalSum, Layer, Multiplier, Pass
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.npu_sim.kl520.records import BN_SHIFTS, SLOPE_SHIFT, SUM_SHIFTS

MAX_SUM_GAIN, MAX_GAIN = 7, 3
AVERAGE_SHIFT = 23  # global pooling shifts by this less `GAP.shift`


def every(channels: int, value: int) -> np.ndarray:
    return np.full(channels, value, np.int32)


def unit_scale(channels: int) -> Multiplier:
    return Multiplier(every(channels, 1 << 14), every(channels, 14))


def has_activation(finish: FixedFinish) -> bool:
    """For a legal finish, which has a gain exactly when it has an activation."""
    return finish.gain is not None


def has_neutral_sums(finish: FixedFinish) -> bool:
    return not (finish.sum_shift.any() or finish.sum_gain.any() or finish.bias.any())


def only_stores(finish: FixedFinish) -> bool:
    """Whether a legal finish leaves the sums as they are, a global sum aside."""
    return has_neutral_sums(finish) and not finish.scale and not has_activation(finish)


def channels_of(finish: FixedFinish, part: slice) -> FixedFinish:
    """The finish of some of the channels."""

    def cut(item: Any) -> Any:
        if isinstance(item, FixedFinish | Multiplier | GlobalSum):
            return replace(item, **{name: cut(field) for name, field in vars(item).items()})
        return item[part] if isinstance(item, np.ndarray) else item

    return cut(finish)


def is_never_negative(layer: Layer, inputs_never_are: bool) -> bool:
    """For a layer with a legal finish, or with none."""
    finish = getattr(layer, "finish", None)
    if finish is None:
        return inputs_never_are
    mirrors = finish.scale is not None and bool((finish.scale.factor < 0).any())
    keeps_sign = isinstance(layer, Add | Pass) and not mirrors
    return finish.low is not None or (inputs_never_are and keeps_sign)


def legal_finish(finish: FixedFinish) -> FixedFinish:
    """A finish with the same results whose every number fits its field on the chip.

    An activation always has `gain`, and either `slope` or `low` = 0; `high` is the ReLU6 clamp.
    """
    _among("sum_shift", finish.sum_shift, sorted(SUM_SHIFTS.values()))
    _within("sum_gain", finish.sum_gain, 0, MAX_SUM_GAIN)
    _within("bias", finish.bias, INT16_MIN, INT16_MAX)
    _within("bias_shift", finish.bias_shift, 0, 0)
    _among("width in bits", np.array([finish.bits]), [8, 16])
    if finish.scale:
        _within("scale factor", finish.scale.factor, INT16_MIN, INT16_MAX)
        _among("scale shift", finish.scale.shift, sorted(BN_SHIFTS.values()))
    if finish.global_sum:
        _check_global_sum(finish.global_sum)
    return _legal_activation(finish)


def _legal_activation(finish: FixedFinish) -> FixedFinish:
    channels = len(finish.bias)
    gain = every(channels, 0) if finish.gain is None else finish.gain
    _within("gain", gain, 0, MAX_GAIN)
    lowest, highest = INT16_MIN >> gain, INT16_MAX >> gain
    low = lowest if finish.low is None else np.maximum(finish.low, lowest)
    high = highest if finish.high is None else np.minimum(finish.high, highest)
    # The chip saturates before the gain. The low bits that this clears show only in 16 bits.
    wide = finish.bits == 16 or finish.global_sum is not None
    if wide and gain.any() and (finish.high is None or (finish.high > highest)[gain > 0].any()):
        raise UnsupportedError("a 16-bit result with a gain needs an upper limit of 32767 >> gain")
    limited = bool((high < highest).any())
    if not low.any() and not finish.slope:
        clamp = int(high.max())
        if limited and (clamp < 0 or (np.minimum(highest, clamp) != high).any()):
            raise UnsupportedError("its upper limits differ by channel; the chip has one a layer")
        kept = high if limited or (wide and gain.any()) else None
        return replace(finish, low=low, high=kept, gain=gain)
    if limited or (low > lowest).any():
        raise UnsupportedError(
            "the chip's activations are a slope, or limits from 0; these limits are neither"
        )
    if not finish.slope and not gain.any():
        return replace(finish, low=None, high=None, gain=None)
    slope = finish.slope or Multiplier(
        every(channels, 1 << SLOPE_SHIFT), every(channels, SLOPE_SHIFT)
    )
    _within("slope factor", slope.factor, INT16_MIN, INT16_MAX)
    _among("slope shift", slope.shift, [SLOPE_SHIFT])
    kept = highest if wide and gain.any() else None
    return replace(finish, slope=slope, low=None, high=kept, gain=gain)


def clamp_of(finish: FixedFinish) -> int | None:
    """The ReLU6 limit of a legal finish, if it limits more than saturation does."""
    if (
        finish.high is None
        or finish.gain is None
        or (finish.high >= INT16_MAX >> finish.gain).all()
    ):
        return None
    return int(finish.high.max())


def _check_global_sum(total: GlobalSum) -> None:
    factor, shift = total.multiplier.factor, total.multiplier.shift
    _within("shift of the global sum", total.shift, 0, 0)
    _within("global factor", factor, 0, INT16_MAX)
    _within("shift of the global factor", shift, 0, AVERAGE_SHIFT)
    if np.ptp(factor) or np.ptp(shift):
        raise UnsupportedError("its global factors differ by channel; the chip has one a layer")


def _within(what: str, values: np.ndarray, low: int, high: int) -> None:
    wrong = values[(values < low) | (values > high)]
    if wrong.size:
        allowed = f"only {low}" if low == high else f"{low} to {high}"
        raise UnsupportedError(f"its {what} is {wrong[0]}; the chip has {allowed}")


def _among(what: str, values: np.ndarray, allowed: list[int]) -> None:
    if wrong := set(values.tolist()).difference(allowed):
        choices = ", ".join(map(str, allowed))
        raise UnsupportedError(f"its {what} is {min(wrong)}; the chip has {choices}")
