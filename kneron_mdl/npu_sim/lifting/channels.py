"""Joins layers that a stream runs a few channels at a time, and drops padding channels."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Add, Conv, Dense, Layer, MaxPool, PadChannels, Pass
from kneron_mdl.npu_sim.lifting.nodes import (
    Run,
    Runs,
    TracedTensor,
    channel_count,
    cut,
    has_parts,
    join,
)

# The arrays of a layer that do not run along its output channels.
_SHARED = ("passes", "parts")
_BY_OPERAND = "factors"  # it has a row of channels for each operand

AnyLayer = TypeVar("AnyLayer")


def outline(item: Any) -> Hashable:
    """What two chunks of one layer have in common."""
    if item is None:
        return None
    own: list[Hashable] = [type(item)]
    for name, part in vars(item).items():
        if part is None:
            own.append(None)
        elif isinstance(part, np.ndarray):
            if name in _SHARED:
                own.append(part.tobytes())
            else:
                own.append(() if name == _BY_OPERAND else part.shape[1:])
        elif name != "groups":
            own.append(outline(part) if has_parts(part) else part)
    return tuple(own)


def per_channel(items: Sequence[Any], combine: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Any:
    """The first item, with each per-channel array replaced by `combine` of those of all items."""
    parts = dict(vars(items[0]))
    for name, part in parts.items():
        if isinstance(part, np.ndarray) and name not in _SHARED:
            own = [getattr(item, name) for item in items]
            parts[name] = combine([x.T for x in own]).T if name == _BY_OPERAND else combine(own)
        elif has_parts(part):
            parts[name] = per_channel([getattr(item, name) for item in items], combine)
    return type(items[0])(**parts)


def channel_arrays(item: Any) -> Iterator[np.ndarray]:
    """All per-channel arrays of a layer, with the channels first."""
    for name, part in vars(item).items():
        if isinstance(part, np.ndarray) and name not in _SHARED:
            yield part.T if name == _BY_OPERAND else part
        elif has_parts(part):
            yield from channel_arrays(part)


class ChunkJoiner:
    """Makes one layer of those that work alike on neighbouring channels of an input.

    That turns the groups of a convolution, in whatever order they ran, into a grouped one. It also
    joins convolutions that make different channels from one input, if they have one of `families`.
    """

    def __init__(self, families: Mapping[TracedTensor, TracedTensor] | None = None) -> None:
        self._families = families or {}
        self._homes: dict[TracedTensor, tuple[TracedTensor, int]] = {}

    def moved(self, runs: Runs) -> Runs:
        """Where these channels are now."""
        pieces = []
        for node, start, stop in runs:
            home, first = self._home(node)
            pieces.append(Run(home, first + start, first + stop))
        return join(tuple(pieces))

    def join(self, nodes: Sequence[TracedTensor]) -> list[TracedTensor]:
        """The nodes of one NPU segment, each joined layer standing where its first chunk stood."""
        for level in _by_depth(nodes):
            alike: dict[Hashable, list[TracedTensor]] = {}
            for node in level:
                node.operands = tuple(map(self.moved, node.operands))
            for node in self._without_siblings(level):
                if kind := _chunk_kind(node):
                    alike.setdefault(kind, []).append(node)
            for chunks in alike.values():
                for neighbours in _neighbours(chunks):
                    self._merge(neighbours)
        return list(dict.fromkeys(self._home(node)[0] for node in nodes))

    def _home(self, node: TracedTensor) -> tuple[TracedTensor, int]:
        """The layer that a node has become a part of, and its first channel there."""
        first = 0
        while node in self._homes:
            node, at = self._homes[node]
            first += at
        return node, first

    def _without_siblings(self, level: Sequence[TracedTensor]) -> list[TracedTensor]:
        siblings: dict[Hashable, list[TracedTensor]] = {}
        for node in level:
            kind: Hashable = node
            if node in self._families and _mixes_channels(node.layer):
                kind = (self._families[node], node.operands, outline(node.layer), node.height.seen)
            siblings.setdefault(kind, []).append(node)
        for chunks in siblings.values():
            if chunks[1:]:
                self._gather(chunks)
        return [chunks[0] for chunks in siblings.values()]

    def _merge(self, chunks: Sequence[TracedTensor]) -> None:
        home = chunks[0]
        groups = sum(chunk.layer.groups for chunk in chunks if isinstance(chunk.layer, Conv))
        self._gather(chunks)
        if isinstance(home.layer, Conv):
            home.layer = replace(home.layer, groups=groups)
        operands = zip(*(chunk.operands for chunk in chunks), strict=True)
        home.operands = tuple(join(sum(parts, ())) for parts in operands)

    def _gather(self, chunks: Sequence[TracedTensor]) -> None:
        """Let the first chunk make the channels of all."""
        home = chunks[0]
        home.layer = per_channel([chunk.layer for chunk in chunks], np.concatenate)
        for chunk in chunks[1:]:
            self._homes[chunk] = (home, home.channels)
            home.channels += chunk.channels
            home.height.share(chunk.height)
            home.traffic.add(chunk.traffic)


def find_families(
    nodes: Sequence[TracedTensor], results: Iterable[Runs]
) -> dict[TracedTensor, TracedTensor]:
    """One node for all whose channels end up side by side, as the chunks of one layer do."""
    parents: dict[TracedTensor, TracedTensor] = {}

    def root(node: TracedTensor) -> TracedTensor:
        while (parent := parents.setdefault(node, node)) is not node:
            parents[node] = parents[parent]
            node = parent
        return node

    def unite(runs: Runs) -> None:
        for first, second in pairwise(runs):
            parents[root(second.node)] = root(first.node)

    for runs in results:
        unite(runs)
    for level in reversed(list(_by_depth(nodes))):
        read: dict[Hashable, Runs] = {}  # what a family that keeps channels apart reads
        for node in level:
            is_apart = isinstance(node.layer, Conv | Add | Pass | MaxPool)
            owner = root(node) if is_apart and not _mixes_channels(node.layer) else node
            for index, runs in enumerate(node.operands):
                read[owner, index] = read.get((owner, index), ()) + runs
        for runs in read.values():
            unite(runs)
    return {node: root(node) for node in nodes}


def _by_depth(nodes: Sequence[TracedTensor]) -> Iterable[list[TracedTensor]]:
    depths: dict[TracedTensor, int] = {}
    levels: dict[int, list[TracedTensor]] = {}
    for node in nodes:
        depths[node] = 1 + max(depths.get(run.node, 0) for runs in node.operands for run in runs)
        levels.setdefault(depths[node], []).append(node)
    return levels.values()


def _chunk_kind(node: TracedTensor) -> Hashable:
    """What the other chunks of a node's layer share with it; None if it cannot be a chunk."""
    layer = node.layer
    if not isinstance(layer, Conv | Add | Pass | MaxPool):
        return None
    if any(r[1:] or r == r[0].node.whole for r in node.operands):
        return None
    per_group = node.channels // layer.groups if isinstance(layer, Conv) else 1
    first = node.operands[0][0].start
    sources = tuple((run.node, run.start - first) for (run,) in node.operands)
    return outline(layer), per_group, node.width, node.summed_rows, node.height.seen, sources


def _neighbours(chunks: Sequence[TracedTensor]) -> list[list[TracedTensor]]:
    """The series of two or more chunks in which each starts where the one before stops."""
    series: list[list[TracedTensor]] = []
    for chunk in sorted(chunks, key=lambda node: node.operands[0][0].start):
        if series and series[-1][-1].operands[0][0].stop == chunk.operands[0][0].start:
            series[-1].append(chunk)
        else:
            series.append([chunk])
    return [chunks for chunks in series if chunks[1:]]


def _mixes_channels(layer: Layer | None) -> bool:
    return isinstance(layer, Dense) or (isinstance(layer, Conv) and layer.groups == 1)


def first_channels(layer: AnyLayer, count: int) -> AnyLayer:
    """A layer that makes only the first `count` channels; a grouped one loses whole groups."""
    shorter = per_channel([layer], lambda arrays: arrays[0][:count])
    if isinstance(layer, Conv) and layer.groups > 1:
        return replace(shorter, groups=layer.groups * count // len(layer.weights))
    return shorter


def drop_unused_channels(node: TracedTensor, used: int) -> None:
    """Cut a layer whose outputs were padded to a batch size back to those that are read."""
    if used < node.channels and _mixes_channels(node.layer):
        node.layer = first_channels(node.layer, used)
        node.channels = used


def drop_padding_channels(node: TracedTensor, used: int) -> None:
    """Cut any layer back to the channels that are read, and to the inputs that those depend on.

    Some chips compute whole groups of channels from one end of the network to the other.
    """
    layer, inputs = node.layer, used
    if isinstance(layer, PadChannels):
        node.layer = replace(layer, count=max(used - channel_count(node.operands[0]), 0))
    elif isinstance(layer, Conv) and layer.groups == 1:
        layer = first_channels(layer, used)
        inputs = max(_weighted_count(layer, axis=1), _computed_count(node.operands[0]))
        node.layer = replace(layer, weights=layer.weights[:, :inputs])
    elif isinstance(layer, Add | Pass | MaxPool) or (
        isinstance(layer, Conv) and layer.is_depthwise
    ):
        node.layer = first_channels(layer, used)
    else:
        return
    node.channels = used
    node.operands = tuple(_first(runs, inputs) for runs in node.operands)


def _weighted_count(layer: Conv, axis: int) -> int:
    """The output (axis 0) or input (1) channels up to the last one that has a weight."""
    has_weight = layer.weights.any(axis=(1 - axis, 2, 3))
    return 1 + int(np.flatnonzero(has_weight).max(initial=0))


def _computed_count(runs: Runs) -> int:
    """The channels that are the network's own even if nothing uses them, as far as weights show."""
    *before, (node, start, stop) = runs
    if not isinstance(node.layer, Conv):
        return 0
    return channel_count(tuple(before)) + min(_weighted_count(node.layer, axis=0), stop) - start


def _first(runs: Runs, count: int) -> Runs:
    """The first channels of an operand, taken from before any zeros that were appended to them."""
    found: Runs = ()
    for run in cut(runs, 0, count):
        is_padded = isinstance(run.node.layer, PadChannels)
        if is_padded and run.stop <= channel_count(run.node.operands[0]):
            found += _first(cut(run.node.operands[0], run.start, run.stop), count)
        else:
            found += (run,)
    return join(found)
