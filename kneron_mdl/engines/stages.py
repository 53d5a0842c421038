"""A finish, rewritten as the fewest steps of one form.

Every step of a `FixedFinish` but the leaky slope is a monotone function of the form
`clip((x * factor + offset) >> shift, low, high)`. A clip before a monotone function can move behind
it, and `((x >> a) + c) >> b` equals `(x + (c << a)) >> (a + b)`, so neighbouring steps mostly
collapse: a convolution's rounding, gain, bias, ReLU6 and store become one addition, one shift and
one clip. Nothing is approximated.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import FixedFinish, Multiplier
from kneron_mdl.graph.arithmetic import signed_range

INT32_LIMIT = 2.0**31
INT32_MAX = (1 << 31) - 1
PerChannel = np.ndarray | int


class AffineStage(NamedTuple):
    """`clip((x * factor + offset) >> shift, low, high)`, with an int64 for each channel."""

    factor: np.ndarray
    offset: np.ndarray
    shift: np.ndarray
    low: np.ndarray
    high: np.ndarray
    input_low: np.ndarray  # the range of x
    input_high: np.ndarray
    leaky: bool = False  # x is only clipped where it is not negative

    @property
    def peak(self) -> float:
        """A bound on the size of `x * factor + offset`."""
        return float(np.maximum.reduce(self.peaks))

    @property
    def peaks(self) -> np.ndarray:
        extent = np.maximum(np.maximum(-self.input_low, self.input_high), 1.0)
        return np.abs(self.factor) * extent + np.abs(self.offset)

    @property
    def clips(self) -> bool:
        """Whether the clip can change a value."""
        if self.leaky:  # a slope from 0 to 1 keeps the order, and leaves less than it was given
            gentle = (self.factor >= 0) & (self.factor <= 1 << self.shift)
            lowest = (np.minimum(self.input_low, 0) * self.factor + self.offset) >> self.shift
            return not (gentle & (lowest >= self.low) & (self.input_high <= self.high)).all()
        ends = (np.array(self[5:7]) * self.factor + self.offset) >> self.shift
        return bool(np.count_nonzero((ends < self.low) | (ends > self.high)))

    @property
    def multiplies(self) -> bool:
        """Whether a factor matters, given that the clip is applied."""
        return bool(np.count_nonzero((self.factor != 1) & (self.low != self.high)))


class Addend(NamedTuple):
    """Adds another value, after stages of its own."""

    source: str
    stages: tuple[AffineStage, ...]


class StageBuilder:
    """Collects the steps that follow a layer's sums, and follows each channel's range.

    Multiplications and additions gather in an open stage, which a shift to the right closes. A
    shift to the left waits, since the next one to the right mostly undoes it.
    """

    def __init__(self, channels: int, low: PerChannel, high: PerChannel) -> None:
        self.steps: list[AffineStage | Addend] = []
        self.ends = np.empty((2, channels), np.int64)  # each channel's lowest and highest value
        self.ends[0], self.ends[1] = low, high
        self._zeros = np.zeros(channels, np.int64)
        self._ones = self._zeros + 1
        self._start: np.ndarray | None = None  # the ends where the open stage began
        self._factor = self._offset = self._zeros
        self._left: np.ndarray | None = None  # the waiting shift, which `ends` already has

    def rescale(self, shift: PerChannel, bits: int, rounds: bool = True) -> "StageBuilder":
        """`rnd(x, shift)`, or without `rounds` the floor, saturated to `bits`."""
        if not np.count_nonzero(shift):
            return self.saturate(bits)
        self._open()
        right: np.ndarray = np.maximum(shift, self._zeros)
        if not np.count_nonzero(right):
            self.ends = self.ends << -shift
            self._left = right - shift if self._left is None else self._left - shift
            return self.saturate(bits)
        self.ends = ((self.ends << right - shift) + (rounds << right >> 1)) >> right
        self.saturate(bits)
        if self._left is not None:
            shift, self._left = shift - self._left, None
            right = np.maximum(shift, 0)
        if np.count_nonzero(left := right - shift):
            if self._peak() * 2.0 ** left.max() >= INT32_LIMIT:
                return self._in_two(right, left, rounds)
            self._factor, self._offset = self._factor << left, self._offset << left
        if rounds:
            self._offset = self._offset + (1 << right >> 1)
        return self.close(right)

    def _in_two(self, right: np.ndarray, left: np.ndarray, rounds: bool) -> "StageBuilder":
        """Close the open stage with the shifts to the right, and open one for the others."""
        ends, self.ends = self.ends, np.array([self.ends[0] >> left, -(-self.ends[1] >> left)])
        self._offset = self._offset + (rounds << right >> 1)
        self.close(right)._open()
        self._factor, self.ends = 1 << left, ends
        return self

    def _open(self) -> None:
        if self._start is None:
            self._start, self._factor, self._offset = self.ends, self._ones, self._zeros

    def _peak(self) -> float:
        """A bound on the open stage's values."""
        assert self._start is not None
        extent = np.abs(self._start) + 1.0
        return float((extent * np.abs(self._factor) + np.abs(self._offset)).max())

    def _settle(self) -> None:
        """Make the waiting shift a part of the open stage."""
        self._open()
        if (left := self._left) is not None:
            self._left = None
            if self._peak() * 2.0 ** left.max() >= INT32_LIMIT:
                self._in_two(self._zeros, left, rounds=False)
            else:
                self._factor, self._offset = self._factor << left, self._offset << left

    def multiply(self, factor: np.ndarray) -> "StageBuilder":
        if self._start is not None:
            self._settle()
            if self._peak() * np.abs(factor, dtype=np.int64).max() >= INT32_LIMIT:
                self.close()
        self._open()
        self._factor, self._offset = self._factor * factor, self._offset * factor
        self.ends = self.ends * factor
        if factor.min() < 0:
            self.ends = np.where(factor < 0, self.ends[::-1], self.ends)
        return self

    def offset(self, bias: np.ndarray) -> "StageBuilder":
        self._settle()
        self._offset, self.ends = self._offset + bias, self.ends + bias
        return self

    def clip(self, low: PerChannel, high: PerChannel) -> "StageBuilder":
        """`min(max(x, low), high)`."""
        if not self.steps or isinstance(self.steps[-1], Addend):
            self._open()
        self.ends = np.minimum(np.maximum(self.ends, low), high)
        if self._start is None and isinstance(last := self.steps[-1], AffineStage):
            self.steps[-1] = AffineStage(*last[:3], self.ends[0], self.ends[1], *last[5:])
        return self

    def saturate(self, bits: int) -> "StageBuilder":
        return self.clip(*_limits(bits))

    def close(self, shift: np.ndarray | None = None) -> "StageBuilder":
        """End the open stage, if there is one, and join it with those before it if possible."""
        if self._start is not None:
            self._settle()
            limits = self.ends[0], self.ends[1], self._start[0], self._start[1]
            shift = self._zeros if shift is None else shift
            stage = AffineStage(self._factor, self._offset, shift, *limits)
            if self._factor is not self._ones:
                stage = _reduced(stage)
            while self.steps and (merged := _merge(self.steps[-1], stage)):
                stage = merged
                self.steps.pop()
            self.steps.append(stage)
            self._start = None
        return self

    def leaky(self, slope: Multiplier) -> "StageBuilder":
        low, high = self.close().ends
        factor, shift = _left_into_factor(slope.factor, slope.shift)
        half = (1 << shift) >> 1
        end = (np.minimum(low, 0) * factor + half) >> shift
        self.ends = np.array([np.minimum(end, 0), np.maximum(np.maximum(end, 0), high)])
        stage = AffineStage(factor, half, shift, self.ends[0], self.ends[1], low, high, leaky=True)
        self.steps.append(_reduced(stage))
        return self

    def add(self, source: str, other: "StageBuilder") -> "StageBuilder":
        """Add the value `source` after the steps of `other`, which must all be stages."""
        stages = (_simplest(step) for step in other.close().steps if isinstance(step, AffineStage))
        self.close().steps.append(Addend(source, tuple(stages)))
        self.ends = self.ends + other.ends
        return self

    def activate(self, finish: FixedFinish) -> "StageBuilder":
        """The steps of `finish` between its block sums and its global sum."""
        width = finish.width
        if np.count_nonzero(finish.sum_gain):
            self.rescale(-finish.sum_gain, width)
        if np.count_nonzero(finish.bias):
            self.offset(finish.bias)
        self.rescale(finish.bias_shift, width)
        if finish.scale and not _is_neutral(finish.scale):
            self.multiply(finish.scale.factor).rescale(finish.scale.shift, width)
        if finish.slope and not _is_neutral(finish.slope):
            self.leaky(finish.slope).saturate(width)
        if finish.low is not None or finish.high is not None:
            low = -INT32_MAX if finish.low is None else finish.low
            self.clip(low, INT32_MAX if finish.high is None else finish.high)
        if finish.gain is not None and np.count_nonzero(finish.gain):
            self.rescale(-finish.gain, width)
        return self

    def store(self, finish: FixedFinish) -> "StageBuilder":
        """The steps of `finish` after its global sum."""
        self.rescale(finish.dropped_bits, finish.stored_bits)
        return self.rescale(1, 16, rounds=False).rescale(-1, 16) if finish.bits == 15 else self

    def result(self) -> tuple[AffineStage | Addend, ...]:
        """The steps, of which the last is a stage."""
        if not self.steps or isinstance(self.steps[-1], Addend):
            self._open()
        steps = self.close().steps
        return tuple(_simplest(step) if isinstance(step, AffineStage) else step for step in steps)


@cache
def _limits(bits: int) -> tuple[np.ndarray, ...]:
    """As arrays, which numpy would otherwise make at each use."""
    return tuple(np.array(end, np.int64) for end in signed_range(bits))


def _is_neutral(by: Multiplier) -> bool:
    return bool((by.factor == np.ldexp(1.0, by.shift.astype(np.intc))).all())


def _left_into_factor(factor: PerChannel, shift: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    right = np.maximum(shift, 0, dtype=np.int64)
    return factor << (right - shift), right


def _reduced(stage: AffineStage) -> AffineStage:
    """The same function, with the twos that factor and divisor share cancelled."""
    both = stage.factor | (1 << stage.shift)
    shared = np.frexp(both & -both)[1] - 1
    return AffineStage(
        stage.factor >> shared, stage.offset >> shared, stage.shift - shared, *stage[3:]
    )


def _merge(first: AffineStage | Addend, second: AffineStage) -> AffineStage | None:
    """Both as one stage, if they have that form and it still fits into 32 bits."""
    if isinstance(first, Addend) or first.leaky:
        return None
    varies = second.low != second.high
    if np.count_nonzero(first.shift * ((second.factor != 1) & varies)):
        return None
    later_offset = np.abs(second.offset) * np.exp2(first.shift)
    if ((first.peaks * np.abs(second.factor) + later_offset) * varies).max() >= INT32_LIMIT:
        return None
    factor = first.factor * second.factor * varies
    offset = (first.offset * second.factor + (second.offset << first.shift)) * varies
    shift = np.minimum(first.shift + second.shift, 31)
    return _reduced(AffineStage(factor, offset, shift, second.low, second.high, *first[5:]))


def _simplest(stage: AffineStage) -> AffineStage:
    """Write a channel that the clip alone decides so that it asks nothing extra of an engine."""
    constant = stage.low == stage.high
    if stage.leaky or not np.count_nonzero(constant):
        return stage
    return stage._replace(
        factor=np.where(constant, 0, stage.factor),
        offset=np.where(constant, stage.low, stage.offset),
        shift=np.where(constant, 0, stage.shift),
    )
