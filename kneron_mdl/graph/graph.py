"""The `Graph` type."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kneron_mdl.graph.layers import Layer, Operator


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that flows between layers."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    # Fixed point, where known (a NEF records it only at the edges): real = q / (scale * 2**radix),
    # with one entry, or one for each channel.
    scale: tuple[float, ...] = ()
    radix: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """Layers in an order in which they can run, and a description of every value they name."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...]
    values: Mapping[str, Value]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)


def subgraph(graph: Graph, layers: Iterable[Layer], keep: Iterable[str] = ()) -> Graph:
    """Some of the graph's layers as a graph of their own.

    Its inputs are what they read and do not make. Its outputs are what they make for other layers,
    for the whole graph's outputs, or for `keep`.
    """
    inside = tuple(layers)
    made = dict.fromkeys(name for layer in inside for name in layer.outputs if name)
    read = dict.fromkeys(name for layer in inside for name in layer.inputs if name)
    chosen = set(inside)
    wanted = {*graph.outputs, *keep}
    wanted.update(name for layer in graph.layers if layer not in chosen for name in layer.inputs)
    return Graph(
        inputs=tuple(name for name in read if name not in made and name not in graph.constants),
        outputs=tuple(name for name in made if name in wanted),
        layers=inside,
        values={name: graph.values[name] for name in (*read, *made) if name in graph.values},
        constants={name: graph.constants[name] for name in read if name in graph.constants},
    )


def split_at_operators(graph: Graph) -> tuple[list[Graph], list[Operator]]:
    """The NPU segments, which may be empty, and the operators that run between them."""
    runs: list[list[Layer]] = [[]]
    operators = []
    for layer in graph.layers:
        if isinstance(layer, Operator):
            operators.append(layer)
            runs.append([])
        else:
            runs[-1].append(layer)
    return [subgraph(graph, run) for run in runs], operators
