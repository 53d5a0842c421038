"""Finishes in the one form that the KL720's weight records can state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets.finishes import check_among, check_within, every
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, Dense, FixedFinish, GlobalSum, Layer
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.npu_sim.kl720 import sizes

SLOPE_BITS = 24  # a slope's shift is this less its record's exponent
SLOPE_SHIFT = 17  # the one that a board result confirms
MAX_PRODUCT_SHIFT, MAX_TOTAL_SHIFT = 15, 30


def float_refusal(layer: Layer, source: Sequence[int]) -> str | None:
    """Why the chip cannot finish a float layer in this way; None if it can."""
    finish = float_finish(layer)
    if finish is None:
        return None
    if finish.low is not None or finish.high is not None:
        if finish.low is None or finish.low.any() or finish.slope is not None:
            return "the NPU clips from 0 upwards only, and then has no slope"
        if finish.high is not None and (finish.high.min() <= 0 or np.ptp(finish.high)):
            return "the NPU has one upper limit for all channels, above 0"
    if finish.slope is None:
        return None
    if np.ptp(finish.slope) or not 0 <= finish.slope[0] * 2**SLOPE_SHIFT <= INT16_MAX:
        return "the NPU has one slope for a layer, from 0 to just under 0.25"
    window = (
        layer.kernel if isinstance(layer, Conv) else source[2:] if isinstance(layer, Dense) else ()
    )
    return "a kernel in several passes has no slope" if max(window, default=1) > 3 else None


def legal_finish(finish: FixedFinish, sum_shifts: Sequence[int]) -> FixedFinish:
    """A finish with the same results whose every number fits its field on the chip.

    An activation always has `gain`, and either `slope` or `low` = 0. `high` is only a mark.
    """
    check_among("sum_shift", finish.sum_shift, sum_shifts)
    check_within("sum_gain", finish.sum_gain, 0, 0)
    check_within("bias", finish.bias, INT16_MIN, INT16_MAX)
    check_within("bias_shift", finish.bias_shift, -sizes.MAX_FINE_GAIN, 0)
    check_among("width in bits", np.array([finish.bits]), [8])
    gain = every(len(finish.bias), 0) if finish.gain is None else finish.gain
    check_within("gain", gain, 0, sizes.MAX_RELU_GAIN)
    limited = finish.high is not None and (finish.high << gain < sizes.SATURATION).any()
    rectifies = finish.low is not None
    if finish.scale or limited or (finish.low is not None and (finish.low.any() or finish.slope)):
        raise UnsupportedError("the chip's stages are a bias, a shift, and a ReLU or a slope")
    if finish.slope:
        check_within("slope factor", finish.slope.factor, 0, INT16_MAX)
        check_within("slope shift", finish.slope.shift, SLOPE_BITS - 15, SLOPE_BITS)
        if np.ptp(finish.slope.factor) or np.ptp(finish.slope.shift):
            raise UnsupportedError("its slopes differ by channel; the chip has one a layer")
    elif not rectifies and gain.any():
        raise UnsupportedError("the chip has a gain only behind a ReLU or a slope")
    activates = rectifies or finish.slope is not None
    if finish.global_sum:
        _check_global_sum(finish.global_sum, activates)
    high = sizes.SATURATION >> gain if rectifies and finish.high is not None else None
    return replace(finish, high=high, gain=gain if activates else None)


def without_relu(finish: FixedFinish) -> FixedFinish:
    """The legal finish that gives the same results once a plain ReLU has followed."""
    shift = finish.bias_shift - (0 if finish.gain is None else finish.gain)
    if finish.slope or shift.min() < -sizes.MAX_FINE_GAIN:
        raise UnsupportedError("a kernel in several passes has no slope, and no gain of its own")
    return replace(finish, bias_shift=shift, low=None, high=None, gain=None)


def only_relu(finish: FixedFinish) -> FixedFinish:
    """What follows `without_relu`."""
    zeros = every(len(finish.bias), 0)
    high = None if finish.high is None else zeros + sizes.SATURATION
    return replace(FixedFinish.neutral(len(zeros)), low=zeros, high=high, gain=zeros)


def _check_global_sum(total: GlobalSum, activates: bool) -> None:
    check_among("shift of the global sum", total.shift, range(0, MAX_TOTAL_SHIFT + 1, 2))
    check_within("global factor", total.multiplier.factor, 0, INT16_MAX)
    check_within("shift of the global factor", total.multiplier.shift, 0, MAX_PRODUCT_SHIFT)
    if np.ptp(total.multiplier.factor) or activates:
        raise UnsupportedError("a global sum on the chip has one factor a layer, and no activation")
