"""What the rewrites that depend on calibration data share."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kneron_mdl.compiler.float_layers import depthwise
from kneron_mdl.compiler.quantization.statistics import Statistics
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import Walk, in_place_of
from kneron_mdl.graph import Concat, Conv, FloatFinish, Graph, Layer, Pass, Slice, Value
from kneron_mdl.npu_sim.timing import find_timing


@dataclass
class Knowledge:
    """What is known of a graph's values, by name. The rewrites add those that they make.

    Noise is the energy that an error adds to the model's outputs, as a share of theirs.
    """

    target: Target
    statistics: dict[str, Statistics]
    noises: dict[str, np.ndarray] = field(default_factory=dict)  # of rounding, for each channel
    noise_per_second: float = math.inf  # what the last ramp that was worth its time has saved
    dither: dict[str, np.ndarray] = field(default_factory=dict)  # steps to add before rounding
    added_cost: Counter[str] = field(default_factory=Counter)  # multiply-accumulates

    def rounding_noise(self, name: str) -> np.ndarray:
        """For each channel; 0 where it was not measured."""
        return self.noises.get(name, np.zeros(1))

    def pays(self, seconds: float, noise: float) -> bool:
        """Whether removing this much noise is worth this much more time on the chip."""
        return seconds <= noise / self.noise_per_second


class CalibratedWalk(Walk):
    """Counts the multiply-accumulates of each new layer for the value that `charged` names."""

    def __init__(self, source: Graph, known: Knowledge) -> None:
        super().__init__(source)
        self.known, self.timing = known, find_timing(known.target.name)
        self.charged = ""
        self._originals = set(source.layers)

    def add(self, layer: Layer, value: Value | None = None, free: bool = False) -> str:
        if not free and layer not in self._originals:
            self.known.added_cost[self.charged] += self._cost(layer)
        return super().add(layer, value)

    def refund(self, layer: Layer) -> None:
        """Take off the cost of a layer that the new ones replace."""
        self.known.added_cost[self.charged] -= self._cost(layer)

    def seconds(self, layer: Conv, shape: Sequence[int] | None = None) -> float:
        """Time on the chip, or infinity if it cannot run the layer."""
        source = tuple(shape or self.shape(layer.inputs[0]))
        result = (source[0], *layer.result_shape([source]))
        if self.known.target.refusal(layer, [source], result):
            return math.inf
        return self._seconds(layer, source)

    def seconds_for_a_ramp(self, name: str) -> float:
        """For each channel of a value: making the ramp from a copy, and adding it to the others."""
        batch, channels, *plane = self.shape(name)
        size = min(channels, self.timing.point_channels)
        layers = depthwise(np.ones((1, 1)), size), pointwise(np.ones((size, size)), None)
        return sum(self._seconds(x, (batch, size, *plane)) for x in layers) * channels / size

    def chunks(self, name: str, ramps: int, operands: int = 1) -> list[slice]:
        """Runs of a value's channels that fill the chip's 1x1 multipliers, which spares it zeros.

        They are shorter where the chip could not hold that many ramps of each side by side.
        """
        (batch, channels, *plane), size = self.shape(name), self.timing.point_channels // operands
        copy = Pass("", (), (), FloatFinish())
        while size > 1:
            shape = (batch, min(size, channels) * operands * ramps, *plane)
            if not self.known.target.refusal(copy, [shape], shape):
                break
            size //= 2
        return [slice(start, min(start + size, channels)) for start in range(0, channels, size)]

    def channel_range(self, source: str, part: slice, name: str) -> str:
        """The name of some channels of a value, which are cut out unless they are all."""
        if part.stop - part.start == self.shape(source)[1]:
            return source
        return self.add(self.named(Slice("", (), (), part.start, part.stop), name, source))

    def joined(self, parts: Sequence[str], name: str) -> str:
        """The name of these values side by side."""
        return self.add(self.named(Concat("", (), ()), name, *parts)) if parts[1:] else parts[0]

    def add_in_chunks(self, whole: Layer, parts: Sequence[slice], layers: Sequence[Layer]) -> str:
        """Add nameless layers that each make a part of the result of `whole`."""
        if len(layers) == 1:
            return self.add(in_place_of(whole, layers[0], *layers[0].inputs))
        made = tuple(self.add(self.named(x, f"{whole.name}/sum", *x.inputs)) for x in layers)
        statistics = self.known.statistics
        if whole.outputs[0] in statistics:
            for name, part in zip(made, parts, strict=True):
                statistics[name] = statistics[whole.outputs[0]].of_channels(np.r_[part])
        return self.add(Concat(whole.name, made, whole.outputs))

    def _seconds(self, layer: Conv, source: tuple[int, ...]) -> float:
        """About every second result is stored and loaded again."""
        _, channels, rows, columns = source
        size = layer.weights.size + math.prod(layer.result_shape([source]))
        busy = self.timing.arithmetic_seconds(layer, (channels, rows, columns))
        return busy + self.timing.dram_seconds(size)

    def _cost(self, layer: Layer) -> int:
        return layer.multiply_accumulates([self.values[name] for name in layer.inputs])


def pointwise(matrix: np.ndarray, bias: np.ndarray | None, *inputs: str) -> Conv:
    """A nameless 1x1 convolution."""
    finish = FloatFinish(bias=None if bias is None else bias.astype(np.float32))
    return Conv("", inputs, (), matrix.astype(np.float32)[..., None, None], finish)
