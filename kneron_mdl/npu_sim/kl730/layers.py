"""The layers that a command's settings and its weight records amount to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import Add, Conv, FixedFinish, GlobalSum, Multiplier, Pass
from kneron_mdl.npu_sim.kl730 import records
from kneron_mdl.npu_sim.kl730.records import GROUP, Record
from kneron_mdl.npu_sim.rules import Rules

SUM_BITS = 24


class ConvSettings(NamedTuple):
    """All that decides a CONV command's layer. Tiles and passes repeat few distinct ones."""

    mode: int
    inputs: int
    weights: tuple[tuple[Record, ...], ...]  # for each output group
    biases: tuple[Record, ...]  # none if the command only leaves partial sums
    bias_bits: int
    rectifies: bool
    clamp: int | None
    stores_words: bool


def conv_layer(settings: ConvSettings) -> Conv | Add:
    """The layer without its padding. A depthwise one reads three rows for each that it makes."""
    mode, groups = settings.mode, settings.weights
    if mode == records.ADD:
        finish = _finish(settings, np.zeros(GROUP * len(groups), np.int32))
        return Add("", (), (), finish, factors=records.add_factors([group[0] for group in groups]))
    finish = _finish(settings, records.sum_shifts(groups))
    weights = records.unpack_weights(mode, groups, settings.inputs)
    if mode in (records.DEPTHWISE, records.SCALE):
        return Conv("", (), (), weights, finish, (weights.shape[2], 1), groups=len(weights))
    # Each record is a block. Where that cannot show, the layer is the same whichever way a stream
    # stores its weights. A layer has one size of block, so the unjoined records decide.
    is_unjoined = [len(group) > 1 for group in groups]
    in_blocks = (
        any(is_unjoined)
        and (np.repeat(is_unjoined, GROUP) & _blocks_can_show(weights, finish.sum_shift)).any()
    )
    return Conv("", (), (), weights, finish, block_channels=GROUP if in_blocks else None)


def _blocks_can_show(weights: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """For each channel, whether its sum can be rounded, or saturate before the last block."""
    earlier = np.abs(weights[:, :-GROUP].astype(np.int64)).sum(axis=(1, 2, 3))
    can_saturate = np.ldexp(128 * earlier, -shift) >= 2 ** (SUM_BITS - 1)
    return np.asarray(can_saturate | (shift > 0) & (earlier > 0))


def _finish(settings: ConvSettings, sum_shift: np.ndarray) -> FixedFinish:
    zeros = np.zeros(len(sum_shift), np.int32)
    if not settings.biases:
        return FixedFinish(sum_shift, zeros, zeros, zeros, width=SUM_BITS)
    bias, fine_shift, gain_shift = records.bias_and_shifts(settings.biases, settings.bias_bits)
    return FixedFinish(
        sum_shift,
        sum_gain=zeros,
        bias=bias,
        bias_shift=fine_shift,
        width=SUM_BITS,
        low=zeros if settings.rectifies else None,
        high=None if settings.clamp is None else zeros + min(256 * settings.clamp, 2**23 - 1),
        gain=-gain_shift,
        bits=15 if settings.stores_words else 8,
        store_shift=8 if settings.stores_words else 16,
    )


def average_layer(taken: Sequence[Record], factor: int, rules: Rules) -> Pass:
    """The global average of 16-bit values, as their sum times `factor`."""
    shift = records.average_shifts(taken)
    zeros, last = np.zeros_like(shift), 0 if rules.average_steps == "one" else 8
    total = GlobalSum(zeros, Multiplier(zeros + factor, shift - last))
    finish = replace(FixedFinish.neutral(len(shift)), global_sum=total, store_shift=last)
    return Pass("", (), (), finish)
