"""Joins layers that a stream runs a few channels at a time, and drops padding channels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl.graph import Conv, Dense, Layer
from kneron_mdl.npu_sim.lifting.nodes import Node, Run, Runs, join

# The arrays of a layer that do not run along its output channels.
_SHARED = ("passes", "parts")


def outline(item: Any, name: str = "") -> Hashable:
    """What two chunks of one layer have in common."""
    if is_dataclass(item):
        own = (outline(getattr(item, f.name), f.name) for f in fields(item) if f.name != "groups")
        return (type(item), *own)
    if isinstance(item, np.ndarray):
        return item.tobytes() if name in _SHARED else item.shape[1:]
    return item  # type: ignore[no-any-return]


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
    """Folds a layer that works on the next channels of an input into the one before it.

    That makes one grouped convolution of its groups. The first one grows in place.
    """

    def __init__(self) -> None:
        self._homes: dict[Node, tuple[Node, int]] = {}
        self._chunks: dict[Node, list[Layer | None]] = {}
        self._expected: dict[Hashable, Node] = {}

    def moved(self, runs: Runs) -> Runs:
        """Where these channels are now."""
        homes = ((run, *self._homes.get(run.node, (run.node, 0))) for run in runs)
        return join(tuple(Run(home, at + run.start, at + run.stop) for run, home, at in homes))

    def join(self, nodes: Sequence[Node]) -> list[Node]:
        kept = []
        for node in nodes:
            node.operands = tuple(map(self.moved, node.operands))
            if not self._fold(node):
                kept.append(node)
        return kept

    def finish(self) -> None:
        """Give the layers that grew the weights and numbers of all their chunks."""
        for home, chunks in self._chunks.items():
            home.layer = per_channel(chunks, np.concatenate)
            if isinstance(home.layer, Conv):
                groups = sum(chunk.groups for chunk in chunks if isinstance(chunk, Conv))
                home.layer = replace(home.layer, groups=groups)

    def _fold(self, node: Node) -> bool:
        layer = node.layer
        if (
            layer is None
            or isinstance(layer, Dense)
            or any(len(runs) > 1 for runs in node.operands)
        ):
            return False
        per_group = node.channels // layer.groups if isinstance(layer, Conv) else 1
        kind = (outline(layer), per_group, node.width, node.summed_rows, node.height.reached)
        starts = tuple((run.node, run.start) for (run,) in node.operands)
        home = self._expected.pop((kind, starts), None)
        ends = tuple((run.node, run.stop) for (run,) in node.operands)
        self._expected[kind, ends] = home or node
        if home:
            self._chunks.setdefault(home, [home.layer]).append(layer)
            self._absorb(home, node)
        return home is not None

    def _absorb(self, home: Node, node: Node) -> None:
        self._homes[node] = (home, home.channels)
        pairs = zip(home.operands, node.operands, strict=True)
        home.operands = tuple(join(mine + following) for mine, following in pairs)
        home.channels += node.channels
        home.height.share(node.height)
        home.traffic.read += node.traffic.read
        home.traffic.written += node.traffic.written
        home.traffic.weights += node.traffic.weights


def _mixes_channels(layer: Layer | None) -> bool:
    return isinstance(layer, Dense) or (isinstance(layer, Conv) and layer.groups == 1)


def drop_unused_channels(node: Node, used: int) -> None:
    """Cut a layer whose outputs were padded to a batch size back to those that are read."""
    if used < node.channels and _mixes_channels(node.layer):
        node.layer = per_channel([node.layer], lambda arrays: arrays[0][:used])
        node.channels = used
