"""Finishes in the one form that the KL520's weight records and stage registers can state."""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.finishes import (
    check_among,
    check_within,
    every,
    has_activation,
    has_neutral_sums,
)
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import FixedFinish, GlobalSum, Multiplier
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.npu_sim.kl520.records import BN_SHIFTS, SLOPE_SHIFT, SUM_SHIFTS

MAX_SUM_GAIN, MAX_GAIN = 7, 3
AVERAGE_SHIFT = 23  # global pooling shifts by this less `GAP.shift`


def unit_scale(channels: int) -> Multiplier:
    return Multiplier(every(channels, 1 << 14), every(channels, 14))


def only_stores(finish: FixedFinish) -> bool:
    """Whether a legal finish leaves the sums as they are, a global sum aside."""
    return has_neutral_sums(finish) and not finish.scale and not has_activation(finish)


def legal_finish(finish: FixedFinish) -> FixedFinish:
    """A finish with the same results whose every number fits its field on the chip.

    An activation always has `gain`, and either `slope` or `low` = 0; `high` is the ReLU6 clamp.
    """
    check_among("sum_shift", finish.sum_shift, sorted(SUM_SHIFTS.values()))
    check_within("sum_gain", finish.sum_gain, 0, MAX_SUM_GAIN)
    check_within("bias", finish.bias, INT16_MIN, INT16_MAX)
    check_within("bias_shift", finish.bias_shift, 0, 0)
    check_among("width in bits", np.array([finish.bits]), [8, 16])
    if finish.scale:
        check_within("scale factor", finish.scale.factor, INT16_MIN, INT16_MAX)
        check_among("scale shift", finish.scale.shift, sorted(BN_SHIFTS.values()))
    if finish.global_sum:
        _check_global_sum(finish.global_sum)
    return _legal_activation(finish)


def _legal_activation(finish: FixedFinish) -> FixedFinish:
    channels = len(finish.bias)
    gain = every(channels, 0) if finish.gain is None else finish.gain
    check_within("gain", gain, 0, MAX_GAIN)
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
    check_within("slope factor", slope.factor, INT16_MIN, INT16_MAX)
    check_among("slope shift", slope.shift, [SLOPE_SHIFT])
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
    check_within("shift of the global sum", total.shift, 0, 0)
    check_within("global factor", factor, 0, INT16_MAX)
    check_within("shift of the global factor", shift, 0, AVERAGE_SHIFT)
    if np.ptp(factor) or np.ptp(shift):
        raise UnsupportedError("its global factors differ by channel; the chip has one a layer")
