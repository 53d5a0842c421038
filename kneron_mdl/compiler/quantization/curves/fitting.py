"""The polyline with a given number of segments that follows a curve best, for each channel."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RAMP_COUNTS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)  # that are tried
_CANDIDATE_STRIDE = 4  # of the points, each such one may be a knot before refinement
_REFINEMENTS = 2


@dataclass(frozen=True, eq=False)
class Polyline:
    """Straight between its knots, and level outside. Both arrays are (channels, segments + 1)."""

    knots: np.ndarray
    heights: np.ndarray

    @property
    def segments(self) -> int:
        """How many straight pieces there are."""
        return self.knots.shape[1] - 1

    def ramps(self, x: np.ndarray) -> np.ndarray:
        """How far each of (channels, points) has come along each segment, from 0 to 1."""
        return ((x[:, None] - self.knots[:, :-1, None]) / np.diff(self.knots)[..., None]).clip(0, 1)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.heights[:, :1] + (np.diff(self.heights)[:, None] @ self.ramps(x))[:, 0]


class Fit(NamedTuple):
    """A polyline, and the (channels, points) to which it was fitted."""

    line: Polyline
    x: np.ndarray
    weights: np.ndarray


class PolylineFitter:
    """Fits weighted points, given as (channels, points) in the order of `x`.

    Dynamic programming finds the knots whose chords err least, so a bend is never missed. Least
    squares then sets the heights. With `whole_range`, the first and the last point are knots.
    """

    def __init__(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, whole_range: bool = False
    ) -> None:
        self._x, self._y, self._weights, self._whole_range = x, y, weights, whole_range
        self._chords, before, self._after = _piece_errors(x, y, weights)
        if whole_range:
            before[:, 1:] = self._after[:, :-1] = np.inf
        self._least = [before]  # by the number of segments: the least error up to each candidate
        self._previous: list[np.ndarray] = []

    def fit(self, segments: int) -> Polyline:
        """A good polyline, with its knots on given points."""
        while len(self._previous) < segments:
            totals = self._least[-1][:, None, :] + self._chords
            self._previous.append(totals.argmin(axis=2))
            self._least.append(totals.min(axis=2))
        rows = np.arange(len(self._x))
        path = [(self._least[segments] + self._after).argmin(axis=1)]
        for previous in reversed(self._previous[:segments]):
            path.insert(0, previous[rows, path[0]])
        return self._with_heights(self._x[rows, np.array(path) * _CANDIDATE_STRIDE].T)

    def refined(self, line: Polyline) -> Polyline:
        """The polyline after Gauss-Newton steps on its knots, where they made it better."""
        for _ in range(_REFINEMENTS):
            ramps, widths = line.ramps(self._x), np.diff(line.knots)
            slopes = (np.diff(line.heights) / widths)[..., None] * ((ramps > 0) & (ramps < 1))
            by_knot = np.zeros((len(ramps), ramps.shape[1] + 1, ramps.shape[2]))
            by_knot[:, :-1] -= slopes * (1 - ramps)
            by_knot[:, 1:] -= slopes * ramps
            basis = np.concatenate([by_knot, _hats(ramps)], axis=1)
            moves = self._solve(basis, self._y - line(self._x), 1e-3)[:, : by_knot.shape[1]]
            room = 0.45 * np.pad(widths, ((0, 0), (1, 1)), mode="edge")  # knots keep their order
            if self._whole_range:
                moves[:, [0, -1]] = 0
            knots = line.knots + moves.clip(-room[:, :-1], room[:, 1:])
            trial = self._with_heights(knots)
            better = (self._error(trial) < self._error(line))[:, None]
            line = Polyline(
                np.where(better, knots, line.knots), np.where(better, trial.heights, line.heights)
            )
        return line

    def _with_heights(self, knots: np.ndarray) -> Polyline:
        # Starting from the curve itself keeps a knot with no weight near it in its place.
        line = Polyline(knots, _interpolated(self._x, self._y, knots))
        change = self._solve(_hats(line.ramps(self._x)), self._y - line(self._x), 1e-6)
        return Polyline(knots, line.heights + change)

    def _solve(self, basis: np.ndarray, wanted: np.ndarray, damping: float) -> np.ndarray:
        weighted = basis * self._weights[:, None]
        normal = weighted @ basis.swapaxes(1, 2)
        normal += (damping * normal + 1e-30) * np.eye(basis.shape[1])
        return np.linalg.solve(normal, weighted @ wanted[..., None])[..., 0]

    def _error(self, line: Polyline) -> np.ndarray:
        return (self._weights * (line(self._x) - self._y) ** 2).sum(axis=1)


def _hats(ramps: np.ndarray) -> np.ndarray:
    """For each knot, the polyline that is 1 there and 0 at the others."""
    return -np.diff(ramps, axis=1, prepend=1, append=0)


def _interpolated(x: np.ndarray, y: np.ndarray, at: np.ndarray) -> np.ndarray:
    left = ((x[:, None] <= at[..., None]).sum(axis=2) - 1).clip(0, x.shape[1] - 2)
    x0, x1, y0, y1 = (np.take_along_axis(a, left + step, 1) for a in (x, y) for step in (0, 1))
    return y0 + (y1 - y0) * (at - x0) / (x1 - x0)


def _piece_errors(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Squared errors: of each chord as [end, start], and of a level before and after each knot."""
    x, y = (a - (weights * a).sum(axis=1, keepdims=True) for a in (x, y))
    moments = np.cumsum(weights * np.stack([x**0, x, y, x * x, x * y, y * y]), axis=2)
    moments, x, y = (a[..., ::_CANDIDATE_STRIDE] for a in (moments, x, y))
    end, start = np.tril_indices(x.shape[1], -1)
    slope = (y[:, end] - y[:, start]) / (x[:, end] - x[:, start])
    offset = y[:, start] - slope * x[:, start]

    def error(sums: np.ndarray, slope: np.ndarray | float, offset: np.ndarray) -> np.ndarray:
        count, sx, sy, sxx, sxy, syy = sums
        return (
            syy
            + slope * (slope * sxx + 2 * (offset * sx - sxy))
            + offset * (offset * count - 2 * sy)
        )

    chords = np.full((len(x), x.shape[1], x.shape[1]), np.inf, np.float32)
    chords[:, end, start] = error(moments[..., end] - moments[..., start], slope, offset)
    return chords, error(moments, 0, y).astype(np.float32), error(moments[..., -1:] - moments, 0, y)
