"""Joins layers that a stream runs a few channels at a time, and drops padding channels."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import numpy as np

from kneron_mdl.graph import Add, Conv, Dense, Layer, MaxPool, Pass
from kneron_mdl.npu_sim.lifting.nodes import Run, Runs, TracedTensor, join

# The arrays of a layer that do not run along its output channels.
_SHARED = ("passes", "parts")

AnyLayer = TypeVar("AnyLayer")


def outline(item: Any, name: str = "") -> Any:
    """What two chunks of one layer have in common."""
    if is_dataclass(item):
        own = (outline(getattr(item, f.name), f.name) for f in fields(item) if f.name != "groups")
        return (type(item), *own)
    if isinstance(item, np.ndarray):
        return item.tobytes() if name in _SHARED else item.shape[1:]
    return item


def per_channel(items: Sequence[Any], combine: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Any:
    """The first item, with each per-channel array replaced by `combine` of those of all items."""
    if isinstance(items[0], np.ndarray):
        return combine(items)
    if not is_dataclass(items[0]) or isinstance(items[0], type):
        return items[0]
    names = [f.name for f in fields(items[0]) if f.name not in _SHARED]
    changes = {name: per_channel([getattr(i, name) for i in items], combine) for name in names}
    return replace(items[0], **changes)


class ChunkJoiner:
    """Makes one layer of those that work alike on neighbouring channels of an input.

    That turns the groups of a convolution, in whatever order they ran, into a grouped one.
    """

    def __init__(self) -> None:
        self._homes: dict[TracedTensor, tuple[TracedTensor, int]] = {}

    def moved(self, runs: Runs) -> Runs:
        """Where these channels are now."""
        homes = ((run, *self._homes.get(run.node, (run.node, 0))) for run in runs)
        return join(tuple(Run(home, at + run.start, at + run.stop) for run, home, at in homes))

    def join(self, nodes: Sequence[TracedTensor]) -> list[TracedTensor]:
        """The nodes of one NPU segment, each joined layer standing where its first chunk stood."""
        for level in _by_depth(nodes):
            alike: dict[Hashable, list[TracedTensor]] = {}
            for node in level:
                node.operands = tuple(map(self.moved, node.operands))
                if kind := _chunk_kind(node):
                    alike.setdefault(kind, []).append(node)
            for chunks in alike.values():
                for neighbours in _neighbours(chunks):
                    self._merge(neighbours)
        return list(dict.fromkeys(self._homes.get(node, (node,))[0] for node in nodes))

    def _merge(self, chunks: Sequence[TracedTensor]) -> None:
        home = chunks[0]
        layers = [chunk.layer for chunk in chunks]
        home.layer = per_channel(layers, np.concatenate)
        if isinstance(home.layer, Conv):
            groups = sum(layer.groups for layer in layers if isinstance(layer, Conv))
            home.layer = replace(home.layer, groups=groups)
        for chunk in chunks[1:]:
            self._homes[chunk] = (home, home.channels)
            pairs = zip(home.operands, chunk.operands, strict=True)
            home.operands = tuple(join(mine + following) for mine, following in pairs)
            home.channels += chunk.channels
            home.height.share(chunk.height)
            home.traffic.add(chunk.traffic)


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
