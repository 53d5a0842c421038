"""Polylines as layers: a convolution whose ReLU and saturation make ramps, and one that adds them.

Either may be folded into the convolution next to it.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.compiler.float_layers import Curve, depthwise
from kneron_mdl.compiler.fusion import is_linear
from kneron_mdl.compiler.quantization.curves.fitting import Fit, Polyline
from kneron_mdl.compiler.quantization.curves.walking import CalibratedWalk, Knowledge, pointwise
from kneron_mdl.compiler.quantization.statistics import MAX_COVARIANCE_CHANNELS, Statistics
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.weights import own_finish, with_scale_folded
from kneron_mdl.graph import Conv, FloatFinish, Graph, Layer

# The widths to try, in units of sqrt(range * deviation).
_WIDTHS = (0.25, 0.5, 1, 2)
# About how many steps a channel's largest weight has, in a sum of its own and among those of other
# channels. Tuned on YOLOX-nano.
_LEVELS_IN_SUM, _LEVELS_IN_READER = 90, 30
_POSITIONS_FOR_MOMENTS = 512


@dataclass(frozen=True, eq=False)
class _Ramps:
    """`base + sum(weight * clip((x - start) / width, 0, 1))`, as (channels, ramps) arrays."""

    starts: np.ndarray
    widths: np.ndarray
    weights: np.ndarray
    base: np.ndarray

    @classmethod
    def quietest(cls, fit: Fit, least: np.ndarray, unit: np.ndarray, levels: int) -> "_Ramps":
        """A narrow ramp has fine steps but a small, coarsely rounded weight."""
        each = [cls.of(fit.line, least, unit * width) for width in _WIDTHS]
        best = np.argmin([ramps.noise(fit, levels) for ramps in each], axis=0)
        fields = zip(*(vars(ramps).values() for ramps in each), strict=True)
        return cls(*(np.stack(arrays)[best, np.arange(len(best))] for arrays in fields))

    def noise(self, fit: Fit, levels: int) -> np.ndarray:
        """For each channel, from rounding the ramps and their weights; in proportion only."""
        x, starts, widths = (a.astype(np.float32) for a in (fit.x, self.starts, self.widths))
        ramps = ((x[:, None] - starts[..., None]) / widths[..., None]).clip(0, 1)
        shares = (fit.weights / fit.weights.sum(axis=1, keepdims=True)).astype("f4")[..., None]
        rising, mean, square = (
            (a @ shares)[..., 0] for a in ((ramps > 0) & (ramps < 1), ramps, ramps * ramps)
        )
        weight_step = np.abs(self.weights).max(axis=1, keepdims=True) / levels
        return (rising * (self.weights / 127) ** 2 + (square - mean**2) * weight_step**2).sum(1)

    @classmethod
    def of(cls, line: Polyline, least: np.ndarray, ideal: np.ndarray) -> "_Ramps":
        """Each ramp starts at a knot, and ends at the later one that suits these widths best."""
        starts, ends = line.knots[:, :-1], line.knots[:, 1:].copy()
        ends[:, -1] = np.maximum(ends[:, -1], (starts + 1.001 * least).max(axis=1))
        spans = ends[:, None] - starts[..., None]  # [channel, ramp, last segment]
        misfit = np.abs(np.log(spans.clip(1e-300) / ideal[:, None, None]))
        last = np.where(spans > least[..., None], misfit, np.inf).argmin(axis=2)
        segment = np.arange(line.segments)[:, None]
        rises = (segment >= segment.T) & (segment <= last[:, None])  # [channel, segment, ramp]
        slopes = np.diff(line.heights) / np.diff(line.knots)
        own_slopes = np.linalg.solve(rises.astype(float), slopes[..., None])[..., 0]
        widths = np.take_along_axis(ends, last, axis=1) - starts
        return cls(starts, widths, own_slopes * widths, line.heights[:, 0])

    def statistics(self, seen: Statistics, part: slice, keep_excerpt: bool) -> Statistics:
        """Of the first ramp of each of these channels, then the second, and so on."""
        ones = np.ones(self.starts[part].size)
        if seen.excerpt is None:
            return Statistics.from_range(0 * ones, ones)
        step = 1 if keep_excerpt else math.ceil(seen.excerpt.shape[1] / _POSITIONS_FOR_MOMENTS)
        starts, widths = (a[part].T[..., None].astype("f4") for a in (self.starts, self.widths))
        x = ((seen.excerpt[part, ::step] - starts) / widths).clip(0, 1).reshape(len(ones), -1)
        moments = (x.mean(axis=1, dtype=float), np.square(x).mean(axis=1, dtype=float))
        excerpt = x if keep_excerpt else None
        return Statistics(0 * ones, ones, *moments, count=x.shape[1], excerpt=excerpt)


class _Unsummed(NamedTuple):
    """A curve's result that is never stored, since its readers add up the ramps themselves."""

    ramps: str
    channel: np.ndarray  # of the result, for each ramp
    weights: np.ndarray  # for each ramp
    base: np.ndarray  # for each channel


class RampWalk(CalibratedWalk):
    """Replaces each curve with the ramps of its polyline, given by the name of its result.

    Neither the input nor the result of those in `squares` is stored, since rounding them would
    spoil their difference.
    """

    def __init__(
        self,
        source: Graph,
        known: Knowledge,
        fits: Mapping[str, Fit],
        squares: Container[str],
    ) -> None:
        super().__init__(source, known)
        self._fits, self._squares = fits, squares
        self._unsummed: dict[str, _Unsummed] = {}

    def visit(self, layer: Layer) -> str:
        if isinstance(layer, Curve):
            return self._curve(layer)
        if isinstance(layer, Conv) and layer.inputs[0] in self._unsummed:
            return self._read_ramps(layer)
        return self.add(layer)

    def _curve(self, curve: Curve) -> str:
        result = curve.outputs[0]
        line = self._fits[result].line
        self.charged = result
        parts = self.chunks(result, line.segments)
        maker, in_readers = self._ramp_maker(curve, line), self._pays_in_readers(result, parts)
        spread = np.ptp(line.knots, axis=1) * self.known.statistics[curve.inputs[0]].deviation
        levels = _LEVELS_IN_READER if in_readers else _LEVELS_IN_SUM
        least, unit = self._least_widths(line, maker), np.sqrt(spread + 1e-30)
        ramps = _Ramps.quietest(self._fits[result], least, unit, levels)
        made = [self._add_ramps(curve, maker, ramps, part) for part in parts]
        if in_readers:
            channel = np.hstack([np.tile(np.r_[part], line.segments) for part in parts])
            weights = np.hstack([ramps.weights[part].T.ravel() for part in parts])
            source = self.joined(made, f"{curve.name}/ramps")
            if len(channel) <= MAX_COVARIANCE_CHANNELS:  # the readers' rounding can use an excerpt
                seen = self.known.statistics[curve.inputs[0]]
                each = [ramps.statistics(seen, part, True) for part in parts]
                self.known.statistics[source] = Statistics.joined(each)
            self._unsummed[result] = _Unsummed(
                source, channel, weights.astype(np.float32), ramps.base
            )
            return result
        sums = [
            pointwise(
                np.hstack([np.diag(x) for x in ramps.weights[part].T]), ramps.base[part], source
            )
            for part, source in zip(parts, made, strict=True)
        ]
        return self.add_in_chunks(curve, parts, sums)

    def _ramp_maker(self, curve: Curve, line: Polyline) -> Conv:
        """The convolution that is repeated for each ramp: the curve's own source, or a copy."""
        source, seen = curve.inputs[0], self.known.statistics[curve.inputs[0]]
        copy, maker = depthwise(np.ones((1, 1)), len(line.knots), source), self.maker(source)
        finish = maker and float_finish(maker)
        if not (maker and finish and self.has_one_reader(source)):
            return copy
        if (
            isinstance(maker, Conv)
            and is_linear(finish)
            and (maker.groups == 1 or maker.is_depthwise)
        ):
            maker = with_scale_folded(maker)
            end = (line.knots[:, :-1] + self._least_widths(line, maker)).max(axis=1)
            # A wider last ramp would go on rising where the curve has levelled off.
            overshoots = (end > line.knots[:, -1]) & (line.knots[:, -1] < seen.high)
            extra = (line.segments - 1) * self.seconds(maker) - line.segments * self.seconds(copy)
            pays = self.known.pays(extra, self.known.rounding_noise(source).sum())
            if curve.outputs[0] in self._squares or (pays and not overshoots.any()):
                self.refund(maker)
                return maker
        # Saturation may clip the source where no ramp looks, so it no longer is the model's value.
        clipped = self.add(
            replace(maker, outputs=(self.names.fresh(f"{source}/clipped"),)), free=True
        )
        self.known.statistics[clipped] = seen.clipped(line.knots[:, 0], line.knots[:, -1])
        return replace(copy, inputs=(clipped,))

    def _least_widths(self, line: Polyline, maker: Conv) -> np.ndarray:
        """The chip's bias holds only so many times the range of a result."""
        numbers, bias = self.known.target.numbers, own_finish(maker).bias
        ranges = 2 ** (numbers.max_sum_gain if numbers.bias_before_gain else numbers.max_gain)
        return np.abs(line.knots[:, :-1] - (0 if bias is None else bias[:, None])) / (ranges - 1.5)

    def _pays_in_readers(self, result: str, parts: list[slice]) -> bool:
        readers = [x for x in self.readers(result) if isinstance(x, Conv)]
        # Padding would stand for the foot of the ramps, not for 0.
        plain = all(x.groups == 1 and max(x.pads) <= 0 for x in readers)
        if not plain or len(readers) < len(self.readers(result)) or result in self.source.outputs:
            return False
        count, (batch, channels, *plane) = self._fits[result].line.segments, self.shape(result)
        extra = -sum(map(self.seconds, readers))
        for size in (part.stop - part.start for part in parts):
            total = pointwise(np.zeros((size, size * count)), None)
            extra -= self.seconds(total, (batch, size * count, *plane))
        for reader in readers:
            wide = replace(reader, weights=reader.weights.repeat(count, axis=1))
            extra += self.seconds(wide, (batch, channels * count, *plane))
        return extra <= 0 or (result in self._squares and extra < math.inf)

    def _add_ramps(self, curve: Curve, maker: Conv, ramps: _Ramps, part: slice) -> str:
        """The first ramp of each of these channels, then the second, and so on."""
        starts, widths, bias = ramps.starts[part].T, ramps.widths[part].T, own_finish(maker).bias
        weights = (maker.weights[part] / widths[..., None, None, None]).astype(np.float32)
        biases = (((0 if bias is None else bias[part]) - starts) / widths).astype(np.float32)
        source, groups, name = maker.inputs[0], 1, f"{curve.name}/ramps"
        if maker.groups == 1:
            weights, biases = np.concatenate(list(weights))[None], biases.reshape(1, -1)
        else:
            groups = part.stop - part.start
            source = self.channel_range(source, part, f"{curve.name}/part")
        made = []
        for own_weights, own_bias in zip(weights, biases, strict=True):
            low, high = np.zeros_like(own_bias), np.ones_like(own_bias)
            finish = FloatFinish(bias=own_bias, low=low, high=high)
            layer = replace(maker, weights=own_weights, finish=finish, groups=groups)
            made.append(self.add(self.named(layer, name, source)))
        seen = ramps.statistics(self.known.statistics[curve.inputs[0]], part, False)
        for ramp, channels in zip(made, np.split(np.arange(starts.size), len(made)), strict=True):
            self.known.statistics[ramp] = seen.of_channels(channels)
        return self.joined(made, name)

    def _read_ramps(self, reader: Conv) -> str:
        self.charged = reader.inputs[0]
        source, channel, weights, base = self._unsummed[reader.inputs[0]]
        self.refund(reader)
        reader = with_scale_folded(reader)
        finish = own_finish(reader)
        bias = reader.weights.sum(axis=(2, 3)) @ base + (0 if finish.bias is None else finish.bias)
        weights = reader.weights[:, channel] * weights[:, None, None]
        finish = replace(finish, bias=bias.astype(np.float32))
        return self.add(replace(reader, inputs=(source,), weights=weights, finish=finish))
