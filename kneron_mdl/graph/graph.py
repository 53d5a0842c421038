"""The `Graph` type: building one, cutting it up, and its plain evaluation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.graph.layers import Layer, Operator
from kneron_mdl.graph.shapes import Value

RunOperator = Callable[[Operator, list[np.ndarray | None]], Sequence[np.ndarray]]


@dataclass(frozen=True, eq=False)
class Graph:
    """Layers in an order in which they can run, and a description of every value they name."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[Layer, ...]
    values: Mapping[str, Value]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)


def build_graph(
    inputs: Mapping[str, Value],
    layers: Iterable[Layer],
    outputs: Iterable[str],
    known: Mapping[str, Value] | None = None,
    constants: Mapping[str, np.ndarray] | None = None,
) -> Graph:
    """A graph with every value inferred. `known` gives operators' results and any quantisation."""
    known, constants = known or {}, constants or {}
    layers, outputs = tuple(layers), tuple(outputs)
    values = {name: Value(array.shape, array.dtype.name) for name, array in constants.items()}
    values.update({name: known[name] for name in constants if name in known}, **inputs)
    for layer in layers:
        for name in layer.inputs:
            if name and name not in values:
                raise InputError(f"layer {layer.name}: nothing before it makes its input {name!r}")
        for name in filter(None, layer.outputs):
            values[name] = known.get(name) or layer.infer([values[n] for n in layer.inputs])
    for name in outputs:
        if name not in values:
            raise InputError(f"no layer makes the output {name!r}")
    return Graph(tuple(inputs), outputs, layers, values, constants)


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


def evaluate(
    graph: Graph, inputs: Sequence[np.ndarray], run_operator: RunOperator | None = None
) -> dict[str, np.ndarray]:
    """Every value of the graph, by name, for a batch of inputs.

    `run_operator`, if given, runs the operators in place of their own routines.
    """
    arrays = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
    for layer in graph.layers:
        if run_operator and isinstance(layer, Operator):
            results = run_operator(layer, [arrays.get(name) for name in layer.inputs])
        else:
            results = layer.evaluate_all([arrays[name] for name in layer.inputs if name])
        arrays.update(zip(layer.outputs, results, strict=False))
    return arrays


def evaluate_layer(layer: Layer, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The same as `layer.evaluate(operands)`."""
    return layer.evaluate(operands)


def infer_value(layer: Layer, operands: Sequence[Value]) -> Value:
    """The same as `layer.infer(operands)`."""
    return layer.infer(operands)


def multiply_accumulates(graph: Graph, layer: Layer) -> int:
    """The products that a layer of the graph needs for one input."""
    return layer.multiply_accumulates([graph.values[name] for name in layer.inputs if name])
