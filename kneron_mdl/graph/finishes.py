"""A layer's *finish*: the requantisation, bias and activation that turn its sums into a result.

Every per-channel array has one entry for each output channel, and is int32 in fixed point.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from kneron_mdl.graph.arithmetic import TIES_UP, Shift, Shifts, saturate


@dataclass(frozen=True, eq=False)
class FloatFinish:
    """From sums to a float32 result. The steps run in the order of the fields; None skips one."""

    scale: np.ndarray | None = None  # v * scale
    bias: np.ndarray | None = None  # v + bias
    slope: np.ndarray | None = None  # v * slope where v < 0
    low: np.ndarray | None = None  # max(v, low)
    high: np.ndarray | None = None  # min(v, high)
    global_average: bool = False

    @property
    def dtype(self) -> str:
        """The type of the result."""
        return "float32"

    @property
    def pools(self) -> bool:
        """Whether the result has one value a channel."""
        return self.global_average

    def accumulate(self, sums: Iterable[np.ndarray]) -> np.ndarray:
        """The total of all blocks."""
        return sum(sums, np.zeros(()))

    def apply(self, v: np.ndarray) -> np.ndarray:
        """The result for a total."""
        if self.scale is not None:
            v = v * _each(self.scale)
        if self.bias is not None:
            v = v + _each(self.bias)
        if self.slope is not None:
            v = np.where(v < 0, v * _each(self.slope), v)
        v = _limit(v, self.low, self.high)
        if self.global_average:
            v = v.mean(axis=(-2, -1), keepdims=True)
        return v.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Multiplier:
    """`sat(rnd(v * factor, shift))`, for each channel."""

    factor: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True, eq=False)
class GlobalSum:
    """One value a channel: the exact total, then `rnd(total, shift)`, then `multiplier`."""

    shift: np.ndarray
    multiplier: Multiplier


@dataclass(frozen=True, eq=False)
class FixedFinish:
    """From exact block sums `s` to a stored integer, by the steps that the chips have between them.

    The steps run in the order of the fields; None skips one. `rnd(v, n)` shifts right with ties
    up, or left for a negative `n`. `sat` saturates to `width` bits, of which an int8 result
    keeps the top eight.
    """

    sum_shift: np.ndarray  # for each block in turn: v = sat(v + rnd(s, sum_shift)), from 0
    sum_gain: np.ndarray  # sat(v << sum_gain)
    bias: np.ndarray
    bias_shift: np.ndarray  # sat(rnd(v + bias, bias_shift))
    scale: Multiplier | None = None
    slope: Multiplier | None = None  # where v < 0
    low: np.ndarray | None = None  # max(v, low)
    high: np.ndarray | None = None  # min(v, high)
    gain: np.ndarray | None = None  # sat(rnd(v, -gain))
    global_sum: GlobalSum | None = None
    store_shift: int | None = field(default=None, kw_only=True)  # None: see `dropped_bits`
    bits: int = 8  # 8 stores an int8, 16 an int16, and 15 an int16 with bit 0 cleared
    width: int = 16  # or 24

    @classmethod
    def neutral(cls, channels: int) -> "FixedFinish":
        """A finish that only stores; `dataclasses.replace` adds steps to it."""
        zeros = np.zeros(channels, np.int32)
        return cls(zeros, zeros, zeros, zeros)

    @property
    def dtype(self) -> str:
        """The type of the result."""
        return "int8" if self.bits == 8 else "int16"

    @property
    def stored_bits(self) -> int:
        """The size of `dtype`, to which the result saturates."""
        return 8 if self.bits == 8 else 16

    @property
    def dropped_bits(self) -> int:
        """The last rounding shift: by default, the bits of `width` that the result lacks."""
        return self.width - self.stored_bits if self.store_shift is None else self.store_shift

    @property
    def pools(self) -> bool:
        """Whether the result has one value a channel."""
        return self.global_sum is not None

    def accumulate(
        self, sums: Iterable[np.ndarray], shifts: Shifts = TIES_UP, start: np.ndarray | int = 0
    ) -> np.ndarray:
        """The running total after the last block, as int64."""
        total = np.asarray(start, np.int64)
        for block in sums:
            narrowed = shifts.block(block.astype(np.int64), _each(self.sum_shift))
            total = saturate(total + narrowed, self.width)
        return total

    def apply(self, v: np.ndarray, shifts: Shifts = TIES_UP) -> np.ndarray:
        """The stored result for a total: every step after `accumulate`."""
        v = saturate(v << _each(self.sum_gain), self.width)
        v = saturate(shifts.bias(v + _each(self.bias), _each(self.bias_shift)), self.width)
        if self.scale:
            v = self._multiply(v, self.scale, shifts.scale)
        if self.slope:
            v = np.where(v < 0, self._multiply(v, self.slope, shifts.slope), v)
        v = _limit(v, self.low, self.high)
        if self.gain is not None:
            v = saturate(shifts.bias(v, -_each(self.gain)), self.width)
        if self.global_sum:
            total = shifts.total(v.sum(axis=(-2, -1), keepdims=True), _each(self.global_sum.shift))
            v = self._multiply(total, self.global_sum.multiplier, shifts.average)
        stored = saturate(shifts.store(v, self.dropped_bits), self.stored_bits).astype(self.dtype)
        return stored & ~1 if self.bits == 15 else stored

    def _multiply(self, v: np.ndarray, by: Multiplier, shift: Shift) -> np.ndarray:
        return saturate(shift(v * _each(by.factor), _each(by.shift)), self.width)


Finish = FloatFinish | FixedFinish


def _each(per_channel: np.ndarray) -> np.ndarray:
    wide = np.float64 if per_channel.dtype.kind == "f" else np.int64
    return per_channel.astype(wide)[:, None, None]


def _limit(v: np.ndarray, low: np.ndarray | None, high: np.ndarray | None) -> np.ndarray:
    if low is not None:
        v = np.maximum(v, _each(low))
    return v if high is None else np.minimum(v, _each(high))
