"""A fixed-point finish as float ones: its steps fold into a scale, a bias, a slope and limits."""

from dataclasses import replace

import numpy as np

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Dense, FixedFinish, FloatFinish, Layer, Multiplier
from kneron_mdl.graph.arithmetic import signed_range


class FoldedSteps:
    """`scale * sum + bias`, bent by `slope` below 0, then limited, for each channel.

    `bounds` holds the least and the greatest value that it can take, as (2, channels).
    """

    def __init__(self, scale: np.ndarray, bounds: np.ndarray, saturates: bool) -> None:
        self.bounds = bounds.astype(np.float64)
        self.saturates = saturates
        self._start(scale)

    def _start(self, scale: np.ndarray) -> None:
        self.scale, self.bias = scale.astype(np.float64), np.zeros(len(scale))
        self.slope: np.ndarray | None = None
        self.limits = np.outer([-np.inf, np.inf], np.ones(len(scale)))

    def times(self, factor: np.ndarray | float) -> None:
        """After a bend the factor must not be negative."""
        self.scale, self.bias = self.scale * factor, self.bias * factor
        self.bounds = np.sort(self.bounds * factor, axis=0)
        self.limits = np.sort(self.limits * np.where(np.equal(factor, 0), 1, factor), axis=0)

    def plus(self, amount: np.ndarray) -> None:
        self.bias, self.limits, self.bounds = (
            x + amount for x in (self.bias, self.limits, self.bounds)
        )

    def limit(self, low: np.ndarray | float, high: np.ndarray | float) -> None:
        self.limits, self.bounds = np.clip(self.limits, low, high), np.clip(self.bounds, low, high)

    def saturate(self, low: float, high: float) -> None:
        """A limit of the chip's number formats, kept only if a value can reach it."""
        if self.saturates:
            below, above = self.bounds.min() < low, self.bounds.max() > high
            self.limit(low if below else -np.inf, high if above else np.inf)

    def bend(self, slope: np.ndarray) -> None:
        """With a negative slope there must be no limits yet."""
        self.slope = slope
        bent = np.where(self.bounds < 0, self.bounds * slope, self.bounds)
        self.bounds = np.stack([np.minimum(bent.min(axis=0), 0), bent.max(axis=0)])
        self.limits = np.where(
            self.limits < 0, self.limits * np.where(slope > 0, slope, 1), self.limits
        )

    def cut(self, factor: np.ndarray | float, average: bool = False) -> FloatFinish:
        """The finish that gives the steps so far, divided by `factor`. Later ones start anew."""
        low, high = self.limits / factor
        ends = self.bounds / factor  # they stand in for the limits that only other channels have
        finish = FloatFinish(
            None if np.allclose(self.scale, factor, 1e-7, 0) else _single(self.scale / factor),
            _single(self.bias / factor) if self.bias.any() else None,
            None if self.slope is None or (self.slope == 1).all() else _single(self.slope),
            _single(np.where(np.isinf(low), ends[0], low)) if np.isfinite(low).any() else None,
            _single(np.where(np.isinf(high), ends[1], high)) if np.isfinite(high).any() else None,
            average,
        )
        self._start(factor * np.ones(len(low)))
        return finish


def _single(numbers: np.ndarray) -> np.ndarray:
    return numbers.astype(np.float32)


def _ratio(multiplier: Multiplier) -> np.ndarray:
    return np.asarray(multiplier.factor * 2.0**-multiplier.shift)


def float_finishes(
    layer: Layer, finish: FixedFinish, steps: FoldedSteps, count: int, factor: np.ndarray
) -> tuple[list[FloatFinish], np.ndarray]:
    """Finishes, nearly always one, that lead from the sums to the real result, and their bounds.

    `count` is the number of values that a global sum adds up. The bounds are in stored steps.
    """
    step = 1 << finish.dropped_bits
    finishes = []
    if isinstance(layer, Dense) and count > 1:
        _dense_parts(layer, finish, steps, count)
    else:
        _to_activation(finish, steps)
        if finish.slope and (_ratio(finish.slope) < 0).any() and np.isfinite(steps.limits).any():
            finishes.append(steps.cut(factor * step))
        _activation(finish, steps)
    total = finish.global_sum
    if total:
        steps.times(2.0**-total.shift * _ratio(total.multiplier))
    if total and not isinstance(layer, Dense):
        steps.times(count)
        finishes.append(steps.cut(factor * step, average=True))
    steps.times(1 / step)
    steps.saturate(*signed_range(finish.stored_bits))
    last = steps.cut(factor)
    if not finishes or any(x is not None for x in (last.scale, last.slope, last.low, last.high)):
        finishes.append(last)
    return finishes, steps.bounds


def _to_activation(finish: FixedFinish, steps: FoldedSteps) -> None:
    steps.times(2.0 ** (finish.sum_gain - finish.sum_shift))
    steps.saturate(*signed_range(finish.width))
    steps.plus(finish.bias)
    steps.times(2.0**-finish.bias_shift)
    steps.saturate(*signed_range(finish.width))
    if finish.scale:
        steps.times(_ratio(finish.scale))
        steps.saturate(*signed_range(finish.width))


def _activation(finish: FixedFinish, steps: FoldedSteps) -> None:
    if finish.slope:
        steps.bend(_ratio(finish.slope))
    # Beside a slope, limits are the chip's saturation; without one they are a ReLU or ReLU6.
    if steps.saturates or not finish.slope:
        steps.limit(
            -np.inf if finish.low is None else finish.low,
            np.inf if finish.high is None else finish.high,
        )
    if finish.gain is not None:
        steps.times(2.0**finish.gain)
    steps.saturate(*signed_range(finish.width))


def _dense_parts(layer: Dense, finish: FixedFinish, steps: FoldedSteps, count: int) -> None:
    """Each part has the bias, and saturates by itself, which the total cannot show."""
    if finish.slope or finish.low is not None or finish.high is not None:
        raise UnsupportedError(
            f"layer {layer.name} applies an activation to each part of a dense sum, which no "
            "float layer does; only the exact export can express it"
        )
    saturates, steps.saturates = steps.saturates, False
    whole = replace(finish, bias=finish.bias.astype(np.int64) * count)
    _to_activation(whole, steps)
    _activation(whole, steps)
    steps.saturates = saturates
