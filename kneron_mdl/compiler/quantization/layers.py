"""One float layer and the factors around it, to the numbers that a chip can hold.

A weight is stored as `w * Fy / Fx * 2**exponent`. The chip adds rounded block sums in 16 bits,
where `2**(8 - headroom)` is one step of the result: `headroom` is how many doublings of the
output's range a partial sum may reach before it saturates. The activation's `gain` is the part of
it that is still there when the bias is added.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.compiler.quantization.rounding import rounded_across_channels, rounded_kernels
from kneron_mdl.compiler.quantization.statistics import MAX_COVARIANCE_CHANNELS, Statistics
from kneron_mdl.compiler.targets import NumberFormat
from kneron_mdl.compiler.targets.finishes import every
from kneron_mdl.compiler.weights import weights_by_channel
from kneron_mdl.graph import (
    Add,
    Conv,
    Dense,
    FixedFinish,
    FloatFinish,
    GlobalSum,
    Layer,
    Multiplier,
    Pass,
)
from kneron_mdl.graph.dispatch import LayerTable

MAX_RESCALE = 3.99  # just below the largest multiplier of a rescale
CLAMP_TOLERANCE = 1e-3
_WORTH_DOUBLING = 72  # below this weight, a range 13% wider buys the weights one more bit
_VISIBLE_SLOPE = 1 / 16  # behind a smaller one, a saturated sum makes no visible error
_EXACT_BIAS_PARTS = 128  # up to here a dense layer's bias is right to a quarter of a step
# Tuned on ResNet-18 and ResNet-50 with the photographs of benchmarks/compiler_accuracy.py.
_DEVIATIONS = 6  # how far from its mean a partial sum is expected
_SUM_MARGIN = 1.25  # on the sums that calibration has seen
_NOISE_FOR_SPARE_BIT = 0.02  # the share of noise that one more bit of headroom may cost


@dataclass(frozen=True, eq=False)
class Signal:
    """A value in fixed point: each channel's factor, and what was seen in it."""

    factor: np.ndarray
    seen: Statistics
    positions: int  # in one channel


@dataclass(frozen=True, eq=False)
class LayerContext:
    """All that a layer's numbers depend on besides the layer: its first input, and its result."""

    x: Signal
    y: Signal
    numbers: NumberFormat
    bias_correction: bool


# Takes a layer that has been through `prepare`, its finish and a `LayerContext`.
quantize_layer: LayerTable[list[Layer]] = LayerTable("the quantiser")


def low_before_activation(finish: FloatFinish | FixedFinish, seen: Statistics) -> np.ndarray:
    """The lowest sum that still shows in the result."""
    if not isinstance(finish.slope, np.ndarray):
        return np.minimum(seen.low, 0)
    shown = np.where(finish.slope > 0, np.minimum(seen.low, 0), -np.maximum(seen.high, 0))
    bound = shown / np.maximum(np.abs(finish.slope), _VISIBLE_SLOPE) * (finish.slope != 0)
    return bound if seen.lowest_sum is None else np.maximum(bound, seen.lowest_sum)


def hidden_by_slope(finish: FloatFinish, seen: Statistics) -> np.ndarray:
    """How far below zero sums go that a slope then shrinks; 0 without a slope."""
    return -low_before_activation(finish, seen) * (finish.slope is not None)


def sum_range(finish: FloatFinish, seen: Statistics) -> np.ndarray:
    """The largest magnitude that matters between a layer's last block and its activation."""
    bias = 0 if finish.bias is None else finish.bias
    low, high = (
        _SUM_MARGIN * low_before_activation(finish, seen),
        _SUM_MARGIN * np.maximum(seen.high, 0),
    )
    return np.max(np.abs(np.broadcast_arrays(bias, low, low - bias, high - bias)), axis=0)


def largest_taps(layer: Conv | Dense, channels: int) -> np.ndarray:
    """Each kernel's largest magnitude, as (groups, outputs of a group, inputs of a group)."""
    taps = np.moveaxis(weights_by_channel(layer, channels), 3, 0)
    return np.abs(taps, order="C").max(axis=0)


def largest_weights(layer: Conv | Dense, x: Signal) -> np.ndarray:
    """For each output channel, the most that one step of one input adds to it.

    Training leaves any weights at all on a channel that is always zero; those may saturate.
    """
    sizes = largest_taps(layer, len(x.factor))
    steps = (x.seen.peak > 0) / x.factor if x.seen.peak.any() else 1 / x.factor
    return (sizes * steps.reshape(len(sizes), 1, -1)).max(axis=2).ravel()


def stretch_to_whole_weight(layer: Conv | Dense, x: Signal, factor: np.ndarray) -> np.ndarray:
    """A slightly wider output range for which each channel's largest weight is a whole number.

    That makes averages and copies exact. Just above 63.5, a slightly smaller weight can be doubled
    to 127, which gains a bit.
    """
    largest = largest_weights(layer, x) * factor
    stored = np.maximum(largest * 2.0 ** _largest_exponent(largest), 63.5)
    return stored / np.where(stored < _WORTH_DOUBLING, 63.499, np.floor(stored))


def _largest_exponent(largest: np.ndarray) -> np.ndarray:
    return np.floor(np.log2(127.001 / np.maximum(largest, 1e-30))).clip(-32, 32)


def _doublings(steps: np.ndarray) -> np.ndarray:
    """How often the int8 range must be doubled to hold this many steps."""
    return np.ceil(np.log2(np.maximum(steps, 1e-3) / 128))


class _WeightsInSteps:
    """A layer's weights, in output steps for one step of an input, and the inputs' moments."""

    def __init__(self, layer: Conv | Dense, x: Signal, y: Signal) -> None:
        weights = weights_by_channel(layer, len(x.factor))
        groups = len(weights)
        self.weights = weights * (1 / x.factor).astype(np.float32).reshape(groups, 1, -1, 1)
        self.weights *= y.factor.astype(np.float32).reshape(groups, -1, 1, 1)
        self.largest = largest_weights(layer, x) * y.factor
        self.mean = (x.seen.mean * x.factor).reshape(groups, 1, -1)
        self.square = (x.seen.square * x.factor**2).reshape(groups, 1, -1)
        self.kernel = layer.weights.shape[2:]
        self.x = x
        self.measured = x.seen.count > 0
        self.energy = np.repeat(
            self.square.sum(axis=2).ravel() * weights.shape[3], weights.shape[1]
        )

    def partial_sums(self) -> np.ndarray:
        """How many steps the running sum of each output channel may reach."""
        drift = np.cumsum(self.weights.sum(axis=3) * self.mean, axis=2)
        variance = np.maximum(self.square - self.mean**2, 0)
        squares = np.einsum("goit,goit->goi", self.weights, self.weights)
        deviation = np.sqrt((squares * variance).sum(axis=2))
        return (np.abs(drift).max(axis=2) + _DEVIATIONS * deviation).ravel()

    def rounded(self, exponent: np.ndarray, correct: bool) -> tuple[np.ndarray, np.ndarray]:
        """The int8 weights, and the mean number of steps that rounding them has taken away."""
        powers = (2.0**exponent).astype(np.float32)
        exact = self.weights * powers.reshape(len(self.weights), -1, 1, 1)
        groups, _, channels, taps = exact.shape
        excerpt = self.x.seen.excerpt
        if excerpt is not None and groups == taps == 1 and 1 < channels <= MAX_COVARIANCE_CHANNELS:
            inputs = excerpt * self.x.factor.astype(np.float32)[:, None]
            whole = rounded_across_channels(exact[..., 0], inputs)[..., None]
        elif self.kernel:
            whole = rounded_kernels(exact, *self.kernel)
        else:
            whole = np.rint(exact).clip(-128, 127)
        lost = ((exact - whole).sum(axis=3) * self.mean).sum(axis=2).ravel() / 2.0**exponent
        return whole.astype(np.int8), lost if correct and self.measured else np.zeros_like(lost)


def _shifts(
    products: _WeightsInSteps,
    blocks: int,
    gain: int,
    headroom: np.ndarray | int,
    numbers: NumberFormat,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each channel's exponent, sum shift and sum gain: those with the least noise that fit."""
    grid = np.meshgrid(numbers.sum_shifts, range(numbers.max_sum_gain + 1))
    shifts, sum_gains = (axis.reshape(-1, 1).astype(np.int32) for axis in grid)
    exponents = 8 + shifts - gain - sum_gains
    overflow = np.maximum(exponents - _largest_exponent(products.largest), 0)
    lacking = np.maximum(headroom - gain - sum_gains, 0)
    block_noise = blocks * np.where(shifts > 0, 4.0**shifts, 0)
    noise = (products.energy + 1 + block_noise) / 4.0**exponents  # 1 is that of storing the result
    spare = np.minimum(gain + sum_gains - headroom, 2) * (blocks > 1)
    cost = np.log(noise + 1) - _NOISE_FOR_SPARE_BIT * spare
    best = np.lexsort(np.broadcast_arrays(noise, cost, lacking, overflow), axis=0)[0]
    return exponents[best, 0], shifts[best, 0], sum_gains[best, 0]


def _gain(steps: np.ndarray, numbers: NumberFormat) -> int:
    return int(np.clip(_doublings(steps).max(), 0, numbers.max_gain))


def _int16(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(-32768, 32767).astype(np.int32)


def _bias_steps(finish: FloatFinish, y: Signal) -> np.ndarray:
    return y.factor * (0 if finish.bias is None else finish.bias)


@quantize_layer.register(Conv)
def _conv(layer: Conv, finish: FloatFinish, context: LayerContext) -> list[Layer]:
    y, numbers = context.y, context.numbers
    products = _WeightsInSteps(layer, context.x, y)
    inputs = layer.weights.shape[1]
    passes = 1 if layer.passes is None else int(layer.passes.max()) + 1
    blocks = passes * math.ceil(inputs / (layer.block_channels or inputs))
    steps = sum_range(finish, y.seen) * y.factor
    needed = np.maximum(steps, products.partial_sums()) if blocks > 1 else steps
    if numbers.bias_before_gain:  # then only a slope needs a gain of its own
        gain = _gain(_SUM_MARGIN * hidden_by_slope(finish, y.seen) * y.factor, numbers)
        headroom: np.ndarray | int = _doublings(needed)
    else:
        gain, headroom = _gain(steps, numbers), _doublings(needed) if blocks > 1 else 0
    exponent, shift, sum_gain = _shifts(products, blocks, gain, headroom, numbers)
    weights, lost = products.rounded(exponent, context.bias_correction)
    bias, zeros = (_bias_steps(finish, y) + lost) * 2 ** (8 - gain), np.zeros_like(shift)
    if numbers.bias_before_gain:
        fixed = FixedFinish(shift, zeros, _int16(bias / 2**sum_gain), -sum_gain)
    else:
        fixed = FixedFinish(shift, sum_gain, _int16(bias), zeros)
    fixed = _activated(fixed, finish, context, gain)
    return [replace(layer, weights=weights.reshape(layer.weights.shape), finish=fixed)]


@quantize_layer.register(Dense)
def _dense(layer: Dense, finish: FloatFinish, context: LayerContext) -> list[Layer]:
    """Each part saturates by itself and gets its share of the bias; their total is exact.

    With an activation the layer stores 16 bits, and a Pass follows.
    """
    x, y, numbers = context.x, context.y, context.numbers
    products, count = _WeightsInSteps(layer, x, y), layer.part_count
    bias = _bias_steps(finish, y)
    part_steps = _largest_part(products, x, layer.parts) + np.abs(bias) / count
    finest = min(math.floor(math.log2(_EXACT_BIAS_PARTS / count)), 0)
    below = _SUM_MARGIN * hidden_by_slope(finish, y.seen) * y.factor
    gain = _gain(np.maximum(part_steps, below), numbers)
    headroom = int(np.clip(_doublings(part_steps).max(), finest, gain))
    exponent, shift, sum_gain = _shifts(products, count, headroom, headroom, numbers)
    weights, lost = products.rounded(exponent, context.bias_correction)
    share = _int16((bias + lost) * 2.0 ** (8 - headroom) / count)
    total = _global_sum(len(bias), 2.0 ** (headroom - gain), numbers)
    fixed = FixedFinish(shift, sum_gain, share, np.zeros_like(share), global_sum=total)
    layer = replace(layer, weights=weights.reshape(layer.weights.shape), finish=fixed)
    activation = _activated(FixedFinish.neutral(len(bias)), finish, context, gain)
    if activation.gain is None:
        return [layer]
    sums = (f"{layer.outputs[0]}/sums",)
    return [
        replace(layer, outputs=sums, finish=replace(fixed, bits=16)),
        Pass(f"{layer.name}/activation", sums, layer.outputs, activation),
    ]


@quantize_layer.register(Add)
def _add(layer: Add, finish: FloatFinish, context: LayerContext) -> list[Layer]:
    fixed = _rescaling(finish, context, optional=True)
    return [replace(layer, finish=fixed, saturate=context.numbers.add_saturates)]


@quantize_layer.register(Pass)
def _pass(layer: Pass, finish: FloatFinish, context: LayerContext) -> list[Layer]:
    if not finish.global_average:
        return [replace(layer, finish=_rescaling(finish, context, optional=False))]
    ratio = context.y.factor / context.x.factor * (1 if finish.scale is None else finish.scale)
    total = _global_sum(len(ratio), ratio[0] / context.x.positions, context.numbers)
    return [replace(layer, finish=replace(FixedFinish.neutral(len(ratio)), global_sum=total))]


def _rescaling(finish: FloatFinish, context: LayerContext, optional: bool) -> FixedFinish:
    """From the input's factors to the result's, then the activation."""
    x, y, shifts = context.x, context.y, context.numbers.rescale_shifts
    fixed = FixedFinish.neutral(len(y.factor))
    if not shifts:  # `prepare` and `Factors` have seen to it that the factors are equal
        return _activated(fixed, finish, context, 0)
    gain = _gain(_SUM_MARGIN * hidden_by_slope(finish, y.seen) * y.factor, context.numbers)
    ratio = y.factor / x.factor / 2**gain
    if not (optional and np.allclose(ratio, 1, rtol=1e-5, atol=0)):
        shift = np.floor(np.log2(32767 / ratio)).clip(min(shifts), max(shifts)).astype(np.int32)
        fixed = replace(fixed, scale=Multiplier(_int16(ratio * 2.0**shift), shift))
    return _activated(fixed, finish, context, gain)


def _largest_part(products: _WeightsInSteps, x: Signal, parts: np.ndarray | None) -> np.ndarray:
    """Steps that the inputs of one part add, with two of them at their peak at once."""
    peaks = np.abs(products.weights[0]) * (x.seen.peak * x.factor).astype(np.float32)[:, None]
    squares = np.zeros((1 if parts is None else parts.max() + 1, len(peaks)), np.float32)
    np.add.at(
        squares,
        np.zeros(peaks[0].size, int) if parts is None else parts,
        peaks.reshape(len(peaks), -1).T ** 2,
    )
    return np.sqrt(2 * squares.max(axis=0))


def _activated(
    fixed: FixedFinish, finish: FloatFinish, context: LayerContext, gain: int
) -> FixedFinish:
    factor, shift = context.y.factor, context.numbers.slope_shift
    channels = len(factor)
    if finish.low is not None:
        high = _clamp(finish, factor, gain, context.numbers)
        fixed = replace(fixed, low=every(channels, 0), high=high)
    elif finish.slope is not None or gain:
        slope = np.ones(channels) if finish.slope is None else finish.slope
        fixed = replace(fixed, slope=Multiplier(_int16(slope * 2**shift), every(channels, shift)))
    else:
        return fixed
    return replace(fixed, gain=every(channels, gain))


def _clamp(
    finish: FloatFinish, factor: np.ndarray, gain: int, numbers: NumberFormat
) -> np.ndarray | None:
    """The one clamp for all channels, if the range of any of them reaches the upper limit.

    Where saturation does the work, it changes no result, but tells an export to keep the limit.
    """
    if finish.high is None or (finish.high * factor).min() > 127 * (1 + CLAMP_TOLERANCE):
        return None
    steps = min(float((finish.high * factor).max()), 127) if numbers.clamps else 127
    return every(len(factor), round(steps * 2 ** (8 - gain)))


def _global_sum(channels: int, ratio: float, numbers: NumberFormat) -> GlobalSum:
    """What the multiplier's own shift cannot do is done to the total, if the chip can."""
    wanted, most = math.floor(math.log2(32767 / ratio)), numbers.max_average_shift or 0
    first = next((x for x in numbers.total_shifts if wanted - x <= most), numbers.total_shifts[-1])
    shift = min(wanted - first, most)
    factor = max(round(ratio * 2 ** (first + shift)), 1)
    multiplier = Multiplier(every(channels, factor), every(channels, shift))
    return GlobalSum(every(channels, first), multiplier)
