"""A finish, rewritten as the fewest steps of one form.

Every step of a `FixedFinish` but the leaky slope is a monotone function of the form
`clip((x * factor + offset) >> shift, low, high)`. A clip before a monotone function can move behind
it, and `((x >> a) + c) >> b` equals `(x + (c << a)) >> (a + b)`, so neighbouring steps mostly
collapse: a convolution's rounding, gain, bias, ReLU6 and store become one addition, one shift and
one clip. Nothing is approximated.
"""

from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import FixedFinish, Multiplier
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN

INT32_LIMIT = 2.0**31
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
        return float(self.peaks.max())

    @property
    def peaks(self) -> np.ndarray:
        extent = np.maximum(np.maximum(-self.input_low, self.input_high), 1.0)
        return np.abs(self.factor) * extent + np.abs(self.offset)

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

    Multiplications and additions gather in an open stage, which a shift to the right closes.
    """

    def __init__(self, channels: int, low: PerChannel, high: PerChannel) -> None:
        self.steps: list[AffineStage | Addend] = []
        self.ends = np.empty((2, channels), np.int64)  # each channel's lowest and highest value
        self.ends[0], self.ends[1] = low, high
        self._zeros = np.zeros(channels, np.int64)
        self._start: np.ndarray | None = None  # the ends where the open stage began
        self._factor = self._offset = self._zeros
        self._peak = 0  # a bound on the open stage's values

    def rescale(self, factor: PerChannel, shift: PerChannel) -> "StageBuilder":
        """`rnd(x * factor, shift)`."""
        if not isinstance(shift, int) and shift.min() < 0:
            factor, shift = _left_into_factor(factor, shift)
        self.multiply(factor)
        if np.count_nonzero(shift):
            half = (1 << (self._zeros + shift)) >> 1
            self._offset = self._offset + half
            self.ends = (self.ends + half) >> shift
            self.close(shift)
        return self

    def multiply(self, factor: PerChannel) -> "StageBuilder":
        low, high = (factor, factor) if isinstance(factor, int) else (factor.min(), factor.max())
        size = max(-int(low), int(high), 1)
        if self._start is not None and self._peak * size >= INT32_LIMIT:
            self.close()
        if self._start is None:
            self._start, self._factor, self._offset = self.ends, self._zeros + 1, self._zeros
            self._peak = max(-int(self.ends.min()), int(self.ends.max()), 1)
        if not low == high == 1:
            self._factor, self._offset = self._factor * factor, self._offset * factor
            self._peak *= size
            self.ends = self.ends * factor if low >= 0 else np.sort(self.ends * factor, axis=0)
        return self

    def offset(self, bias: np.ndarray) -> "StageBuilder":
        self.multiply(1)
        self._offset, self.ends = self._offset + bias, self.ends + bias
        self._peak += int(np.abs(bias, dtype=np.int64).max())
        return self

    def clip(self, low: PerChannel = INT16_MIN, high: PerChannel = INT16_MAX) -> "StageBuilder":
        """`min(max(x, low), high)`."""
        if self._start is None and (not self.steps or isinstance(self.steps[-1], Addend)):
            self.multiply(1)
        self.ends = np.minimum(np.maximum(self.ends, low), high)
        if self._start is None and isinstance(last := self.steps[-1], AffineStage):
            self.steps[-1] = AffineStage(*last[:3], self.ends[0], self.ends[1], *last[5:])
        return self

    def close(self, shift: PerChannel = 0) -> "StageBuilder":
        """End the open stage, if there is one, and join it with those before it if possible."""
        if self._start is not None:
            limits = self.ends[0], self.ends[1], self._start[0], self._start[1]
            stage = _reduced(AffineStage(self._factor, self._offset, self._zeros + shift, *limits))
            while self.steps and (merged := _merge(self.steps[-1], stage)):
                stage = merged
                self.steps.pop()
            self.steps.append(stage)
            self._start = None
        return self

    def leaky(self, slope: Multiplier) -> "StageBuilder":
        (low, high), (factor, shift) = (
            self.close().ends,
            _left_into_factor(slope.factor, slope.shift),
        )
        half = (1 << shift) >> 1
        end = (np.minimum(low, 0) * factor + half) >> shift
        self.ends = np.array([np.minimum(end, 0), np.maximum(np.maximum(end, 0), high)])
        stage = AffineStage(factor, half, shift, self.ends[0], self.ends[1], low, high, leaky=True)
        self.steps.append(_reduced(stage))
        return self.clip()

    def add(self, source: str, other: "StageBuilder") -> "StageBuilder":
        """Add the value `source` after the steps of `other`, which must all be stages."""
        stages = (_simplest(step) for step in other.close().steps if isinstance(step, AffineStage))
        self.close().steps.append(Addend(source, tuple(stages)))
        self.ends = self.ends + other.ends
        return self

    def activate(self, finish: FixedFinish) -> "StageBuilder":
        """The steps of `finish` between its block sums and its global sum."""
        if np.count_nonzero(finish.sum_gain):
            self.multiply((self._zeros + 1) << finish.sum_gain).clip()
        if np.count_nonzero(finish.bias):
            self.offset(finish.bias)
        if np.count_nonzero(finish.bias_shift):
            self.rescale(1, finish.bias_shift)
        self.clip()
        if finish.scale:
            self.rescale(finish.scale.factor, finish.scale.shift).clip()
        if finish.slope:
            self.leaky(finish.slope)
        if finish.low is not None or finish.high is not None:
            low = INT16_MIN if finish.low is None else finish.low
            self.clip(low, INT16_MAX if finish.high is None else finish.high)
        if finish.gain is not None and np.count_nonzero(finish.gain):
            self.multiply((self._zeros + 1) << finish.gain).clip()
        return self

    def store(self, bits: int) -> "StageBuilder":
        return self if bits == 16 else self.rescale(1, 8).clip(-128, 127)

    def result(self) -> tuple[AffineStage | Addend, ...]:
        """The steps, of which the last is a stage."""
        if not self.steps or isinstance(self.steps[-1], Addend):
            self.multiply(1)
        steps = self.close().steps
        return tuple(_simplest(step) if isinstance(step, AffineStage) else step for step in steps)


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
