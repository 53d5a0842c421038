"""From a graph's layers to the nodes that both fast engines run.

A node makes sums and takes them through stages. Layers that only work element by element (rescales,
scale layers, additions) join the node before them, so their inputs are never stored.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kneron_mdl.engines.stages import INT32_LIMIT, Addend, AffineStage, StageBuilder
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
    Pass,
    Slice,
    SummingLayer,
    Value,
)
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN, rnd, sat16
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import widening

Range = tuple[int, int]


@dataclass(eq=False)
class WeightedSums:
    """The sums of a convolution or a dense layer.

    They are the exact sums, or if `narrowed`, the int16 total after the last block. A dense layer
    has one row of results for each part.
    """

    layer: Conv | Dense
    sum_shift: np.ndarray
    input_range: Range

    @cached_property
    def weights(self) -> np.ndarray:
        """(outputs, inputs of one output)."""
        return self.layer.weights.reshape(len(self.layer.weights), -1)

    @cached_property
    def block_of(self) -> np.ndarray:
        """The block of each column of `weights`, from 0. Only a dense layer has empty blocks."""
        layer = self.layer
        if isinstance(layer, Dense):
            return np.zeros(self.weights.shape[1], np.intp) if layer.parts is None else layer.parts
        _, channels, rows, columns = layer.weights.shape
        runs = np.arange(channels) // (layer.block_channels or channels)
        if layer.passes is None:
            return runs.repeat(rows * columns)
        passes = np.cumsum(np.bincount(layer.passes.ravel()) > 0)[layer.passes] - 1
        return (passes * (runs[-1] + 1) + runs[:, None, None]).ravel()

    @cached_property
    def blocks(self) -> int:
        if isinstance(self.layer, Dense):
            return self.layer.part_count
        return int(self.block_of.max()) + 1

    @cached_property
    def sum_bound(self) -> int:
        """A bound on the size of a block's sum."""
        largest_input = max(-self.input_range[0], self.input_range[1])
        return int(np.bincount(self.block_of).max()) * 128 * largest_input

    @property
    def narrowed(self) -> bool:
        """Whether the sums have to be rounded block by block."""
        several = isinstance(self.layer, Conv) and self.blocks > 1
        return several or self.sum_bound >= INT32_LIMIT / 2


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


def fuse(graph: Graph) -> list[FusedNode]:
    """The nodes that compute a checked graph, in order."""
    fuser = _Fuser(graph)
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


def _is_scale(layer: Conv) -> bool:
    unmoved = layer.kernel == (1, 1) == tuple(layer.strides) and not any(layer.pads)
    return layer.is_depthwise and unmoved


Begun = tuple[FusedNode, StageBuilder]  # a node that is not complete, and the builder of its steps
_add_layer: LayerTable[None] = LayerTable("the fast engine")


@_add_layer.register(Concat, Slice)
def _add_move(layer: Layer, fuser: "_Fuser") -> None:
    fuser.move(layer, [fuser.range_of(name) for name in layer.inputs])


@_add_layer.register(MaxPool)
def _add_pool(layer: MaxPool, fuser: "_Fuser") -> None:
    only_padding = any(amount >= layer.kernel[axis % 2] for axis, amount in enumerate(layer.pads))
    gives_lowest = only_padding and not layer.zero_padding
    fuser.move(layer, [fuser.range_of((layer.outputs if gives_lowest else layer.inputs)[0])])


@_add_layer.register(Conv)
def _add_conv(layer: Conv, fuser: "_Fuser") -> None:
    if _is_scale(layer):
        fuser.scaled(layer, fuser.go_on(layer.inputs[0]), layer.weights.ravel())
    else:
        size = layer.result_shape([fuser.values[layer.inputs[0]].shape])[1:]
        fuser.weighted(layer, size)


@_add_layer.register(Dense)
def _add_dense(layer: Dense, fuser: "_Fuser") -> None:
    fuser.weighted(layer, (layer.part_count, 1))


@_add_layer.register(Pass)
def _add_pass(layer: Pass, fuser: "_Fuser") -> None:
    factor = widening(fuser.values[layer.inputs[0]].dtype)
    fuser.scaled(layer, fuser.go_on(layer.inputs[0]), factor)


@_add_layer.register(Add)
def _add_sum(layer: Add, fuser: "_Fuser") -> None:
    fuser.scaled(layer, fuser.sum(layer), widening(fuser.values[layer.inputs[0]].dtype))


def _fixed(layer: SummingLayer) -> FixedFinish:
    assert isinstance(layer.finish, FixedFinish)  # the graph has been checked
    return layer.finish


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.values = graph.values
        self.nodes: dict[str, FusedNode] = {}
        self.layer_index = 0
        self._readers = Counter(name for layer in graph.layers for name in layer.inputs)
        self._readers.update(graph.outputs)
        self._ranges: dict[str, Range] = {}

    def range_of(self, name: str) -> Range:
        limits = np.iinfo(self.values[name].dtype)
        return self._ranges.get(name, (limits.min, limits.max))

    def move(self, layer: Layer, ranges: list[Range]) -> None:
        """Add a layer whose result holds only zeros and values from these ranges."""
        (output,), (lows, highs) = layer.outputs, zip(*ranges, strict=True)
        self._ranges[output] = min(*lows, 0), max(*highs, 0)
        value = self.values[output]
        self.nodes[output] = FusedNode(layer, layer.inputs, output, value, self.layer_index)

    def scaled(self, layer: SummingLayer, begun: Begun, factor: np.ndarray | int) -> None:
        """Add a layer whose one block is `factor` times what a node has so far."""
        begun[1].rescale(factor, _fixed(layer).sum_shift).clip()
        self._finish(layer, *begun)

    def _finish(self, layer: SummingLayer, node: FusedNode, builder: StageBuilder) -> None:
        finish, output = _fixed(layer), layer.outputs[0]
        builder.activate(finish)
        if finish.global_sum:
            node, builder = self._total(node, output, finish.global_sum)
        builder.store(finish.bits)
        node.output, node.value = output, self.values[output]
        self.nodes[output] = node
        self._ranges[output] = int(builder.ends.min()), int(builder.ends.max())

    def weighted(self, layer: Conv | Dense, size: tuple[int, ...]) -> None:
        """Add a layer that makes `size` rows and columns of weighted sums."""
        sum_shift = _fixed(layer).sum_shift
        head = WeightedSums(layer, sum_shift, self.range_of(layer.inputs[0]))
        channels = len(layer.weights)
        if head.narrowed:
            builder = StageBuilder(channels, INT16_MIN, INT16_MAX).multiply(1)
        else:
            builder = (
                StageBuilder(channels, -head.sum_bound, head.sum_bound).rescale(1, sum_shift).clip()
            )
        value = Value((1, channels, *size))
        self._finish(
            layer, FusedNode(head, layer.inputs, "", value, self.layer_index, builder), builder
        )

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
        if not self._private_node(first) or self._is_plain_rescale(first):
            first, second = second, first
        node, builder = self.go_on(first)
        if self._is_plain_rescale(second):
            rescale, stages = self.go_on(second)
            builder.add(rescale.inputs[0], stages)
        else:
            builder.add(second, StageBuilder(builder.ends.shape[1], *self.range_of(second)))
        return node, builder.clip(-128, 127) if layer.saturate else builder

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
