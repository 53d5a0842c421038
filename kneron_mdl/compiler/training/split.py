"""Cuts a fixed-point graph into the part that stays as it is and the float part that learns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.export.dequantize import dequantize
from kneron_mdl.compiler.quantization.preparing import prepare
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.training.sources import Origin
from kneron_mdl.compiler.weights import with_finish
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import (
    Conv,
    Dense,
    FloatFinish,
    Graph,
    Layer,
    Pass,
    Value,
    build_graph,
    subgraph,
)

_CUT_RADIX = 4  # the tensors at the cut are read as q / 16, near their size behind a ReLU6


@dataclass(frozen=True)
class Split:
    """`frozen` makes every input of `learning` and every output that `learning` does not."""

    inputs: Mapping[str, Value]
    outputs: tuple[str, ...]
    frozen: Graph
    learning: Graph
    radix: int  # of all inputs of `learning`
    trained: tuple[str, ...]  # the layers of `learning` whose weights change
    new_head: str | None
    target: Target

    def joined(self, learnt: Graph) -> Graph:
        """The whole graph, from the fixed-point form of `learning`."""
        known = {**learnt.values, **self.frozen.values}
        return build_graph(self.inputs, self.frozen.layers + learnt.layers, self.outputs, known)


def split(origin: Origin, count: int | str, classes: int | None, seed: int) -> Split:
    """Let the last `count` layers with weights learn; `classes` asks for a new head."""
    graph, clamps, target = origin.graph, origin.clamps, origin.target
    weighted = [layer for layer in graph.layers if isinstance(layer, Conv | Dense)]
    count = len(weighted) if isinstance(count, str) else count
    if count > len(weighted):
        raise InputError(f"{count} layers cannot learn: the model has {len(weighted)} with weights")
    if classes is not None and not count:
        raise InputError("a new head needs at least one layer that learns")
    chosen = weighted[len(weighted) - count :]
    changing: set[str] = set()
    after = []
    for layer in graph.layers:
        if layer in chosen or changing.intersection(layer.inputs):
            changing.update(layer.outputs)
            after.append(layer)
    tail = subgraph(graph, after)
    frozen = subgraph(graph, (layer for layer in graph.layers if layer not in after))
    reads_input = set(tail.inputs) & set(graph.inputs)
    radix = graph.values[graph.inputs[0]].radix[0] if reads_input else _CUT_RADIX
    learning = dequantize(tail, False, factors=dict.fromkeys(tail.inputs, np.array([2.0**radix])))
    learning = replace(learning, layers=tuple(_clamped(x, clamps) for x in learning.layers))
    # Each value of the fixed-point form needs a range, so the layers are cut up in the same way.
    if after:
        learning, _ = prepare(learning, target)
    head = None
    if classes is not None:
        learning, head = _with_new_head(graph, learning, classes, seed)
    inputs = {name: graph.values[name] for name in graph.inputs}
    trained = tuple(x.name for x in learning.layers if isinstance(x, Conv | Dense))
    return Split(inputs, graph.outputs, frozen, learning, radix, trained, head, target)


def _clamped(layer: Layer, clamps: Mapping[str, np.ndarray]) -> Layer:
    finish = getattr(layer, "finish", None)
    if layer.outputs[0] in clamps and isinstance(finish, FloatFinish) and finish.low is not None:
        return with_finish(layer, replace(finish, high=clamps[layer.outputs[0]]))
    return layer


def _with_new_head(whole: Graph, graph: Graph, classes: int, seed: int) -> tuple[Graph, str]:
    """The graph with a new dense layer in place of its last layer with weights."""
    shapes = [whole.values[name].shape for name in whole.outputs]
    layers = list(graph.layers)
    while layers and isinstance(layers[-1], Pass):
        layers.pop()
    if len(shapes) != 1 or shapes[0][2:] != (1, 1) or not isinstance(layers[-1], Conv | Dense):
        raise InputError(
            "only a classifier can get a new head: one output of shape (1, classes, 1, 1), made "
            f"by a dense or convolution layer. This model's outputs are {shapes}"
        )
    old, names = layers.pop(), Names.beside(whole)
    x, shape = old.inputs[0], graph.values[old.inputs[0]].shape
    if graph.values[old.outputs[0]].shape[2:] != (1, 1):  # its results were averaged
        pooled = names.fresh("head/average")
        layers.append(Pass(pooled, (x,), (pooled,), FloatFinish(global_average=True)))
        x, shape = pooled, shape[:2]
    size = math.prod(shape)
    weights = np.random.default_rng(seed).normal(0, 0.1 / math.sqrt(size), (classes, size))
    name = names.fresh("head")
    layers.append(Dense(name, (x,), whole.outputs, weights.astype(np.float32), FloatFinish()))
    known = {
        n: graph.values[n] for layer in layers[:-1] for n in layer.outputs if n in graph.values
    }
    return build_graph(
        {n: graph.values[n] for n in graph.inputs}, layers, whole.outputs, known
    ), name
