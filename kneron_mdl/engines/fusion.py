"""From a graph's layers to the nodes that both fast engines run.

A node makes sums and takes them through stages. Layers that only work element by element (rescales,
scale layers, additions) join the node before them, so their inputs are never stored.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kneron_mdl.engines.stages import INT32_LIMIT, Finisher, Operand, Stage
from kneron_mdl.graph import (
    Add,
    Conv,
    Dense,
    FixedFinish,
    GlobalSum,
    Graph,
    Layer,
    MaxPool,
    Pass,
    Value,
)
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN, rnd, sat16
from kneron_mdl.graph.shapes import window_count

Range = tuple[int, int]


@dataclass(eq=False)
class Products:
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
    def reach(self) -> int:
        """A bound on the size of a block's sum."""
        largest_input = max(-self.input_range[0], self.input_range[1])
        return int(np.bincount(self.block_of).max()) * 128 * largest_input

    @property
    def narrowed(self) -> bool:
        several = isinstance(self.layer, Conv) and self.blocks > 1
        return several or self.reach >= INT32_LIMIT / 2


@dataclass(eq=False)
class Node:
    """Makes one value. Without a head, its stages start from its input."""

    head: Products | GlobalSum | Layer | None  # a layer is one that only moves values
    inputs: tuple[str, ...]
    output: str
    value: Value
    layer_index: int  # the layer that this node's time is booked to
    finisher: Finisher | None = None
    steps: tuple[Stage | Operand, ...] = field(default=(), init=False)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.inputs, *(step.source for step in self.steps if isinstance(step, Operand)))


def fuse(graph: Graph) -> list[Node]:
    """The nodes that compute a checked graph, in order."""
    fuser = _Fuser(graph)
    for index, layer in enumerate(graph.layers):
        fuser.add(index, layer)
    nodes = list(fuser.nodes.values())
    for node in nodes:
        node.steps = node.finisher.result() if node.finisher else ()
    return nodes


def last_uses(nodes: list[Node], keep: tuple[str, ...]) -> list[list[str]]:
    """For each node, the values that nothing needs after it."""
    last = {name: i for i, node in enumerate(nodes) for name in (node.output, *node.reads)}
    released: list[list[str]] = [[] for _ in nodes]
    for name in last.keys() - set(keep):
        released[last[name]].append(name)
    return [sorted(names) for names in released]


def _is_scale(layer: Conv) -> bool:
    each_channel_alone = layer.weights.shape == (layer.groups, 1, 1, 1)
    return each_channel_alone and tuple(layer.strides) == (1, 1) and not any(layer.pads)


def _may_give_lowest(layer: Layer) -> bool:
    """Whether a window may hold nothing but padding that never wins."""
    if not isinstance(layer, MaxPool) or layer.zero_padding:
        return False
    return any(amount >= layer.kernel[axis % 2] for axis, amount in enumerate(layer.pads))


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.values = graph.values
        self.nodes: dict[str, Node] = {}
        self.readers = Counter(name for layer in graph.layers for name in layer.inputs)
        self.readers.update(graph.outputs)
        self.ranges: dict[str, Range] = {}

    def add(self, index: int, layer: Layer) -> None:
        output = layer.outputs[0]
        if not isinstance(layer, Conv | Dense | Add | Pass):
            if not _may_give_lowest(layer):
                lows, highs = zip(*map(self._range, layer.inputs), strict=True)
                self.ranges[output] = min(*lows, 0), max(*highs, 0)
            self.nodes[output] = Node(layer, layer.inputs, output, self.values[output], index)
            return
        finish = layer.finish
        assert isinstance(finish, FixedFinish)
        node, finisher = self._start(index, layer, finish.sum_shift)
        finisher.activate(finish)
        if finish.global_sum:
            node, finisher = self._total(index, node, output, finish.global_sum)
        finisher.store(finish.bits)
        node.output, node.value = output, self.values[output]
        self.nodes[output] = node
        self.ranges[output] = int(finisher.ends.min()), int(finisher.ends.max())

    def _range(self, name: str) -> Range:
        limits = (-128, 127) if self.values[name].dtype == "int8" else (INT16_MIN, INT16_MAX)
        return self.ranges.get(name, limits)

    def _start(
        self, index: int, layer: Conv | Dense | Add | Pass, sum_shift: np.ndarray
    ) -> tuple[Node, Finisher]:
        """A node that has got as far as the layer's int16 total."""
        factor: np.ndarray | int = 256 if self.values[layer.inputs[0]].dtype == "int8" else 1
        if isinstance(layer, Add):
            node, finisher = self._sum(index, layer)
        elif isinstance(layer, Pass):
            node, finisher = self._continue(index, layer.inputs[0])
        elif isinstance(layer, Conv) and _is_scale(layer):
            node, finisher = self._continue(index, layer.inputs[0])
            factor = layer.weights.ravel()
        else:
            return self._products(index, layer, sum_shift)
        return node, finisher.rescale(factor, sum_shift).clip()

    def _products(
        self, index: int, layer: Conv | Dense, sum_shift: np.ndarray
    ) -> tuple[Node, Finisher]:
        head = Products(layer, sum_shift, self._range(layer.inputs[0]))
        channels = len(layer.weights)
        if head.narrowed:
            finisher = Finisher(channels, INT16_MIN, INT16_MAX).multiply(1)
        else:
            finisher = Finisher(channels, -head.reach, head.reach).rescale(1, sum_shift).clip()
        if isinstance(layer, Dense):
            size = [layer.part_count, 1]
        else:
            sizes, kernel = self.values[layer.inputs[0]].shape[2:], layer.weights.shape[2:]
            size = list(map(window_count, sizes, kernel, layer.strides, layer.pads, layer.pads[2:]))
        value = Value((1, channels, *size))
        return Node(head, layer.inputs, "", value, index, finisher), finisher

    def _private_node(self, name: str) -> Node | None:
        """The node that makes `name`, if it may go on instead of storing it."""
        node = self.nodes.get(name)
        return node if node and node.finisher and self.readers[name] == 1 else None

    def _continue(self, index: int, name: str) -> tuple[Node, Finisher]:
        node = self._private_node(name)
        if node and node.finisher:
            return self.nodes.pop(name), node.finisher
        finisher = Finisher(self.values[name].shape[1], *self._range(name))
        return Node(None, (name,), "", self.values[name], index, finisher), finisher

    def _is_plain_rescale(self, name: str) -> bool:
        node = self._private_node(name)
        if not node or node.head or not node.finisher:
            return False
        return not any(isinstance(step, Operand) for step in node.finisher.steps)

    def _sum(self, index: int, layer: Add) -> tuple[Node, Finisher]:
        first, second = layer.inputs
        if not self._private_node(first) or self._is_plain_rescale(first):
            first, second = second, first
        node, finisher = self._continue(index, first)
        if self._is_plain_rescale(second):
            rescale, stages = self._continue(index, second)
            finisher.add(rescale.inputs[0], stages)
        else:
            finisher.add(second, Finisher(finisher.ends.shape[1], *self._range(second)))
        return node, finisher.clip(-128, 127) if layer.saturate else finisher

    def _total(self, index: int, node: Node, name: str, head: GlobalSum) -> tuple[Node, Finisher]:
        """End `node` at its int16 values, and begin a node that adds them up."""
        while name in self.values or name in self.nodes:
            name += "'"
        node.output, node.value = name, Value(node.value.shape, "int16")
        self.nodes[name] = node
        assert node.finisher
        count, by = math.prod(node.value.shape[2:]), head.multiplier
        totals = (rnd(count * end, head.shift) for end in node.finisher.ends)
        ends = [sat16(rnd(total * by.factor, by.shift)) for total in totals]
        finisher = Finisher(node.value.shape[1], np.minimum(*ends), np.maximum(*ends))
        return Node(head, (name,), "", node.value, index, finisher), finisher
