"""Chooses the factor of every channel of every value: real = q / factor.

A convolution can take any factor on each input and output channel, since its weights absorb them.
So each channel gets the range that it needs, which is cross-layer equalisation without changing
the float network. Channels are tied only where the chip demands it: across layers that move
bytes, between the operands of an Add, and within an output.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from kneron_mdl.compiler.channels import propagate
from kneron_mdl.compiler.fusion import is_linear, upper_bounds
from kneron_mdl.compiler.quantization import layers as fixed
from kneron_mdl.compiler.quantization.margins import (
    INACTIVE_SHARE,
    MARGIN,
    NARROWEST,
    output_limit,
    with_margin,
)
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.quantization.preparing import is_average, is_rigid
from kneron_mdl.compiler.quantization.statistics import Statistics
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets import NumberFormat
from kneron_mdl.compiler.weights import weights_by_channel
from kneron_mdl.graph import Add, Conv, Dense, Graph, Layer

_AVERAGE_MARGIN = 1.4  # an average has only one number a sample to go by; tuned on ResNets
_MAX_STEP_RATIO = 32  # output steps for one input step; the chips' weights reach further still
# These two were chosen with the networks of benchmarks/zoo.py.
_COARSE = 3  # times the step that a channel would have if no Add tied it to another
_HARMFUL_STEPS = 6  # of a reader's result, for one such step
_MAX_ROUNDS = 16  # of widening; ranges settle in two or three
_NARROWEST_AVERAGE = 1 / 64  # of its input's range, which keeps its multiplier within 16 bits


def input_radix(seen: Statistics) -> int:
    """The power of two with the least error, or without samples the largest that clips little."""
    peak = float(seen.peak.max()) or 1.0
    radix = math.floor(math.log2(129 / peak))  # clips by at most two steps
    if seen.tail is None:
        return radix
    return min((radix, radix + 1), key=lambda r: seen.squared_error(127 / 2.0**r).sum())


class Factors:
    """Each channel has a slot for its limit, 127 / factor. Tied channels share one."""

    def __init__(
        self,
        graph: Graph,
        statistics: Mapping[str, Statistics],
        radices: Mapping[str, int],
        options: Quantization,
        numbers: NumberFormat,
        free_edges: Collection[str],
        rescaled: Collection[str],
    ) -> None:
        self.graph, self.statistics, self.options = graph, statistics, options
        self._numbers, self._max_gain = numbers, 2**numbers.max_gain
        self._max_bias = 2**numbers.max_sum_gain if numbers.bias_before_gain else self._max_gain
        self._outputs = [name for name in graph.outputs if name not in free_edges]
        self._free_inputs = [name for name in graph.inputs if name not in radices]
        self._slots: dict[str, np.ndarray] = {}
        self._count = 0
        self._exact_copies: set[str] = set()
        self._rigid_copies: dict[str, np.ndarray] = {}  # the source of each channel
        self._computed: list[Layer] = []
        self._number_channels({*rescaled, *self._outputs})
        self._root = np.arange(self._count)
        self._limits = np.zeros(self._count)
        self._untied = np.zeros(self._count)  # the limits that the slots' own values ask for
        self._tie_as_the_chip_demands()
        for name, radix in radices.items():
            self._limits[self._roots(name)] = self._untied[self._slots[name]] = 127 / 2.0**radix
        self._meet_demands()
        self._widen_until_settled()
        self._sharers = np.bincount(self._root, minlength=self._count)

    def __getitem__(self, name: str) -> np.ndarray:
        return 127 / self._limits[self._roots(name)]

    def signal(self, name: str) -> fixed.Signal:
        """A value's factors as they now stand, with its statistics."""
        positions = math.prod(self.graph.values[name].shape[2:])
        return fixed.Signal(self[name], self.statistics[name], positions)

    def finalize(self, layer: Layer) -> None:
        """Fix the factors of a layer's result, now that those of its inputs are final."""
        name = layer.outputs[0]
        if name in self._exact_copies or name in self._rigid_copies:
            return
        roots = self._roots(name)
        if is_average(layer):
            self._limits[roots] = self._average_limits(layer)
        elif isinstance(layer, Conv | Dense) and name not in self._outputs:
            limits, high = self._limits[roots], layer.finish.high
            wider = limits * fixed.stretch_to_whole_weight(
                layer, self.signal(layer.inputs[0]), self[name]
            )
            alone = (self._sharers[roots] == 1) & (high is None or wider <= high)
            self._limits[roots[alone]] = wider[alone]

    def _roots(self, name: str) -> np.ndarray:
        return self._root[self._slots[name]]

    def _number_channels(self, own_factors: set[str]) -> None:
        """A layer that only moves or copies values keeps their slots, and so rounds nothing."""
        rigid: set[int] = set()  # slots whose factor cannot be chosen freely

        def number(name: str) -> None:
            self._slots[name] = self._count + np.arange(self.graph.values[name].shape[1])
            self._count += len(self._slots[name])

        for name in self.graph.inputs:
            number(name)
            rigid.update(self._slots[name].tolist())
        for layer in self.graph.layers:
            name, slots = layer.outputs[0], [self._slots[x] for x in layer.inputs]
            sources = None if name in own_factors else _copied_channels(layer, len(slots[0]))
            if float_finish(layer) is None:
                self._slots[name] = propagate(layer, slots)
            elif sources is not None and rigid.isdisjoint(slots[0].tolist()):
                self._slots[name] = slots[0][sources]
                self._exact_copies.add(name)
            else:
                number(name)
                self._computed.append(layer)
                if sources is not None:  # it takes the same factors, unless a tie widens them
                    self._rigid_copies[name] = sources
                rigid.update(self._slots[name].tolist() if is_rigid(layer, self._numbers) else ())

    def _tie_as_the_chip_demands(self) -> None:
        for layer in self._computed:
            if isinstance(layer, Add):
                self._tie(self._slots[layer.inputs[0]], self._slots[layer.inputs[1]])
                if not self._numbers.rescale_shifts:
                    self._tie(self._slots[layer.inputs[0]], self._slots[layer.outputs[0]])
            if not self.options.equalize and not is_average(layer):
                self._tie_within(layer.outputs[0])
        for name in self._outputs:
            self._tie_within(name)

    def _tie_within(self, name: str) -> None:
        slots = self._slots[name]
        self._tie(slots, np.full_like(slots, self._roots(name).min()))

    def _tie(self, first: np.ndarray, second: np.ndarray) -> None:
        """Union-find on all pairs at once; every slot points straight at its root afterwards."""
        while (self._root[first] != self._root[second]).any():
            a, b = self._root[first], self._root[second]
            np.minimum.at(self._root, np.maximum(a, b), np.minimum(a, b))
            while (self._root[self._root] != self._root).any():
                self._root = self._root[self._root]
        np.maximum.at(self._limits, self._root, self._limits.copy())

    def _demand(self, name: str, limits: np.ndarray) -> None:
        np.maximum.at(self._limits, self._roots(name), limits)

    def _want(self, name: str, limits: np.ndarray) -> None:
        np.maximum.at(self._untied, self._slots[name], limits)
        self._demand(name, limits)

    def _meet_demands(self) -> None:
        for name in self._free_inputs:
            self._want(name, self._wanted(name))
        rectified = rectified_operands(self.graph)
        free = [
            layer
            for layer in self._computed
            if not is_average(layer) and layer.outputs[0] not in self._rigid_copies
        ]
        for layer in free:
            name = layer.outputs[0]
            self._want(name, self._capped(layer, self._wanted(name, name in rectified)))
            if isinstance(layer, Add):
                self._demand(layer.inputs[0], self._sum_limits(layer))
        useful, bounds = self._useful_limits(), upper_bounds(self.graph)
        for layer in free:
            name = layer.outputs[0]
            if name in self.graph.outputs and name not in bounds:
                continue  # no reader here tells a small channel from an inactive one
            if_active = self._capped(layer, self._wanted(name, name in rectified, INACTIVE_SHARE))
            self._want(name, np.minimum(if_active, useful[self._roots(name)]))
        for name in set(self._outputs).difference(x.outputs[0] for x in self._computed):
            self._demand(name, np.minimum(self._wanted(name), bounds.get(name, np.inf)))

    def harmed_operands(self) -> set[str]:
        """The operands of adds whose shared steps are too coarse for another layer that reads them.

        Such a layer would have to widen its own result. If that is the other operand, ranges grow
        without end.
        """
        adds = [layer for layer in self._computed if isinstance(layer, Add)]
        coarse = np.zeros(self._count, bool)
        for name in (name for layer in adds for name in layer.inputs):
            coarse[self._slots[name]] = True
        coarse &= (self._limits[self._root] > _COARSE * self._untied) & (self._untied > 0)
        harmed = np.zeros_like(coarse)
        for layer in self._computed:
            slots = self._slots[layer.inputs[0]]
            if isinstance(layer, Conv | Dense) and coarse[slots].any():
                taps, own = (
                    fixed.largest_taps(layer, len(slots)),
                    self._untied[self._slots[layer.outputs[0]]],
                )
                shared = (self._limits[self._root[slots]] * coarse[slots]).reshape(len(taps), 1, -1)
                own = np.maximum(own, max(np.median(own), NARROWEST)).reshape(len(taps), -1, 1)
                harmed[slots] |= (taps * shared / own).max(axis=1).ravel() > _HARMFUL_STEPS
        return {name for layer in adds for name in layer.inputs if harmed[self._slots[name]].any()}

    def _widen_until_settled(self) -> None:
        for _ in range(_MAX_ROUNDS):
            before = self._limits.copy()
            for layer in self._computed:
                self._follow_inputs(layer)
            if np.allclose(before, self._limits, rtol=1e-3, atol=0):
                break

    def _wanted(self, name: str, positive_only: bool = False, floor: float = 0) -> np.ndarray:
        """The range that a value asks for, with no channel under `floor` times the median."""
        seen, options = self.statistics[name], self.options
        if name in self._outputs:
            return np.full_like(seen.peak, output_limit(seen) or 1.0)
        sizes = seen.peak
        if options.method == "mse":
            sizes = seen.least_error()
        elif options.method == "percentile":
            sizes = seen.percentile(options.percentile)
        sizes = np.where(sizes > 0, sizes, seen.peak)
        if positive_only:
            sizes = np.minimum(sizes, np.maximum(seen.high, 0))
        return with_margin(sizes, seen.peak_ratio, floor)

    def _useful_limits(self) -> np.ndarray:
        """For each slot, the magnitude at which it alone would overdrive a layer that reads it."""
        effects = np.full(self._count, NARROWEST)
        for layer in self._computed:
            if isinstance(layer, Conv | Dense) and layer.outputs[0] not in self._rigid_copies:
                roots, limits = (
                    self._roots(layer.inputs[0]),
                    self._limits[self._roots(layer.outputs[0])],
                )
                sizes = fixed.largest_taps(layer, len(roots))
                limits = np.maximum(limits, np.median(limits)).reshape(len(sizes), -1, 1)
                np.maximum.at(effects, roots, (sizes / limits).max(axis=1).ravel())
        return 2 / effects

    def _capped(self, layer: Layer, limits: np.ndarray) -> np.ndarray:
        """With a range that ends at the layer's upper limit, saturation does the clipping."""
        finish = float_finish(layer)
        return limits if finish is None or finish.high is None else np.minimum(limits, finish.high)

    def _sum_limits(self, layer: Add) -> np.ndarray:
        """The chip adds in 8 bits, so the operands' common range must hold the sum as well."""
        seen = self.statistics[layer.outputs[0]]
        operands = sum(self.statistics[name].peak for name in layer.inputs)
        below = fixed.low_before_activation(layer.finish, seen)
        sizes = np.minimum(np.maximum(seen.high, -below), operands)
        if layer.finish.slope is None and layer.outputs[0] not in self._outputs:
            return self._capped(layer, self._wanted(layer.outputs[0]))
        return self._capped(layer, with_margin(sizes, seen.peak_ratio))

    def _follow_inputs(self, layer: Layer) -> None:
        """Widen a result where the chip's numbers could not otherwise reach it from its inputs."""
        name = layer.outputs[0]
        if is_average(layer):
            self._limits[self._roots(name)] = self._average_limits(layer)
            return
        if name in self._rigid_copies:
            self._want(name, self._limits[self._roots(layer.inputs[0])][self._rigid_copies[name]])
            return
        seen, finish = self.statistics[name], float_finish(layer)
        assert finish is not None
        near_limit = seen.high * MARGIN > (np.inf if finish.high is None else finish.high)
        if isinstance(layer, Conv | Dense):
            step = (
                127 * fixed.largest_weights(layer, self.signal(layer.inputs[0])) / _MAX_STEP_RATIO
            )
            needed = np.maximum(step, fixed.sum_range(finish, seen) / self._max_bias)
            needed = np.maximum(needed, fixed.hidden_by_slope(finish, seen) / self._max_gain)
            needed = np.where(near_limit, self._capped(layer, needed), needed)
        else:
            needed = 127 / self[layer.inputs[0]] / fixed.MAX_RESCALE
            needed = np.maximum(needed, fixed.hidden_by_slope(finish, seen) / self._max_gain)
        self._demand(name, needed)
        if finish.high is not None and self._numbers.clamps:
            wider = self._limits[self._roots(name)] > finish.high * (1 + fixed.CLAMP_TOLERANCE)
            if (wider & near_limit).any():
                self._tie_within(name)  # the chip has one clamp for all channels

    def _average_limits(self, layer: Layer) -> np.ndarray:
        """The input's limits times the one number that lets every channel's average fit."""
        finish = float_finish(layer)
        assert finish is not None
        source = 127 / self[layer.inputs[0]] * (1 if finish.scale is None else finish.scale)
        wanted = _AVERAGE_MARGIN * self.statistics[layer.outputs[0]].peak
        return source * np.clip((wanted / source).max(), _NARROWEST_AVERAGE, 1)


def _copied_channels(layer: Layer, channels: int) -> np.ndarray | None:
    """For a convolution that only crops, pads or shuffles, the source of each of its channels."""
    finish = float_finish(layer)
    if not isinstance(layer, Conv) or not finish or not is_linear(finish):
        return None
    if np.count_nonzero(layer.weights) > len(layer.weights) or np.any(finish.bias):
        return None
    weights = weights_by_channel(layer, channels)
    if not np.isin(weights, (0, 1)).all() or weights.sum(axis=(2, 3)).max() > 1:
        return None
    first = np.arange(0, channels, weights.shape[2])[:, None]
    return (first + weights.sum(axis=3).argmax(axis=2)).ravel()


def rectified_operands(graph: Graph) -> set[str]:
    """The values that only an Add with a ReLU reads.

    Their negative side may saturate: from there on the sum is negative whatever is added.
    """
    readers = Counter([*graph.outputs, *(name for layer in graph.layers for name in layer.inputs)])
    adds = (x for x in graph.layers if isinstance(x, Add) and x.finish.low is not None)
    return {name for layer in adds for name in layer.inputs if readers[name] == 1}
