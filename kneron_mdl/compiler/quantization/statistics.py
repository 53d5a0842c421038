"""What calibration data does to each channel of each value, and the range to keep for it."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler._onnx import open_session
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.float_layers import Curve
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.walker import Walk, pruned, rewrite
from kneron_mdl.compiler.weights import with_finish
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.calibration import Samples
from kneron_mdl.graph import Conv, Dense, FloatFinish, Graph, Layer, Pass

Sample = Sequence[np.ndarray] | np.ndarray  # one array for each input of a graph
T = TypeVar("T")

_MAX_TAIL = 4096
_INPUT_TAIL_SHARE = 0.01  # halving an input's range never pays if it clips more than this
MAX_COVARIANCE_CHANNELS = 512
_POSITIONS_FOR_COVARIANCE, _POSITIONS_FOR_CURVES = 4096, 1024  # in an excerpt
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True, eq=False)
class Statistics:
    """One float64 for each channel."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    square: np.ndarray  # the mean of the squares
    # The mean of the samples' peaks over the largest, in the median channel. The default is
    # that of a late layer, which asks for wide margins.
    peak_ratio: float = 0.45
    count: int = 0  # numbers seen in a channel; 0 where mean and square are only guesses
    tail: np.ndarray | None = None  # (channels, k): the largest magnitudes seen, descending
    lowest_sum: np.ndarray | None = None  # before a slope, which may hide it
    # (channels, k): the values at some places of all samples, where a curve or a 1x1 kernel reads.
    excerpt: np.ndarray | None = None

    @classmethod
    def from_range(cls, low: np.ndarray, high: np.ndarray) -> "Statistics":
        """With moments that are typical of such a range."""
        size = np.maximum(high, -low)
        return cls(low, high, (low + high) / 8, (size / 4) ** 2)

    @classmethod
    def joined(cls, parts: Sequence["Statistics"]) -> "Statistics":
        """For values of one size, side by side. It has what all of them have."""
        arrays: dict[str, Any] = {"tail": None, "lowest_sum": None, "excerpt": None}
        for key in vars(parts[0]):
            each = [getattr(part, key) for part in parts]
            if all(isinstance(x, np.ndarray) for x in each) and len({x[0].size for x in each}) == 1:
                arrays[key] = np.concatenate(each)
        return replace(parts[0], **arrays, count=min(part.count for part in parts))

    @property
    def peak(self) -> np.ndarray:
        """The largest magnitude."""
        return np.maximum(np.maximum(self.high, -self.low), 0)

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation."""
        return np.sqrt(np.maximum(self.square - self.mean**2, 0))

    def of_channels(self, channels: np.ndarray) -> "Statistics":
        """For a value that is made of these channels."""
        arrays = {key: x[channels] for key, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays)

    def shifted(self, offset: np.ndarray) -> "Statistics":
        """For this value plus a number for each channel."""
        low, high, mean = self.low + offset, self.high + offset, self.mean + offset
        return Statistics(low, high, mean, self.deviation**2 + mean**2, self.peak_ratio, self.count)

    def clipped(self, low: np.ndarray, high: np.ndarray) -> "Statistics":
        """For a value of which nothing beyond these limits matters."""
        peak = np.maximum(np.abs(low), np.abs(high))[:, None]
        tail = None if self.tail is None else np.minimum(self.tail, peak)
        return replace(
            self, low=self.low.clip(low, high), high=self.high.clip(low, high), tail=tail
        )

    def percentile(self, percent: float) -> np.ndarray:
        """The magnitude that this share of a channel's numbers does not exceed."""
        if self.tail is None:
            return self.peak
        rank = int(self.count * (1 - percent / 100))
        return self.tail[:, min(rank, self.tail.shape[1] - 1)].astype(np.float64)

    def squared_error(self, limit: np.ndarray | float) -> np.ndarray:
        """For each channel, what rounding to 127 steps and clipping at `limit` cost in all."""
        assert self.tail is not None
        clipped = np.maximum(self.tail - np.reshape(limit, (-1, 1)), 0)
        return self.count * (np.asarray(limit) / 127) ** 2 / 12 + (clipped**2).sum(axis=1)

    def least_error(self) -> np.ndarray:
        """The limit with the least squared error."""
        if self.tail is None:
            return self.peak
        limits = np.linspace(1, 0.3, 15)[:, None] * self.peak
        best = np.argmin([self.squared_error(limit) for limit in limits], axis=0)
        return limits[best, np.arange(len(best))]


def from_ranges(graph: Graph, ranges: Mapping[str, tuple[Any, Any]]) -> dict[str, Statistics]:
    """Statistics from recorded (min, max) pairs, each a number or one number a channel."""
    found = {}
    for name, pair in ranges.items():
        if name in graph.values and len(graph.values[name].shape) == 4:
            channels = graph.values[name].shape[1]
            ends = [np.asarray(end, np.float64).ravel() for end in pair]
            if len(ends) != 2 or any(end.size not in (1, channels) for end in ends):
                raise InputError(f"the range of {name!r} needs two ends of 1 or {channels} numbers")
            low, high = (np.broadcast_to(end, channels) for end in ends)
            if not (np.isfinite(low) & np.isfinite(high) & (low <= high)).all():
                raise InputError(f"the range of {name!r} is not finite, or ends before it starts")
            found[name] = Statistics.from_range(low, high)
    return found


def scattered(samples: Sequence[T], count: int) -> Sequence[T]:
    """One of each `count`th of the samples, at irregular steps, since their kinds may alternate."""
    count = min(count, len(samples))
    ends = np.arange(count + 1) * len(samples) // count
    picks = ends[:-1] + np.arange(count) * _GOLDEN_RATIO % 1 * np.diff(ends)
    return Samples(picks.astype(int).tolist(), samples.__getitem__)


def float_runs(
    graph: Graph, samples: Iterable[Sample], wanted: Container[str] | None = None
) -> Iterator[dict[str, np.ndarray]]:
    """The values of a float graph, all or the `wanted` ones, for each sample, by ONNX Runtime.

    The dictionary is emptied before the next sample runs, which halves the memory.
    """
    names = [x.outputs[0] for x in graph.layers if wanted is None or x.outputs[0] in wanted]
    session = open_session(to_onnx(pruned(graph, names))) if names else None
    for number, sample in enumerate(samples):
        values = _feeds(graph, sample, number)
        if session:
            values.update(zip(names, session.run(None, values), strict=True))
        yield values
        values.clear()


def _feeds(graph: Graph, sample: Sample, number: int) -> dict[str, np.ndarray]:
    arrays = [sample] if isinstance(sample, np.ndarray) else list(sample)
    shapes = [graph.values[name].shape for name in graph.inputs]
    given = [np.shape(array) for array in arrays]
    if [(1, *shape) if len(shape) == 3 else shape for shape in given] != shapes:
        raise InputError(f"calibration sample {number} has the shapes {given}, not {shapes}")
    feeds = {
        name: np.ascontiguousarray(array, np.float32).reshape(shape)
        for name, array, shape in zip(graph.inputs, arrays, shapes, strict=True)
    }
    if not all(np.isfinite(array).all() for array in feeds.values()):
        raise InputError(f"calibration sample {number} holds NaN or infinity")
    return feeds


def measure(
    graph: Graph,
    samples: Sequence[Sample],
    names: Collection[str],
    tail_share: float,
    progress: Progress,
) -> dict[str, Statistics]:
    """Run the samples. Of each channel, the largest `tail_share` of the magnitudes are kept too."""
    excerpted, observers = _excerpt_sizes(graph), {}
    for name in names:
        share = _INPUT_TAIL_SHARE if name in graph.inputs else tail_share
        length = math.ceil(len(samples) * math.prod(graph.values[name].shape[2:]) * share) + 8
        length = min(length, _MAX_TAIL) if share else 0
        observers[name] = _ChannelObserver(length, excerpted.get(name, 0), len(samples))
    probed, sums = _with_sums_before_slopes(graph)
    sums = {name: probe for name, probe in sums.items() if name in observers}
    lowest: dict[str, Any] = dict.fromkeys(sums, 0.0)
    progress("Calibrating", 0, len(samples))
    for number, arrays in enumerate(float_runs(probed, samples, {*names, *sums.values()})):
        for name, probe in sums.items():
            lowest[name] = np.minimum(lowest[name], arrays[probe].min(axis=(0, 2, 3)))
        for name, observer in observers.items():
            if not observer.add(arrays[name].reshape(arrays[name].shape[1], -1)):
                maker = next((layer.name for layer in graph.layers if name in layer.outputs), name)
                raise InputError(f"layer {maker} overflows on calibration sample {number}")
        progress("Calibrating", number + 1, len(samples))
    return {
        name: replace(observers.pop(name).statistics(), lowest_sum=lowest.get(name))
        for name in names
    }


def _excerpt_sizes(graph: Graph) -> dict[str, int]:
    sizes = {x.inputs[0]: _POSITIONS_FOR_CURVES for x in graph.layers if isinstance(x, Curve)}
    for layer in graph.layers:
        channels = graph.values[layer.inputs[0]].shape[1]
        mixes_channels = isinstance(layer, Conv | Dense) and layer.weights[0].size == channels
        if mixes_channels and channels <= MAX_COVARIANCE_CHANNELS:
            sizes[layer.inputs[0]] = min(_POSITIONS_FOR_COVARIANCE, 16 * max(channels, 64))
    return sizes


def _with_sums_before_slopes(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """The graph with each slope as a layer of its own, and for its result the name of its input."""
    sums = {}

    def split_off_slope(layer: Layer, walk: Walk) -> str | None:
        finish = float_finish(layer)
        if finish is None or finish.slope is None or isinstance(layer, Pass):
            return None
        name, bare = layer.outputs[0], with_finish(layer, replace(finish, slope=None))
        sums[name] = walk.add(walk.named(bare, f"{name}/sums", *layer.inputs))
        return walk.add(Pass(layer.name, (sums[name],), (name,), FloatFinish(slope=finish.slope)))

    return rewrite(graph, split_off_slope), sums


class _ChannelObserver:
    def __init__(self, tail_length: int, excerpt_size: int, samples: int) -> None:
        self.tail_length, self.excerpt_size = tail_length, excerpt_size
        self.places = math.ceil(excerpt_size / samples)  # of each sample
        self.excerpts: list[np.ndarray] = []
        self.count = self.samples = 0
        self.sum_of_highs: Any = 0.0
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.total: Any = 0.0
        self.squares: Any = 0.0
        self.tail: np.ndarray | None = None

    def add(self, x: np.ndarray) -> bool:
        """Take in a (channels, positions) array, and say whether it was finite."""
        self.count += x.shape[1]
        self.samples += 1
        high = x.max(axis=1).astype(np.float64)
        with np.errstate(all="ignore"):
            self.low = np.minimum(self.low, x.min(axis=1).astype(np.float64))
            self.high = np.maximum(self.high, high)
            self.sum_of_highs = self.sum_of_highs + np.maximum(high, 0)
            self.total = self.total + np.einsum("cp->c", x).astype(np.float64)
            self.squares = self.squares + np.einsum("cp,cp->c", x, x).astype(np.float64)
        if len(self.excerpts) < self.excerpt_size:
            self.excerpts.append(x.take(_some_places(x.shape[1], self.places, self.samples), 1))
        if self.tail_length:
            magnitudes = np.abs(x) if self.tail is None else np.hstack([self.tail, np.abs(x)])
            first = max(magnitudes.shape[1] - self.tail_length, 0)
            magnitudes.partition(first, axis=1)
            self.tail = magnitudes[:, first:].copy()
        return bool(np.isfinite(self.squares).all())

    def statistics(self) -> Statistics:
        tail = None if self.tail is None else np.sort(self.tail, axis=1)[:, ::-1]
        moments = (self.total / self.count, self.squares / self.count)
        active = self.high > 0
        # A prior of two samples at half the peak keeps a handful of samples from scoring near 1.
        ratios = (self.sum_of_highs[active] / self.high[active] + 1) / (self.samples + 2)
        peak_ratio = float(np.median(ratios)) if active.any() else 1.0
        excerpt = np.hstack(self.excerpts) if self.excerpts else None
        return Statistics(
            self.low, self.high, *moments, peak_ratio, self.count, tail, excerpt=excerpt
        )


@lru_cache(maxsize=32)  # a network has few sizes of plane
def _some_places(size: int, count: int, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).choice(size, min(count, size), replace=False))
