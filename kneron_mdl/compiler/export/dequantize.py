"""A fixed-point graph as the float graph that it approximates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.compiler.channels import propagate
from kneron_mdl.compiler.export.blocks import SaturatingConv, block_counts
from kneron_mdl.compiler.export.finishes import FoldedSteps, float_finishes
from kneron_mdl.compiler.walker import Walk
from kneron_mdl.compiler.weights import (
    own_finish,
    weights_by_channel,
    with_finish,
    with_scale_folded,
)
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    FloatFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    PadChannels,
    Pass,
    Rearrange,
    Resample,
    Slice,
    SummingLayer,
    Value,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import widening
from kneron_mdl.parser import Knot, Tensor

# A NEF does not record the scale of inner tensors. With this one a ReLU6 comes out as itself.
INNER_FACTOR = 127 / 6


def tensor_factor(tensor: Tensor) -> np.ndarray:
    """As `dram_formats.factor`, but 1 for a tensor that is stored in float."""
    return np.ones((), np.float32) if tensor.layout == "RAW_FLOAT" else dram_formats.factor(tensor)


def dequantize(
    graph: Graph,
    saturate: bool,
    knots: Sequence[Knot] = (),
    factors: Mapping[str, np.ndarray] | None = None,
) -> Graph:
    """The float graph. `saturate` keeps the chip's limits wherever a value can reach them.

    `knots` are those of the model that was lifted, and `factors` overrides the recorded ones.
    """
    return _Dequantizer(graph, saturate, knots, factors or {}).run()


class _Dequantizer(Walk):
    """Knows the factors of each value that it has made, and the bounds of its stored integers."""

    def __init__(
        self, graph: Graph, saturate: bool, knots: Sequence[Knot], factors: Mapping[str, np.ndarray]
    ) -> None:
        self.fixed, self.saturate, self.knots = graph.values, saturate, iter(knots)
        self._chosen = factors
        self.factors = {name: self.own_factor(name) for name in (*graph.inputs, *graph.constants)}
        self.known_bounds: dict[str, np.ndarray] = {}
        self.same_as: dict[str, str] = {}  # values that differ from another only in their factors
        values = {name: Value(value.shape) for name, value in graph.values.items()}
        constants = {
            name: (array / self.factors[name].reshape(-1, *[1] * (array.ndim - 2))).astype("f4")
            for name, array in graph.constants.items()
        }
        super().__init__(replace(graph, values=values, constants=constants))

    def run(self) -> Graph:
        for layer in self.source.layers:
            _in_float(layer, self)
        return self.graph([self.in_units(x, self.own_factor(x)) for x in self.source.outputs])

    def add(self, layer: Layer, value: Value | None = None) -> str:
        inputs = tuple(self.same_as.get(name, name) for name in layer.inputs)
        return super().add(
            layer if inputs == layer.inputs else replace(layer, inputs=inputs), value
        )

    def position(self, layer: Layer) -> int:
        """How many layers were added before this one."""
        return list(self._layers).index(layer)

    def is_inner(self, name: str) -> bool:
        """Whether a value's factors are free to choose."""
        return not (name in self._chosen or self.fixed[name].scale)

    def own_factor(self, name: str) -> np.ndarray:
        value = self.fixed[name]
        if value.dtype == "float32":
            return np.ones(1)
        if name in self._chosen:
            return self._chosen[name]
        if value.scale:
            return dram_formats.factor(value).ravel().astype(np.float64)
        return np.array([INNER_FACTOR * 256 / widening(value.dtype)])

    def per_channel(self, name: str) -> np.ndarray:
        return np.broadcast_to(self.factors[name], self.shape(name)[1])

    def bounds(self, name: str) -> np.ndarray:
        """The least and the greatest stored integer, as (2, channels)."""
        limits = np.iinfo(self.fixed[name].dtype)
        widest = np.outer([limits.min, limits.max], np.ones(self.shape(name)[1]))
        return self.known_bounds.get(name, widest)

    def in_units(self, name: str, factor: np.ndarray) -> str:
        """The value, rescaled if it was not made with this factor."""
        if np.allclose(self.factors[name], factor, rtol=1e-7, atol=0):
            return name
        finish = FloatFinish(scale=(self.per_channel(name) / factor).astype(np.float32))
        return self.add(self.named(Pass("", (), (), finish), f"{name}/rescaled", name))

    def add_finished(self, layer: SummingLayer, steps: FoldedSteps) -> None:
        """Add a layer that reads real values, whose sums stand to the chip's as `steps` say."""
        finish, name = layer.finish, layer.outputs[0]
        assert isinstance(finish, FixedFinish), "only quantised and lifted graphs come here"
        self.factors[name] = self.own_factor(name)
        if self.saturate and isinstance(layer, Conv) and block_counts(layer) != (1, 1):
            limit = 2.0 ** (finish.width - 1 + finish.sum_shift)
            if (np.abs(steps.bounds) >= limit).any():
                layer = SaturatingConv(**vars(layer), limit=limit)
        count = layer.part_count if isinstance(layer, Dense) else 1
        if finish.global_sum and not isinstance(layer, Dense):
            count = math.prod(layer.result_shape([self.shape(x) for x in layer.inputs])[1:])
        finishes, self.known_bounds[name] = float_finishes(
            layer, finish, steps, count, self.factors[name]
        )
        if self._only_rescales(layer, finishes[0]):
            self._absorb(layer, finishes[0])
            return
        names = [self.names.fresh(f"{name}/unfinished") for _ in finishes[1:]] + [name]
        self.add(_without_blocks(with_finish(replace(layer, outputs=(names[0],)), finishes[0])))
        for before, after, rest in zip(names, names[1:], finishes[1:], strict=False):
            self.add(Pass(f"{after}/finish", (before,), (after,), rest))

    def _only_rescales(self, layer: SummingLayer, finish: FloatFinish) -> bool:
        """Whether a layer is one of those that stand around others to give each channel its own
        scale. The plain graph has no use for them."""
        source, result = layer.inputs[0], layer.outputs[0]
        is_pointwise = isinstance(layer, Pass) or (
            isinstance(layer, Conv)
            and layer.is_depthwise
            and (layer.kernel, layer.strides, any(layer.pads)) == ((1, 1), (1, 1), False)
        )
        assert isinstance(layer.finish, FixedFinish)
        is_wide = layer.finish.width > 16 or self.fixed[source].dtype == "int16"
        if self.saturate or not (is_pointwise and is_wide and self.is_inner(result)):
            return False
        has_steps = any(x is not None for x in (finish.bias, finish.slope, finish.high))
        is_positive = (self._gain(layer, finish) > 0) | ~self.bounds(source).any(axis=0)
        is_linear = finish.low is None or not finish.low.any()  # but for a ReLU
        return bool(is_positive.all()) and is_linear and not (has_steps or finish.global_average)

    def _gain(self, layer: SummingLayer, finish: FloatFinish) -> np.ndarray:
        weights = layer.weights.ravel() if isinstance(layer, Conv) else 1
        gain = weights * (1 if finish.scale is None else finish.scale)
        return np.broadcast_to(gain, self.shape(layer.outputs[0])[1]).astype(np.float64)

    def _absorb(self, layer: SummingLayer, finish: FloatFinish) -> None:
        name, gain = layer.outputs[0], self._gain(layer, finish)
        self.factors[name] = self.factors[name] * np.where(gain > 0, gain, 1)
        if finish.low is None:
            self.same_as[name] = self.same_as.get(layer.inputs[0], layer.inputs[0])
        else:
            self.add(Pass(layer.name, layer.inputs, layer.outputs, FloatFinish(low=finish.low)))


_in_float: LayerTable[None] = LayerTable("the dequantiser")


@_in_float.register(Concat, Slice, MaxPool, Resample)
def _moving(layer: Layer, walk: _Dequantizer) -> None:
    name = layer.outputs[0]
    walk.factors[name] = propagate(layer, [walk.per_channel(x) for x in layer.inputs])
    low, high = propagate(layer, [walk.bounds(x) for x in layer.inputs])
    if isinstance(layer, Resample):  # it may insert zeros
        low, high = low.clip(max=0), high.clip(min=0)
    if isinstance(layer, MaxPool) and layer.zero_padding and max(layer.pads) < min(layer.kernel):
        # Zeros never win against the result of a ReLU, and ordinary padding is more portable.
        layer = replace(layer, zero_padding=bool(low.min() < 0))
    walk.known_bounds[name] = np.stack([low, high])
    walk.add(layer)


@_in_float.register(PadChannels)
def _padding(layer: PadChannels, walk: _Dequantizer) -> None:
    source, name, after = layer.inputs[0], layer.outputs[0], (0, layer.count)
    walk.factors[name] = np.pad(walk.per_channel(source), after, "median")
    walk.known_bounds[name] = np.pad(walk.bounds(source), ((0, 0), after))
    walk.add(layer)


@_in_float.register(Rearrange)
def _rearranging(layer: Rearrange, walk: _Dequantizer) -> None:
    """Each input is first given the factors of the places where its elements go."""
    name, inputs = layer.outputs[0], []
    own = walk.factors[layer.inputs[0]]
    keeps_factor = walk.is_inner(name) and len(layer.inputs) == own.size == 1
    walk.factors[name] = factor = own if keeps_factor else walk.own_factor(name)
    if factor.ndim == 1 and layer.indices.ndim == 4:
        factor = factor[:, None, None]
    places, wanted = layer.indices.ravel(), np.broadcast_to(factor, layer.indices.shape).ravel()
    for source in layer.inputs:
        shape = walk.shape(source)
        is_own = (places >= 0) & (places < math.prod(shape))
        needed = np.full(shape[1] if len(shape) == 4 else 1, wanted[0])
        channels = places[is_own] * len(needed) // math.prod(shape)
        needed[channels] = wanted[is_own]
        differs = walk.factors[source].size > 1 or walk.factors[source].item() != needed[0]
        if (needed[channels] != wanted[is_own]).any() or (len(shape) != 4 and differs):
            raise UnsupportedError(
                f"layer {layer.name} moves a tensor whose scales do not follow its channels; "
                "only the exact export can express it"
            )
        inputs.append(walk.in_units(source, needed))
        places = places - math.prod(shape)
    walk.add(replace(layer, inputs=tuple(inputs)))


@_in_float.register(Operator)
def _knot(layer: Operator, walk: _Dequantizer) -> None:
    knot = next(walk.knots, None)
    if knot is None or knot.op_type is not None:  # a legacy knot only moves bytes
        walk.factors[layer.outputs[0]] = walk.factors[layer.inputs[0]]
    else:
        units = (tensor_factor(tensor).ravel() for tensor in knot.inputs)
        layer = replace(layer, inputs=tuple(map(walk.in_units, layer.inputs, units)))
        walk.factors.update((name, walk.own_factor(name)) for name in layer.outputs)
    walk.add(layer)


@_in_float.register(Conv, Dense)
def _weighted(layer: Conv | Dense, walk: _Dequantizer) -> None:
    factor, (low, high) = walk.per_channel(layer.inputs[0]), walk.bounds(layer.inputs[0])
    weights = weights_by_channel(layer, len(factor)).astype(np.float32)
    # Padding counts as 0, whatever the range of the input.
    low, high = (end.reshape(len(weights), -1, 1) for end in (low.clip(max=0), high.clip(0)))
    positive, negative = weights.clip(0).sum(axis=3), weights.clip(max=0).sum(axis=3)
    ends = np.stack([positive @ low + negative @ high, positive @ high + negative @ low])
    weights *= factor.reshape(len(weights), 1, -1, 1)
    steps = FoldedSteps(np.ones(len(layer.weights)), ends.reshape(2, -1), walk.saturate)
    walk.add_finished(replace(layer, weights=weights.reshape(layer.weights.shape)), steps)


@_in_float.register(Add, Pass)
def _unweighted(layer: Add | Pass, walk: _Dequantizer) -> None:
    if isinstance(layer, Add) and layer.factors is not None:
        _weighted_add(layer, layer.factors, walk)
        return
    first, *others = layer.inputs
    factor, step = walk.per_channel(first), widening(walk.fixed[first].dtype)
    bounds = np.sum([walk.bounds(x) for x in layer.inputs], axis=0)
    steps = FoldedSteps(step * factor, step * bounds, walk.saturate)
    if isinstance(layer, Add) and layer.saturate:
        steps.saturate(-128 * step, 127 * step)
        layer = replace(layer, saturate=False)
    inputs = (first, *(walk.in_units(x, factor) for x in others))
    walk.add_finished(replace(layer, inputs=inputs), steps)


def _weighted_add(layer: Add, weights: np.ndarray, walk: _Dequantizer) -> None:
    """The operand that a convolution has just made takes on the units of the other."""
    pairs = list(zip(layer.inputs, weights, strict=True))
    makers = (walk.maker(walk.same_as.get(name, name)) for name in layer.inputs)
    lateness = [walk.position(maker) if isinstance(maker, Conv) else -1 for maker in makers]
    kept, weight = pairs[int(lateness[0] > lateness[1])]
    unit = walk.per_channel(kept) * weight
    bounds = np.sum([walk.bounds(name) * each for name, each in pairs], axis=0)
    inputs = tuple(walk.in_units(name, unit / each) for name, each in pairs)
    plain = replace(layer, inputs=inputs, factors=None)
    walk.add_finished(plain, FoldedSteps(unit, bounds, walk.saturate))


def _without_blocks(layer: Layer) -> Layer:
    """A float layer with its scale in the weights, and no grouping of sums that has no effect."""
    if not isinstance(layer, Conv | Dense):
        return layer
    scale, layer = own_finish(layer).scale, with_scale_folded(layer)
    if isinstance(layer, SaturatingConv):
        return replace(layer, limit=layer.limit * (1 if scale is None else np.abs(scale)))
    if isinstance(layer, Dense):
        return replace(layer, parts=None, part_count=1)
    return replace(layer, block_channels=None, passes=None)
