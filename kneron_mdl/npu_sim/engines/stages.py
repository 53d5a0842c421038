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


class Stage(NamedTuple):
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
        reach = np.maximum(np.maximum(-self.input_low, self.input_high), 1.0)
        return np.abs(self.factor) * reach + np.abs(self.offset)

    @property
    def multiplies(self) -> bool:
        """Whether a factor matters, given that the clip is applied."""
        return bool(((self.factor != 1) & (self.low != self.high)).any())


class Operand(NamedTuple):
    """Adds another value, after stages of its own."""

    source: str
    stages: tuple[Stage, ...]


class Finisher:
    """Collects the steps that follow a layer's sums, and follows each channel's range."""

    def __init__(self, channels: int, low: PerChannel, high: PerChannel) -> None:
        self._zeros = np.zeros(channels, np.int64)
        self.low, self.high = self._zeros + low, self._zeros + high
        self.steps: list[Stage | Operand] = []

    def affine(
        self, factor: PerChannel = 1, offset: PerChannel = 0, shift: PerChannel = 0
    ) -> "Finisher":
        """`(x * factor + offset) >> shift`."""
        factor, offset, shift = self._zeros + factor, self._zeros + offset, self._zeros + shift
        ends = (self.low * factor + offset) >> shift, (self.high * factor + offset) >> shift
        self._append(
            Stage(factor, offset, shift, np.minimum(*ends), np.maximum(*ends), self.low, self.high)
        )
        while len(self.steps) > 1 and (merged := _merge(*self.steps[-2:])):
            self.steps[-2:] = [merged]
        return self

    def rescale(self, factor: PerChannel, shift: PerChannel, bias: PerChannel = 0) -> "Finisher":
        """`rnd(x * factor + bias, shift)`."""
        return self.affine(*_rounding(self._zeros + factor, self._zeros + shift, bias))

    def clip(self, low: PerChannel = INT16_MIN, high: PerChannel = INT16_MAX) -> "Finisher":
        """`min(max(x, low), high)`."""
        last = self.last_stage()
        self.low = np.minimum(np.maximum(self.low, low), high)
        self.high = np.minimum(np.maximum(self.high, low), high)
        self.steps[-1] = last._replace(low=self.low, high=self.high)
        return self

    def leaky(self, slope: Multiplier) -> "Finisher":
        factor, offset, shift = _rounding(self._zeros + slope.factor, self._zeros + slope.shift)
        end = (np.minimum(self.low, 0) * factor + offset) >> shift
        low, high = np.minimum(end, 0), np.maximum(np.maximum(end, 0), self.high)
        self._append(Stage(factor, offset, shift, low, high, self.low, self.high, leaky=True))
        return self.clip()

    def add(self, source: str, other: "Finisher") -> "Finisher":
        """Add the value `source` after the steps of `other`, which must all be stages."""
        stages = tuple(_simplest(step) for step in other.steps if isinstance(step, Stage))
        self.steps.append(Operand(source, stages))
        self.low, self.high = self.low + other.low, self.high + other.high
        return self

    def activate(self, finish: FixedFinish) -> "Finisher":
        """The steps of `finish` between its block sums and its global sum."""
        if finish.sum_gain.any():
            self.rescale(1, -finish.sum_gain).clip()
        if finish.bias.any() or finish.bias_shift.any():
            self.rescale(1, finish.bias_shift, finish.bias).clip()
        if finish.scale:
            self.rescale(finish.scale.factor, finish.scale.shift).clip()
        if finish.slope:
            self.leaky(finish.slope)
        if finish.low is not None or finish.high is not None:
            low = INT16_MIN if finish.low is None else finish.low
            self.clip(low, INT16_MAX if finish.high is None else finish.high)
        if finish.gain is not None and finish.gain.any():
            self.rescale(1, -finish.gain).clip()
        return self

    def store(self, bits: int) -> "Finisher":
        return self if bits == 16 else self.affine(1, 128, 8).clip(-128, 127)

    def last_stage(self) -> Stage:
        """The last step, after adding a neutral stage if that is not one."""
        if not self.steps or isinstance(self.steps[-1], Operand):
            self.affine()
        last = self.steps[-1]
        assert isinstance(last, Stage)
        return last

    def result(self) -> tuple[Stage | Operand, ...]:
        """The steps, of which the last is a stage."""
        self.last_stage()
        return tuple(_simplest(step) if isinstance(step, Stage) else step for step in self.steps)

    def _append(self, stage: Stage) -> None:
        self.low, self.high = stage.low, stage.high
        self.steps.append(_reduced(stage))


def _rounding(
    factor: np.ndarray, shift: np.ndarray, bias: PerChannel = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`rnd(x * factor + bias, shift)` as a factor, an offset and a shift to the right."""
    right = np.maximum(shift, 0)
    left = right - shift
    return factor << left, (bias << left) + ((1 << right) >> 1), right


def _reduced(stage: Stage) -> Stage:
    """The same function, with the twos that factor and divisor share cancelled."""
    both = stage.factor | (1 << stage.shift)
    shared = np.frexp(both & -both)[1] - 1
    return Stage(stage.factor >> shared, stage.offset >> shared, stage.shift - shared, *stage[3:])


def _merge(first: Stage | Operand, second: Stage | Operand) -> Stage | None:
    """Both as one stage, if they have that form and it is no harder to compute."""
    if isinstance(first, Operand) or isinstance(second, Operand) or first.leaky or second.leaky:
        return None
    constant = second.low == second.high
    if ((first.shift != 0) & (second.factor != 1) & ~constant).any():
        return None
    peak = first.peaks * np.abs(second.factor) + np.ldexp(
        np.abs(second.offset), first.shift.astype("i")
    )
    if ((peak >= INT32_LIMIT) & ~constant).any():
        return None
    factor = np.where(constant, 1, first.factor * second.factor)
    offset = np.where(constant, 0, first.offset * second.factor + (second.offset << first.shift))
    shift = np.minimum(first.shift + second.shift, 31)
    return _reduced(
        Stage(factor, offset, shift, second.low, second.high, first.input_low, first.input_high)
    )


def _simplest(stage: Stage) -> Stage:
    """Write a channel that the clip alone decides so that it asks nothing extra of an engine."""
    constant = stage.low == stage.high
    if stage.leaky or not constant.any():
        return stage
    return stage._replace(
        factor=np.where(constant, 0, stage.factor),
        offset=np.where(constant, stage.low, stage.offset),
        shift=np.where(constant, 0, stage.shift),
    )
