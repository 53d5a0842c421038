"""A product as a difference of two squares: `4ab = (a + b)**2 - (a - b)**2`.

Both squares get the same knots. Where `a` is unusually large, their errors then cancel.
"""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.quantization.curves.fitting import (
    RAMP_COUNTS,
    Fit,
    Polyline,
    PolylineFitter,
)
from kneron_mdl.compiler.quantization.curves.profiles import Profile
from kneron_mdl.compiler.quantization.curves.walking import CalibratedWalk, Knowledge, pointwise
from kneron_mdl.compiler.quantization.margins import Ends, likely_ends
from kneron_mdl.compiler.quantization.statistics import Statistics
from kneron_mdl.graph import FloatFinish, Graph, Layer, Operator, Pass, Resample

# Chosen with the networks of benchmarks/zoo.py.
_LEAST_DEVIATION = 1 / 16  # of the mean or the range; less would make huge squares that cancel
_CANCELLING_DEVIATIONS = 4  # from here on, a sum and its difference often lie on one segment
_SLOPE = "slope"


def _squares(slope: np.ndarray) -> Curve:
    """`x * (x + slope)`, which is a square but for a constant."""
    steps = Operator("", ("x", _SLOPE), ("sum",), "Add"), Operator("", ("x", "sum"), ("y",), "Mul")
    return Curve("", (), (), "square", "x", steps, {_SLOPE: slope.astype("f4")[:, None, None]})


class SquaringWalk(CalibratedWalk):
    """Replaces each product with curves. By the result of each, `origins` has the product.

    A curve's first half of channels has the sums, and its second half the differences.
    """

    def __init__(self, source: Graph, known: Knowledge) -> None:
        super().__init__(source, known)
        self.origins: dict[str, Product] = {}
        self.ends: dict[str, Ends] = {}  # of what both halves read

    def visit(self, layer: Layer) -> str:
        if not isinstance(layer, Product):
            return self.add(layer)
        self.charged, statistics = layer.outputs[0], self.known.statistics
        a, b = layer.inputs
        a_ends, b_ends = np.array(likely_ends(statistics[a])), self._ends_of_second(layer)
        # The squares err least when both terms vary alike.
        balance = np.sqrt(_unit(statistics[b], b_ends) / _unit(statistics[a], a_ends))
        b, mean = self._on_the_plane(layer)
        second_size = np.abs(b_ends - mean).max(axis=0) / balance
        low, high = (a_ends * balance + [-second_size, second_size]) / 2
        slopes, parts, differences = mean / balance, self.chunks(a, RAMP_COUNTS[-1], 2), []
        for part in parts:
            operands = [self.channel_range(a, part, f"{layer.name}/part"), b]
            first, second = np.diag(balance[part] / 2), 0.5 / balance[part, None]
            if self.shape(b)[1] > 1:
                operands[1] = self.channel_range(b, part, f"{layer.name}/part")
                second = np.diagflat(second)
            both = self.joined(operands, f"{layer.name}/operands")
            mix = pointwise(np.block([[first, second], [first, -second]]), None)
            terms = self.add(self.named(mix, f"{layer.name}/terms", both))
            square = _squares(np.r_[slopes[part], -slopes[part]])
            squares = self.add(self.named(square, f"{layer.name}/squares", terms))
            self.origins[squares], self.ends[squares] = layer, (low[part], high[part])
            ones = np.eye(len(first))
            differences.append(pointwise(np.hstack([ones, -ones]), None, squares))
        return self.add_in_chunks(layer, parts, differences)

    def _ends_of_second(self, layer: Product) -> np.ndarray:
        """A gate has one value a sample, so each channel is taken to move as far as most others."""
        b = layer.inputs[1]
        seen = self.known.statistics[b]
        ends = np.array(likely_ends(seen))
        if self.shape(b)[2:] != (1, 1) or seen.low.min() < 0 or seen.high.max() > 1:
            return ends
        distances = np.abs(ends - seen.mean)
        distances = np.maximum(distances, np.median(distances.max(axis=0)))
        low, high = ends = (seen.mean + [[-1], [1]] * distances).clip(0, 1)
        self.known.statistics[b] = replace(seen, low=low, high=high, peak_ratio=1, tail=None)
        return ends

    def _on_the_plane(self, layer: Product) -> tuple[str, np.ndarray]:
        """The second operand with the first one's rows and columns, and what was taken off it."""
        b, plane = layer.inputs[1], self.shape(layer.inputs[0])[2:]
        if self.shape(b)[2:] == plane:
            return b, np.zeros(1)
        # While it is small, centring it is cheap; a gate often varies little about its mean.
        seen = self.known.statistics[b]
        mean = seen.mean.astype(np.float32)
        centring = Pass("", (), (), FloatFinish(bias=-mean))
        centred = self.add(self.named(centring, f"{layer.name}/centred", b))
        self.known.statistics[centred] = seen.shifted(-mean)
        rows, columns = (
            np.arange(size) % own for size, own in zip(plane, self.shape(b)[2:], strict=True)
        )
        spread = Resample("", (), (), rows, columns)
        return self.add(self.named(spread, f"{layer.name}/spread", centred)), mean


def _unit(seen: Statistics, ends: np.ndarray) -> np.ndarray:
    least = _LEAST_DEVIATION * np.maximum(np.abs(seen.mean), np.ptp(ends, axis=0))
    unit = np.maximum(seen.deviation, least)
    return np.where(unit > 0, unit, unit.max() * 1e-3 or 1)


class SquaresProfile(Profile):
    """One channel stands for a sum and its difference, with the values of both."""

    def __init__(self, curve: Curve, seen: Statistics, ends: Ends) -> None:
        self._slopes = curve.constants[_SLOPE][:, 0]
        low, high, mean, square = (
            x.reshape(2, -1) for x in (seen.low, seen.high, seen.mean, seen.square)
        )
        excerpt = None if seen.excerpt is None else _side_by_side(seen.excerpt)
        both = Statistics(low.min(0), high.max(0), mean.mean(0), square.mean(0), excerpt=excerpt)
        super().__init__(_squares(np.zeros(1)), both, ends)
        distances = (self.x - self._mean) / (_CANCELLING_DEVIATIONS * self._deviation)
        self._exposure = 1 / (1 + distances**2)

    def observe(self, x: np.ndarray, gradient: np.ndarray) -> None:
        super().observe(_side_by_side(x[0]), _side_by_side(gradient[0]))

    def fitter(self) -> PolylineFitter:
        # Beyond the last knot, the product would lose its linear part too.
        return PolylineFitter(self.x, self.y, self.weights, whole_range=True)

    def for_layer(self, line: Polyline) -> Fit:
        knots, heights, x, weights = (
            np.tile(a, (2, 1)) for a in (line.knots, line.heights, self.x, self.weights)
        )
        return Fit(Polyline(knots, heights + self._slopes * knots), x, weights)


def _side_by_side(channels: np.ndarray) -> np.ndarray:
    return np.hstack(np.split(channels.reshape(len(channels), -1), 2))
