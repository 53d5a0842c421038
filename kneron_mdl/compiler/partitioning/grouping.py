"""Grouping layers into as few regions as their order of dependence allows."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeVar

from kneron_mdl.graph import Layer

Place = TypeVar("Place", bound=Hashable)


def group_layers(layers: Sequence[Layer], places: Sequence[Place]) -> list[tuple[Place, list[int]]]:
    """Regions in running order: each a place and the numbers of its layers.

    A region takes every layer of its place that can run by then, so parallel branches share one.
    """
    maker = {name: number for number, layer in enumerate(layers) for name in layer.outputs if name}
    readers: dict[int, list[int]] = defaultdict(list)
    missing = []
    ready: dict[Place, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers):
        needs = {maker[name] for name in layer.inputs if name in maker}
        missing.append(len(needs))
        for needed in needs:
            readers[needed].append(number)
        if not needs:
            ready[places[number]].append(number)

    regions = []
    while any(ready.values()):
        place = places[min(waiting[0] for waiting in ready.values() if waiting)]
        members = []
        while ready[place]:
            members.append(heapq.heappop(ready[place]))
            for reader in readers[members[-1]]:
                missing[reader] -= 1
                if not missing[reader]:
                    heapq.heappush(ready[places[reader]], reader)
        regions.append((place, members))
    return regions
