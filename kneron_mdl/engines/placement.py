"""Where each value of a native plan lies, so that joining and slicing channels moves no bytes.

A layer writes its result straight into the concatenation that it is a part of. Kernels store whole
vectors, so such a part starts on a multiple of 16 channels. That leaves gaps, which only
convolutions can skip; for other readers, the parts that do not fit are copied.
"""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.alignment import round_up
from kneron_mdl.engines.checks import stored_shape
from kneron_mdl.engines.fusion import FusedNode
from kneron_mdl.engines.memory import CHANNEL_MULTIPLE, Buffers
from kneron_mdl.engines.sums import WeightedSums
from kneron_mdl.graph import Concat, Conv, Graph, Slice, Value
from kneron_mdl.native.plan import BufferTensor


class _Joining(NamedTuple):
    owner: str  # the concatenation whose buffer holds the parts
    starts: list[int]  # each part's first channel there


def element_bytes(value: Value) -> int:
    return 1 if value.dtype == "int8" else 2


def channels_of(tensor: BufferTensor, start: int, count: int) -> BufferTensor:
    return tensor._replace(offset=tensor.offset + start * tensor.channel_pitch, channels=count)


class Placement:
    """Gives out tensors, and frees a buffer when the last value in it is released."""

    def __init__(self, graph: Graph, nodes: list[FusedNode], memory: Buffers) -> None:
        self.tensors: dict[str, BufferTensor] = {}
        self.places: dict[str, np.ndarray] = {}  # of the channels of a tensor that has gaps
        self._memory, self._values = memory, graph.values
        self._homes: dict[str, tuple[str, int]] = {}  # a part's concatenation and first channel
        self._joinings: dict[str, _Joining] = {}
        self._spans: dict[str, int] = {}  # of each owner, in channels
        self._owned: dict[str, BufferTensor] = {}
        self._holders: Counter[int] = Counter()
        self._to_come: Counter[str] = Counter()  # the values that an owner has yet to get
        if joins := [node for node in nodes if isinstance(node.head, Concat)]:
            computed = {n.output for n in nodes if not isinstance(n.head, Concat | Slice)}
            no_gaps = {name for n in nodes for name in n.reads[_skips_gaps(n) :]}
            no_gaps.update(graph.outputs)
            for node in sorted(joins, key=lambda node: -len(node.inputs)):
                self._plan_joining(node, computed, node.output not in no_gaps)

    def _plan_joining(self, node: FusedNode, computed: set[str], allows_gaps: bool) -> None:
        sizes = [self._values[name].shape[1] for name in node.inputs]
        homes = [self._homes.get(name, ("", 0)) for name in node.inputs]
        owner, starts = homes[0][0], [start for _, start in homes]
        is_placed = (
            owner and all(home == owner for home, _ in homes) and len(set(starts)) == len(starts)
        )
        if not (is_placed and (allows_gaps or _adjacent(starts, sizes))):
            steps = [round_up(size, CHANNEL_MULTIPLE) if allows_gaps else size for size in sizes]
            owner, starts = node.output, [0, *accumulate(steps[:-1])]
            self._spans[owner] = starts[-1] + sizes[-1]
            for name, start in zip(node.inputs, starts, strict=True):
                if name in computed and name not in self._homes and start % CHANNEL_MULTIPLE == 0:
                    self._homes[name] = owner, start
                    self._to_come[owner] += 1
        self._joinings[node.output] = _Joining(owner, starts)
        self._to_come[owner] += 1

    def is_part(self, name: str) -> bool:
        """Whether a value has to be made in its place in a concatenation."""
        return name in self._homes

    def new(self, name: str, value: Value, tight: bool = False) -> BufferTensor:
        """Room for a value that a step is about to make."""
        if name not in self._homes:
            return self.view(
                name, self._memory.pixels(stored_shape(value), element_bytes(value), tight)
            )
        owner, start = self._homes[name]
        return self._within(owner, name, start, value.shape[1])

    def view(self, name: str, tensor: BufferTensor) -> BufferTensor:
        """Note that a value is these bytes, which may be another's too."""
        self._holders[tensor.buffer] += 1
        self.tensors[name] = tensor
        return tensor

    def join(self, node: FusedNode) -> list[tuple[BufferTensor, BufferTensor]]:
        """Place a concatenation, and return the copies that it still needs."""
        owner, starts = self._joinings[node.output]
        parts = [self.tensors[name] for name in node.inputs]
        sizes, first = [part.channels for part in parts], min(starts)
        span = max(map(sum, zip(starts, sizes, strict=True))) - first
        whole = self._within(owner, node.output, first, span)
        if not _adjacent(starts, sizes):
            runs = map(np.arange, starts, map(sum, zip(starts, sizes, strict=True)))
            self.places[node.output] = np.concatenate(list(runs)) - first
        copies = []
        for name, part, start in zip(node.inputs, parts, starts, strict=True):
            if self._homes.get(name) != (owner, start):
                # Whole vectors are quicker, and what follows them is a gap or is copied later.
                count = part.channels
                count += 0 if start % CHANNEL_MULTIPLE else -count % CHANNEL_MULTIPLE
                copies.append(
                    (channels_of(part, 0, count), channels_of(whole, start - first, count))
                )
        return copies

    def release(self, name: str) -> None:
        self._let_go(self.tensors.pop(name))

    def _within(self, owner: str, name: str, start: int, channels: int) -> BufferTensor:
        if owner not in self._owned:
            value = self._values[owner]
            shape = self._spans[owner], *value.shape[2:]
            self._owned[owner] = self._memory.pixels(shape, element_bytes(value))
            self._holders[self._owned[owner].buffer] += 1
        tensor = self.view(name, channels_of(self._owned[owner], start, channels))
        self._to_come[owner] -= 1
        if not self._to_come[owner]:
            self._let_go(tensor)
        return tensor

    def _let_go(self, tensor: BufferTensor) -> None:
        self._holders[tensor.buffer] -= 1
        if not self._holders[tensor.buffer]:
            self._memory.release(tensor)


def _skips_gaps(node: FusedNode) -> bool:
    """Whether a node can read a first input whose channels lie anywhere."""
    layer = node.head.layer if isinstance(node.head, WeightedSums) else None
    return isinstance(layer, Conv) and layer.groups == 1


def _adjacent(starts: list[int], sizes: list[int]) -> bool:
    return starts == list(accumulate(sizes[:-1], initial=starts[0]))
