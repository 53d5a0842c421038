"""How long a chip takes for its work, from a few constants of its hardware.

Transfers take their turn with the arithmetic, while weights stream in beside it. Each chip's folder
may have a module `timing` with its constants as `TIMING`.
"""

import math
from dataclasses import dataclass

from kneron_mdl._support.alignment import round_up
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Add, Conv, Dense, Layer, MaxPool, Pass
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.npu_sim.lifting import Traffic
from kneron_mdl.npu_sim.program import chip_module
from kneron_mdl.npu_sim.steps import RGBA, Shape, ceil_div

_WINDOW = 3  # rows and columns of the multiplier array; a larger kernel takes several passes

_cycles: LayerTable[float] = LayerTable("the timing model")


@dataclass(frozen=True)
class Timing:
    """A chip's constants. The three rates include stalls."""

    clock_hz: float
    dram_bytes_per_second: float
    rows_at_once: int
    window_channels: int  # the input channels that a 3x3 convolution takes at once
    point_channels: int  # the same for a 1x1 one
    window_macs_per_cycle: float
    point_macs_per_cycle: float
    values_per_cycle: float  # results of a depthwise convolution, an addition, a pool or a copy

    def arithmetic_seconds(self, layer: Layer, shape: Shape) -> float:
        """For a layer, or a band of it, on an input of this (C, H, W).

        A stride saves nothing, since the chips compute every place and then drop some.
        """
        channels, rows, columns = shape
        places = round_up(rows, self.rows_at_once) * columns
        return _cycles(layer, self, channels, places) / self.clock_hz

    def dram_seconds(self, size_bytes: int) -> float:
        """For moving this many bytes between DRAM and the chip."""
        return size_bytes / self.dram_bytes_per_second

    def seconds(self, traffic: Traffic) -> tuple[float, float]:
        """The time that some work computes, and the time that it waits for DRAM."""
        busy, waiting = 0.0, self.dram_seconds(traffic.read + traffic.written)
        for step in traffic.steps:
            seconds = self.arithmetic_seconds(step.layer, step.operands[0].shape)
            busy += seconds
            waiting += max(self.dram_seconds(step.weight_bytes) - seconds, 0)
        return busy, waiting


def find_timing(target: str) -> Timing:
    """The constants of the chip with this name."""
    module = chip_module(target, "timing")
    if module is None:
        raise UnsupportedError(
            f"the speed of the {target} is not modelled, since no file with a published time is "
            "at hand to check it against"
        )
    timing: Timing = module.TIMING
    return timing


@_cycles.register(Conv)
def _convolution(layer: Conv, timing: Timing, channels: int, places: int) -> float:
    outputs = len(layer.weights)
    passes = math.prod(ceil_div(size, _WINDOW) for size in layer.kernel)
    if layer.is_depthwise and layer.groups > 1:
        return outputs * passes * places / timing.values_per_cycle
    # The chips have no other groups: those run as one convolution, with zeros.
    if layer.kernel == (1, 1):
        inputs = round_up(channels, timing.point_channels)
        return outputs * inputs * places / timing.point_macs_per_cycle
    at_once = RGBA.channels if channels <= RGBA.channels else timing.window_channels
    products = outputs * round_up(channels, at_once) * passes * _WINDOW**2
    return products * places / timing.window_macs_per_cycle


@_cycles.register(Dense)
def _dense(layer: Dense, timing: Timing, channels: int, places: int) -> float:
    return layer.weights.size / timing.point_macs_per_cycle


@_cycles.register(Add, Pass, MaxPool)
def _each_value(layer: Layer, timing: Timing, channels: int, places: int) -> float:
    return channels * places / timing.values_per_cycle
