"""From a graph's layers to the nodes that both fast engines run.

A node makes sums and takes them through stages. Layers that only work element by element (rescales,
scale layers, additions) join the node before them, so their inputs are never stored.
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from kneron_mdl.engines.look_ups import LookUp
from kneron_mdl.engines.stages import Addend, AffineStage, StageBuilder
from kneron_mdl.engines.sums import Range, WeightedSums, scale_factors, without_idle_rows
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    GlobalSum,
    Graph,
    Layer,
    MaxPool,
    PadChannels,
    Pass,
    Rearrange,
    Resample,
    Slice,
    SummingLayer,
    Value,
)
from kneron_mdl.graph.arithmetic import rnd, sat16, signed_range
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import widening


@dataclass(eq=False)
class FusedNode:
    """Makes one value. Without a head, its stages start from its input."""

    head: WeightedSums | GlobalSum | Layer | None  # a layer is one that only moves values
    inputs: tuple[str, ...]
    output: str
    value: Value
    layer_index: int  # the layer that this node's time is booked to
    builder: StageBuilder | None = None
    steps: tuple[AffineStage | Addend, ...] = field(default=(), init=False)

    @property
    def reads(self) -> tuple[str, ...]:
        """Every value that it needs."""
        return (*self.inputs, *(step.source for step in self.steps if isinstance(step, Addend)))


def fuse(graph: Graph, narrows_last_block: bool = True) -> list[FusedNode]:
    """The nodes that compute a checked graph, in order.

    Unless an engine `narrows_last_block` itself, the stages do so where 32 bits allow it.
    """
    fuser = _Fuser(graph, narrows_last_block)
    for index, layer in enumerate(graph.layers):
        fuser.layer_index = index
        _add_layer(layer, fuser)
    nodes = list(fuser.nodes.values())
    for node in nodes:
        node.steps = node.builder.result() if node.builder else ()
    return nodes


def last_uses(nodes: list[FusedNode], keep: tuple[str, ...]) -> list[list[str]]:
    """For each node, the values that nothing needs after it."""
    last = {name: i for i, node in enumerate(nodes) for name in (node.output, *node.reads)}
    released: list[list[str]] = [[] for _ in nodes]
    for name in last.keys() - set(keep):
        released[last[name]].append(name)
    return [sorted(names) for names in released]


EXACT_BITS = 24  # no sum of two widened operands has more
Begun = tuple[FusedNode, StageBuilder]  # a node that is not complete, and the builder of its steps
_add_layer: LayerTable[None] = LayerTable("the fast engine")


@_add_layer.register(Concat, Slice, PadChannels, Rearrange)
def _add_move(layer: Layer, fuser: "_Fuser") -> None:
    fuser.move(layer, [fuser.range_of(name) for name in layer.inputs])


@_add_layer.register(Resample)
def _add_resample(layer: Resample, fuser: "_Fuser") -> None:
    fuser.move(layer, [fuser.range_of(layer.inputs[0]), (layer.fill, layer.fill)])


@_add_layer.register(LookUp)
def _add_look_up(layer: LookUp, fuser: "_Fuser") -> None:
    fuser.move(layer, [(int(layer.table.min()), int(layer.table.max()))])


@_add_layer.register(MaxPool)
def _add_pool(layer: MaxPool, fuser: "_Fuser") -> None:
    only_padding = any(amount >= layer.kernel[axis % 2] for axis, amount in enumerate(layer.pads))
    gives_lowest = only_padding and not layer.zero_padding
    fuser.move(layer, [fuser.range_of((layer.outputs if gives_lowest else layer.inputs)[0])])


@_add_layer.register(Conv)
def _add_conv(layer: Conv, fuser: "_Fuser") -> None:
    source = fuser.values[layer.inputs[0]]
    if (factors := scale_factors(layer, source.shape)) is None:
        size = layer.result_shape([source.shape])[1:]
        fuser.weighted(without_idle_rows(layer, source.shape[2], size[0]), size)
    else:
        node, builder = fuser.go_on(layer.inputs[0])
        fuser.one_block(layer, node, builder.multiply(factors))


@_add_layer.register(Dense)
def _add_dense(layer: Dense, fuser: "_Fuser") -> None:
    fuser.weighted(layer, (layer.part_count, 1))


@_add_layer.register(Pass)
def _add_pass(layer: Pass, fuser: "_Fuser") -> None:
    node, builder = fuser.go_on(layer.inputs[0])
    fuser.one_block(layer, node, _widened(builder, fuser.values[layer.inputs[0]]))


@_add_layer.register(Add)
def _add_sum(layer: Add, fuser: "_Fuser") -> None:
    node, builder = fuser.sum(layer)
    if layer.factors is None:
        builder = builder.saturate(8) if layer.saturate else builder
        _widened(builder, fuser.values[layer.inputs[0]])
    fuser.one_block(layer, node, builder)


def _widened(builder: StageBuilder, operand: Value) -> StageBuilder:
    return builder.rescale(1 - widening(operand.dtype).bit_length(), EXACT_BITS)


def _fixed(layer: SummingLayer) -> FixedFinish:
    assert isinstance(layer.finish, FixedFinish)  # the graph has been checked
    return layer.finish


class _Fuser:
    def __init__(self, graph: Graph, narrows_last_block: bool) -> None:
        self.values = graph.values
        self._narrows_last_block = narrows_last_block
        self.nodes: dict[str, FusedNode] = {}
        self.layer_index = 0
        self._readers = Counter(name for layer in graph.layers for name in layer.inputs)
        self._readers.update(graph.outputs)
        self._ranges: dict[str, Range] = {}

    def range_of(self, name: str) -> Range:
        return self._ranges.get(name) or signed_range(
            8 if self.values[name].dtype == "int8" else 16
        )

    def move(self, layer: Layer, ranges: list[Range]) -> None:
        """Add a layer whose result holds only zeros and values from these ranges."""
        (output,), (lows, highs) = layer.outputs, zip(*ranges, strict=True)
        self._ranges[output] = min(*lows, 0), max(*highs, 0)
        value = self.values[output]
        self.nodes[output] = FusedNode(layer, layer.inputs, output, value, self.layer_index)

    def one_block(self, layer: SummingLayer, node: FusedNode, builder: StageBuilder) -> None:
        """Add a layer whose one block is what a node has so far."""
        finish = _fixed(layer)
        self._finish(layer, node, builder.rescale(finish.sum_shift, finish.width))

    def _finish(self, layer: SummingLayer, node: FusedNode, builder: StageBuilder) -> None:
        finish, output = _fixed(layer), layer.outputs[0]
        builder.activate(finish)
        if finish.global_sum:
            node, builder = self._total(node, output, finish.global_sum)
        builder.store(finish)
        node.output, node.value = output, self.values[output]
        self.nodes[output] = node
        self._ranges[output] = int(builder.ends.min()), int(builder.ends.max())

    def weighted(self, layer: Conv | Dense, size: tuple[int, ...]) -> None:
        """Add a layer that makes `size` rows and columns of weighted sums."""
        finish, channels = _fixed(layer), len(layer.weights)
        source = self.range_of(layer.inputs[0]), self.values[layer.inputs[0]].dtype
        head = WeightedSums(layer, finish.sum_shift, *source, finish.width)
        if isinstance(layer, Conv) and head.blocks_cannot_show():
            head = replace(head, layer=replace(layer, block_channels=None, passes=None))
        if not head.narrowed:
            builder = StageBuilder(channels, -head.sum_bound, head.sum_bound)
            builder.rescale(finish.sum_shift, finish.width)
        elif self._narrows_last_block or not head.fits_int32:
            builder = StageBuilder(channels, *signed_range(finish.width)).saturate(finish.width)
        else:
            builder = StageBuilder(channels, -head.total_bound, head.total_bound)
            builder.rescale(np.maximum(finish.sum_shift, 0), finish.width)
        value = Value((1, channels, *size))
        node = FusedNode(head, layer.inputs, "", value, self.layer_index, builder)
        self._finish(layer, node, builder)

    def _private_node(self, name: str) -> FusedNode | None:
        """The node that makes `name`, if it may go on instead of storing it."""
        node = self.nodes.get(name)
        return node if node and node.builder and self._readers[name] == 1 else None

    def go_on(self, name: str) -> Begun:
        """The node that makes `name`, or else a new one that loads it."""
        node = self._private_node(name)
        if node and node.builder:
            return self.nodes.pop(name), node.builder
        builder = StageBuilder(self.values[name].shape[1], *self.range_of(name))
        return FusedNode(None, (name,), "", self.values[name], self.layer_index, builder), builder

    def _is_plain_rescale(self, name: str) -> bool:
        node = self._private_node(name)
        if not node or node.head or not node.builder:
            return False
        return not any(isinstance(step, Addend) for step in node.builder.steps)

    def sum(self, layer: Add) -> Begun:
        """A node that has got as far as the sum of two operands."""
        first, second = layer.inputs
        factors = layer.factors
        if not self._private_node(first) or self._is_plain_rescale(first):
            first, second, factors = second, first, None if factors is None else factors[::-1]
        node, builder = self.go_on(first)
        if self._is_plain_rescale(second):
            rescale, stages = self.go_on(second)
            second = rescale.inputs[0]
        else:
            stages = StageBuilder(builder.ends.shape[1], *self.range_of(second))
        if factors is not None:
            builder.multiply(factors[0])
            stages.multiply(factors[1])
        return node, builder.add(second, stages)

    def _total(self, node: FusedNode, name: str, head: GlobalSum) -> Begun:
        """End `node` at its int16 values, and begin a node that adds them up."""
        while name in self.values or name in self.nodes:
            name += "'"
        node.output, node.value = name, Value(node.value.shape, "int16")
        self.nodes[name] = node
        assert node.builder
        count, by = math.prod(node.value.shape[2:]), head.multiplier
        totals = (rnd(count * end, head.shift) for end in node.builder.ends)
        ends = [sat16(rnd(total * by.factor, by.shift)) for total in totals]
        builder = StageBuilder(node.value.shape[1], np.minimum(*ends), np.maximum(*ends))
        return FusedNode(head, (name,), "", node.value, self.layer_index, builder), builder
