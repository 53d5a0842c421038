"""Where each channel's values fall on its curve, and what an error there does to the outputs."""

from functools import cached_property

import numpy as np

from kneron_mdl.compiler.float_layers import Curve
from kneron_mdl.compiler.quantization.curves.fitting import Fit, Polyline, PolylineFitter
from kneron_mdl.compiler.quantization.margins import Ends
from kneron_mdl.compiler.quantization.statistics import Statistics

POINTS = 129
# Tuned on YOLOX-nano and the text direction network of benchmarks/zoo.py.
_PRIOR_COUNT = 16  # values drawn from a guessed distribution, which a vector's few samples need
_FLOOR = 1e-3  # the share of the weight that is spread evenly, for values not yet seen
_MOST_OVERSHOOT = 4  # of the curve's largest result, where its input goes beyond what was seen


class Profile:
    """A curve at `POINTS` points of each channel's range. All arrays are (channels, POINTS).

    The points lie densest where the curve bends. Observe all samples before asking anything.
    """

    def __init__(self, curve: Curve, seen: Statistics, ends: Ends) -> None:
        self._curve = curve
        mean = np.clip(seen.mean, seen.low, seen.high)[:, None]
        least = 1e-3 * seen.peak[:, None] + 1e-9  # a constant channel needs some width too
        low, high = self._short_of_poles(seen, ends)
        low, high = np.minimum(low, mean - least), np.maximum(high, mean + least)
        self._mean, self._deviation = mean, np.maximum(seen.deviation[:, None], least)
        self._centre, self._width = self._bend(low, high)
        first, last = (np.arcsinh((end - self._centre) / self._width) for end in (low, high))
        self._first, self._step = first, (last - first) / (POINTS - 1)
        self.x = self._centre + self._width * np.sinh(first + self._step * np.arange(POINTS))
        self.y = self._evaluate(self.x)
        self._exposure: np.ndarray | float = 1  # the share of an error that nothing cancels
        self._counts, self._energy = np.zeros_like(self.x), np.zeros_like(self.x)
        if seen.excerpt is not None:
            self._counts = self._totals(self._nearest(seen.excerpt), None)
        self._gradients: list[np.ndarray] = []
        self._observed = 0  # values of each channel, with their gradients

    def observe(self, x: np.ndarray, gradient: np.ndarray) -> None:
        """Take in the curve's input for one sample, and the gradient at its result."""
        nearest, weights = self._nearest(x), gradient.ravel().astype(np.float64)
        self._gradients.append(self._totals(nearest, weights).astype(np.float32))
        self._energy += self._totals(nearest, np.square(weights, out=weights))
        self._observed += x.size // len(self.x)

    def fitter(self) -> PolylineFitter:
        """For polylines that `for_layer` takes."""
        return PolylineFitter(self.x, self.y, self.weights)

    def for_layer(self, line: Polyline) -> Fit:
        """A fitted polyline as one for all channels of the curve's layer."""
        return Fit(line, self.x, self.weights)

    @cached_property
    def density(self) -> np.ndarray:
        """The share of a channel's values that is expected near each point."""
        prior = _shares(np.gradient(self.x, axis=1) * self._heavy_tailed(self.x) ** 2)
        return _shares(self._counts + _PRIOR_COUNT * prior)

    @cached_property
    def weights(self) -> np.ndarray:
        """How much an error at each point counts: half by frequency, half by its effect."""
        by_effect = _shares(self._energy) * self._observed / (self._observed + _PRIOR_COUNT)
        return (_shares(self.density + by_effect) + _FLOOR / POINTS) * self._exposure

    def noise(self, error: np.ndarray) -> float:
        """The energy that an error at each point adds to the outputs, as a share of theirs.

        Neighbouring pixels have like errors, which add up to more than independent ones would. The
        observed gradients show that, but only for the values that were observed.
        """
        if not self._gradients:
            return self.own_noise(error)
        independent = self._energy.sum(axis=1) @ (self.weights * error**2).sum(axis=1)
        together = np.square(np.einsum("scp,cp->sc", self._gradients, error.astype("f4"))).sum()
        return float(max(independent, together)) / len(self._gradients)

    def own_energy(self, error: np.ndarray) -> float:
        """The mean square of an error at each point, summed over the channels."""
        return float((self.density * self._exposure * error**2).sum())

    def own_noise(self, error: np.ndarray) -> float:
        """The energy of an error, as a share of the variance of the curve's own result."""
        density = self.density
        variation = self.y - (density * self.y).sum(axis=1, keepdims=True)
        return self.own_energy(error) / max(float((density * variation**2).sum()), 1e-30)

    def _nearest(self, x: np.ndarray) -> np.ndarray:
        """For each value, the index of its nearest point among those of all channels."""
        centre, width, first, step = (
            a.astype(np.float32) for a in (self._centre, self._width, self._first, self._step)
        )
        places = x.reshape(len(step), -1) - centre
        places /= width
        np.arcsinh(places, out=places)
        places /= step
        places += 0.5 - first / step
        nearest = places.clip(0, POINTS - 1, out=places).astype(np.intp)
        nearest += POINTS * np.arange(len(step))[:, None]
        return nearest.ravel()

    def _totals(self, nearest: np.ndarray, amounts: np.ndarray | None) -> np.ndarray:
        return np.bincount(nearest, amounts, self.x.size).reshape(self.x.shape)

    def _evaluate(self, x: np.ndarray, undefined: float = 0) -> np.ndarray:
        with np.errstate(all="ignore"):
            y = self._curve.evaluate([x[None, :, None].astype(np.float32)])[0, :, 0]
        return np.where(np.isfinite(y), y, undefined).astype(float)

    def _short_of_poles(self, seen: Statistics, ends: Ends) -> list[np.ndarray]:
        """The ends, as far as the curve is defined and stays near the values that it had."""
        starts, steps = (seen.low[:, None], seen.high[:, None]), np.linspace(0, 1, 17)
        y = self._evaluate(starts[0] + (starts[1] - starts[0]) * steps)

        def is_tame(x: np.ndarray) -> np.ndarray:
            return np.abs(self._evaluate(x, np.inf)) <= _MOST_OVERSHOOT * np.abs(y).max() + 1

        found = []
        for start, end in zip(starts, (ends[0][:, None], ends[1][:, None]), strict=True):
            x = start + (end - start) * steps
            # A step could jump over the usual pole, at 0.
            tame = is_tame(x) & (is_tame(0 * start) | (2 * x * start >= start**2))
            last = np.maximum(np.cumprod(tame, axis=1).sum(axis=1, keepdims=True) - 1, 0)
            found.append(np.take_along_axis(x, last, axis=1))
        return found

    def _heavy_tailed(self, x: np.ndarray) -> np.ndarray:
        return 1 / (1 + ((x - self._mean) / self._deviation) ** 2 / 3)

    def _bend(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The middle and the width of the stretch where the curve bends and values are likely."""
        x = low + (high - low) * np.linspace(0, 1, 2 * POINTS)
        bending = np.abs(np.diff(self._evaluate(x), 2, axis=1)) + 1e-30
        x = x[:, 1:-1]
        mass = _shares(bending * self._heavy_tailed(x))
        centre = (mass * x).sum(axis=1, keepdims=True)
        width = (mass * np.abs(x - centre)).sum(axis=1, keepdims=True)
        return centre, np.maximum(width, (high - low) / POINTS)


def _shares(amounts: np.ndarray) -> np.ndarray:
    return amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1e-300)
