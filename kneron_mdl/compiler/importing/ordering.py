"""Sorts nodes so that they can run; graph editors often leave them unsorted."""

import graphlib
from collections.abc import Hashable, Iterable, Sequence

from kneron_mdl.core.errors import FormatError


def runnable_order(
    nodes: Sequence[tuple[str, Iterable[Hashable], Iterable[Hashable]]],
) -> list[int]:
    """Positions of the (name, inputs, outputs) nodes. An order that can run is kept."""
    makers = {x: index for index, (_, _, outputs) in enumerate(nodes) for x in outputs if x != ""}
    needs = {
        index: [makers[x] for x in inputs if x in makers]
        for index, (_, inputs, _) in enumerate(nodes)
    }
    if all(before < index for index, earlier in needs.items() for before in earlier):
        return list(needs)
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise FormatError(f"node {nodes[error.args[1][0]][0]} depends on itself") from error
