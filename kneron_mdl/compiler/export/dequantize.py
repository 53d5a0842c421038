"""A fixed-point graph as the float graph that it approximates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.export.blocks import SaturatingConv, block_counts
from kneron_mdl.compiler.export.finishes import FoldedSteps, float_finishes
from kneron_mdl.compiler.quantization.channels import carried
from kneron_mdl.core.errors import InputError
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
    Pass,
    Resample,
    Slice,
    Value,
    build_graph,
    infer_value,
)
from kneron_mdl.graph.dispatch import LayerTable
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


class _Dequantizer:
    def __init__(
        self, graph: Graph, saturate: bool, knots: Sequence[Knot], factors: Mapping[str, np.ndarray]
    ) -> None:
        self._knots = iter(knots)
        self._graph, self._saturate, self._chosen = graph, saturate, factors
        self._names = Names.beside(graph)
        self._layers: list[Layer] = []
        self._known: dict[str, Value] = {}
        self._factors: dict[str, np.ndarray] = {}
        self._ranges: dict[str, np.ndarray] = {}  # (2, channels): the least and most steps

    def run(self) -> Graph:
        graph = self._graph
        self._factors.update((n, self._own_factor(n)) for n in (*graph.inputs, *graph.constants))
        for layer in graph.layers:
            _ROUTINES(layer, self)
        outputs = [self._in_units(name, self._own_factor(name)) for name in graph.outputs]
        inputs = {name: Value(graph.values[name].shape) for name in graph.inputs}
        constants = {
            name: (array / self._factors[name].reshape(-1, *[1] * (array.ndim - 2))).astype("f4")
            for name, array in graph.constants.items()
        }
        return build_graph(inputs, self._layers, outputs, self._known, constants)

    def _own_factor(self, name: str) -> np.ndarray:
        value = self._graph.values[name]
        if value.dtype == "float32":
            return np.ones(1)
        if name in self._chosen:
            return self._chosen[name]
        if value.scale:
            return dram_formats.factor(value).ravel().astype(np.float64)
        return np.array([INNER_FACTOR * (256 if value.dtype == "int16" else 1)])

    def _per_channel(self, name: str) -> np.ndarray:
        return np.broadcast_to(self._factors[name], self._graph.values[name].shape[1])

    def _range(self, name: str) -> np.ndarray:
        value = self._graph.values[name]
        limits = np.iinfo(value.dtype)
        return self._ranges.get(name, np.outer([limits.min, limits.max], np.ones(value.shape[1])))

    def _in_units(self, name: str, factor: np.ndarray) -> str:
        """The value, rescaled if it was not made with this factor."""
        if np.allclose(self._factors[name], factor, rtol=1e-7, atol=0):
            return name
        scaled = self._names.fresh(f"{name}/rescaled")
        finish = FloatFinish(scale=(self._per_channel(name) / factor).astype(np.float32))
        self._layers.append(Pass(scaled, (name,), (scaled,), finish))
        return scaled

    def moving(self, layer: Layer) -> None:
        name = layer.outputs[0]
        self._factors[name] = carried(layer, [self._per_channel(x) for x in layer.inputs])
        self._ranges[name] = carried(layer, [self._range(x) for x in layer.inputs])
        if isinstance(layer, Resample):  # it may insert zeros
            low, high = self._ranges[name]
            self._ranges[name] = np.stack([low.clip(max=0), high.clip(min=0)])
        if (
            isinstance(layer, MaxPool)
            and layer.zero_padding
            and max(layer.pads) < min(layer.kernel)
        ):
            # Zeros never win against the result of a ReLU, and ordinary padding is more portable.
            layer = replace(layer, zero_padding=bool(self._ranges[name].min() < 0))
        self._layers.append(layer)

    def operator(self, layer: Operator) -> None:
        knot = next(self._knots, None)
        if knot is None or knot.op_type is not None:  # a legacy knot only moves bytes
            self._factors[layer.outputs[0]] = self._factors[layer.inputs[0]]
        else:
            units = (tensor_factor(tensor).ravel() for tensor in knot.inputs)
            layer = replace(layer, inputs=tuple(map(self._in_units, layer.inputs, units)))
            self._factors.update((name, self._own_factor(name)) for name in layer.outputs)
        self._known.update((name, Value(self._graph.values[name].shape)) for name in layer.outputs)
        self._layers.append(layer)

    def summing(self, layer: Conv | Dense | Add | Pass) -> None:
        finish, name = layer.finish, layer.outputs[0]
        if not isinstance(finish, FixedFinish):
            raise InputError(f"layer {layer.name}: expected fixed point, not a float layer")
        self._factors[name] = self._own_factor(name)
        layer, steps = self._sums(layer, len(finish.bias))
        if self._saturate and isinstance(layer, Conv) and block_counts(layer) != (1, 1):
            limit = 2.0 ** (15 + finish.sum_shift)
            if (np.abs(steps.bounds) >= limit).any():
                layer = SaturatingConv(**vars(layer), limit=limit)
        count = layer.part_count if isinstance(layer, Dense) else 1
        if finish.global_sum and not isinstance(layer, Dense):
            unpooled = replace(layer, finish=FloatFinish())
            operands = [self._graph.values[layer.inputs[0]]] * len(layer.inputs)
            count = math.prod(infer_value(unpooled, operands).shape[2:])
        finishes, self._ranges[name] = float_finishes(
            layer, finish, steps, count, self._factors[name]
        )
        names = [self._names.fresh(f"{name}/unfinished") for _ in finishes[1:]] + [name]
        self._layers.append(_folded(replace(layer, outputs=(names[0],)), finishes[0]))
        for before, after, rest in zip(names, names[1:], finishes[1:], strict=False):
            self._layers.append(Pass(f"{after}/finish", (before,), (after,), rest))

    def _sums(
        self, layer: Conv | Dense | Add | Pass, channels: int
    ) -> tuple[Conv | Dense | Add | Pass, FoldedSteps]:
        """The layer on real inputs, and how its sums stand to the chip's."""
        x = layer.inputs[0]
        factor, bounds = self._per_channel(x), self._range(x)
        if isinstance(layer, Conv | Dense):
            groups = layer.groups if isinstance(layer, Conv) else 1
            weights = layer.weights.reshape(groups, channels // groups, len(factor) // groups, -1)
            weights = weights.astype(np.float32)
            # Padding counts as 0, whatever the range of the input.
            low, high = (
                end.reshape(groups, -1, 1) for end in (bounds[0].clip(max=0), bounds[1].clip(0))
            )
            positive, negative = weights.clip(0).sum(axis=3), weights.clip(max=0).sum(axis=3)
            ends = np.stack([positive @ low + negative @ high, positive @ high + negative @ low])
            weights *= factor.reshape(groups, 1, -1, 1)
            layer = replace(layer, weights=weights.reshape(layer.weights.shape))
            return layer, FoldedSteps(np.ones(channels), ends.reshape(2, -1), self._saturate)
        step = 256 if self._graph.values[x].dtype == "int8" else 1
        if isinstance(layer, Pass):
            return layer, FoldedSteps(step * factor, step * bounds, self._saturate)
        steps = FoldedSteps(
            step * factor, step * (bounds + self._range(layer.inputs[1])), self._saturate
        )
        if layer.saturate:
            steps.saturate(-128 * step, 127 * step)
        return replace(
            layer, inputs=(x, self._in_units(layer.inputs[1], factor)), saturate=False
        ), steps


_ROUTINES: LayerTable[None] = LayerTable("the dequantiser")
_ROUTINES.register(Conv, Dense, Add, Pass)(lambda layer, walk: walk.summing(layer))
_ROUTINES.register(MaxPool, Concat, Slice, Resample)(lambda layer, walk: walk.moving(layer))
_ROUTINES.register(Operator)(lambda layer, walk: walk.operator(layer))


def _folded(layer: Conv | Dense | Add | Pass, finish: FloatFinish) -> Layer:
    """The layer with this finish, whose scale goes into the weights if there are any."""
    if not isinstance(layer, Conv | Dense):
        return replace(layer, finish=finish)
    scale = np.ones(1, np.float32) if finish.scale is None else finish.scale
    weights = (layer.weights.T * scale).T
    finish = replace(finish, scale=None)
    if isinstance(layer, Dense):
        return Dense(layer.name, layer.inputs, layer.outputs, weights, finish)
    if isinstance(layer, SaturatingConv):
        return replace(layer, weights=weights, finish=finish, limit=layer.limit * np.abs(scale))
    return replace(layer, weights=weights, finish=finish, block_channels=None, passes=None)
