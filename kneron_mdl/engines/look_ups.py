"""Finds the chains of layers that map each channel's int8 value to another, and makes tables.

A chip without curves builds one from ramps: several scaled and clipped copies of each channel, and
a 1x1 convolution that adds them up. Running such a chain on all 256 values gives an exact table.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.engines.sums import scale_factors
from kneron_mdl.graph import Add, Concat, Conv, Graph, Layer, Pass, Slice, Value

Evaluate = Callable[[Graph, list[np.ndarray]], Sequence[np.ndarray]]
_EVERY_INT8 = np.arange(256, dtype=np.uint8).view(np.int8)
_LEAST_PIXELS = 64  # for fewer, fetching the table takes longer than the layers do
_LEAST_TERMS = 3  # up to two scaled copies are quicker to compute than to look up


@dataclass(frozen=True, eq=False)
class LookUp(Layer):
    """Channel `c` of the result is `table[c, x]`, for `x` in channel `sources[c]` of the input."""

    sources: np.ndarray
    table: np.ndarray  # int8 (channels, 256), by the unsigned byte

    def result_shape(self, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
        return len(self.table), *shapes[0][2:]

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        channels = np.arange(len(self.table))[:, None, None]
        return self.table[channels, operands[0][:, self.sources].view(np.uint8)]


class _Function(NamedTuple):
    """A value of which each channel depends on one channel of `root` alone."""

    root: str
    sources: np.ndarray
    terms: int = 1  # the most copies of the root that one channel adds up


def with_look_ups(graph: Graph, evaluate: Evaluate) -> tuple[Graph, list[int]]:
    """The graph with tables where they pay, and each of its layers' places in the old one."""
    if not any(map(_may_add_copies, graph.layers)):
        return graph, list(range(len(graph.layers)))
    functions: dict[str, _Function] = {}
    chosen: dict[str, _Function] = {}

    def function_of(name: str) -> _Function:
        own = functions.get(name)
        return own or _Function(name, np.arange(graph.values[name].shape[1]))

    for layer in graph.layers:
        if type(layer) in (Add, Concat, Conv, Pass, Slice):
            function = _function(layer, graph, [function_of(name) for name in layer.inputs])
            if function and graph.values[function.root].dtype == "int8":
                functions[layer.outputs[0]] = function
    readers = Counter(name for layer in graph.layers for name in layer.inputs)
    layers, needed = [], set(graph.outputs)
    for index, layer in reversed(list(enumerate(graph.layers))):
        name, function = layer.outputs[0], functions.get(layer.outputs[0])
        if name in needed:
            if function and _pays(layer, function, graph.values[name]):
                before = function_of(layer.inputs[0])
                # Rescaling a result that is stored anyway is quicker than a second table.
                if before.terms < function.terms or readers[layer.inputs[0]] == 1:
                    chosen[name] = function
            needed.update([chosen[name].root] if name in chosen else layer.inputs)
            layers.append((index, layer))
    tables = _tables(graph, functions, chosen, evaluate) if chosen else {}
    kept = [
        LookUp(layer.name, (chosen[name].root,), (name,), chosen[name].sources, tables[name])
        if (name := layer.outputs[0]) in chosen
        else layer
        for _, layer in reversed(layers)
    ]
    return replace(graph, layers=tuple(kept)), [index for index, _ in reversed(layers)]


def _may_add_copies(layer: Layer) -> bool:
    """Whether it is a 1x1 convolution that makes fewer channels, and mostly has no weights."""
    if not isinstance(layer, Conv) or layer.kernel != (1, 1):
        return False
    first = layer.weights[0]
    inputs = len(first) * layer.groups
    is_sparse = bool(np.count_nonzero(first) * len(layer.weights) <= inputs)
    return is_sparse and inputs >= _LEAST_TERMS * len(layer.weights)


def _pays(layer: Layer, function: _Function, value: Value) -> bool:
    pixels = value.shape[2] * value.shape[3]
    is_costly = function.terms >= _LEAST_TERMS and not isinstance(layer, Slice | Concat)
    return is_costly and pixels >= _LEAST_PIXELS and value.dtype == "int8"


def _function(layer: Layer, graph: Graph, operands: list[_Function]) -> _Function | None:
    root, sources, terms = operands[0]
    finish = getattr(layer, "finish", None)
    if (finish and finish.pools) or any(operand.root != root for operand in operands):
        return None
    if isinstance(layer, Slice):
        return _Function(root, sources[layer.start : layer.stop], terms)
    if isinstance(layer, Concat):
        joined = np.concatenate([operand.sources for operand in operands])
        return _Function(root, joined, max(operand.terms for operand in operands))
    if isinstance(layer, Add):
        alike = np.array_equal(sources, operands[1].sources)
        return _Function(root, sources, terms + operands[1].terms) if alike else None
    shape = graph.values[layer.inputs[0]].shape
    if isinstance(layer, Conv) and scale_factors(layer, shape) is None:
        return _mixed(layer, operands[0])
    return operands[0]


def _mixed(layer: Conv, operand: _Function) -> _Function | None:
    """The result of a 1x1 convolution, if each output only adds up copies of one channel."""
    if layer.kernel != (1, 1) or tuple(layer.strides) != (1, 1) or any(layer.pads):
        return None
    weights = layer.weights.reshape(layer.groups, len(layer.weights) // layer.groups, -1)
    read = operand.sources.reshape(layer.groups, 1, -1)
    if len(set(read[0, 0, weights[0, 0] != 0].tolist())) > 1:  # most layers end here
        return None
    has_weight = weights != 0
    sources = np.take_along_axis(read, has_weight.argmax(axis=2)[..., None], axis=2)
    if (has_weight & (read != sources)).any():
        return None
    terms = operand.terms * int(has_weight.sum(axis=2).max())
    return _Function(operand.root, sources.ravel(), terms)


def _tables(
    graph: Graph, functions: dict[str, _Function], chosen: dict[str, _Function], evaluate: Evaluate
) -> dict[str, np.ndarray]:
    """Run the chains on one row of 256 pixels."""
    layers, needed = [], set(chosen)
    for layer in reversed(graph.layers):
        if layer.outputs[0] in needed and layer.outputs[0] in functions:
            layers.append(layer)
            needed.update(layer.inputs)
    values = {
        name: Value((*graph.values[name].shape[:2], 1, 256), graph.values[name].dtype)
        for name in needed
    }
    roots = tuple(sorted(needed - functions.keys()))
    chains = Graph(roots, tuple(chosen), tuple(reversed(layers)), values)
    inputs = [np.broadcast_to(_EVERY_INT8, values[name].shape) for name in roots]
    results = evaluate(chains, inputs)
    return {name: result[0, :, 0] for name, result in zip(chosen, results, strict=True)}
