"""Turns the traced nodes into a `Graph`: final sizes, names, and the slices and joins between."""

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Concat, Conv, Graph, Layer, MaxPool, Operator, Resample, Slice, Value
from kneron_mdl.graph.shapes import window_count
from kneron_mdl.npu_sim.lifting.folding import Folder
from kneron_mdl.npu_sim.lifting.kernels import Sweep, end_padding
from kneron_mdl.npu_sim.lifting.nodes import Runs, TracedTensor


class GraphWriter:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.values: dict[str, Value] = {}
        self.constants: dict[str, np.ndarray] = {}
        self._joined: dict[Runs, str] = {}
        self._nodes: dict[str, TracedTensor] = {}
        self._folder = Folder(self.values)
        self._bypassed: dict[str, str] = {}  # for each layer, the value that it read before folding

    def graph(self, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Graph:
        """The graph, without the layers that folding has left unused."""
        needed, layers = set(outputs), []
        heirs: dict[str, str] = {}  # who gets an unused layer's traffic
        for layer in reversed(self.layers):
            name = layer.name
            if isinstance(layer, Operator) or name in needed:
                needed.update(layer.inputs)
                layers.append(layer)
                heirs[name] = name
            else:
                del self.values[name]
                self._nodes[heirs[name]].traffic.add(self._nodes[name].traffic)
            if layer.inputs:
                heirs[self._bypassed.get(name, layer.inputs[0])] = heirs[name]
        return Graph(inputs, outputs, tuple(reversed(layers)), self.values, self.constants)

    def next_name(self, kind: str) -> str:
        return f"{kind}_{len(self.layers)}"

    def add_node(self, node: TracedTensor) -> None:
        if node.layer is None:
            return
        inputs = tuple(map(self.name_of, node.operands))
        layer = node.layer
        if isinstance(layer, Conv | MaxPool):
            layer = _with_bottom_padding(node, layer, self.values[inputs[0]].shape[2])
        elif isinstance(layer, Resample) and node.row_rule:
            rows = node.row_rule.sources(np.arange(node.height.settle(0)))
            layer = replace(layer, rows=np.where(rows < self.values[inputs[0]].shape[2], rows, -1))
        node.name = self._append(replace(layer, inputs=inputs))
        self._nodes[node.name] = node
        self._bypassed[node.name] = inputs[0]
        self.layers[-1] = self._folder.fold(self.layers[-1])

    def name_of(self, runs: Runs) -> str:
        """The value that holds these channels, made by a Slice or Concat where none does."""
        if runs == runs[0].node.whole:
            return runs[0].node.name
        if runs not in self._joined:
            if len(runs) == 1:
                node, start, stop = runs[0]
                layer: Layer = Slice("", (node.name,), (), start, stop)
            else:
                layer = Concat("", tuple(self.name_of((run,)) for run in runs), ())
            self._joined[runs] = self._append(layer)
        return self._joined[runs]

    def _append(self, layer: Layer) -> str:
        depthwise = isinstance(layer, Conv) and layer.groups > 1 and layer.weights.shape[1] == 1
        name = self.next_name("depthwise" if depthwise else type(layer).__name__.lower())
        self.layers.append(replace(layer, name=name, outputs=(name,)))
        self.values[name] = self.layers[-1].infer([self.values[n] for n in layer.inputs])
        return name


def _with_bottom_padding(
    node: TracedTensor, layer: Conv | MaxPool, input_rows: int
) -> Conv | MaxPool:
    kernel = layer.weights.shape[2] if isinstance(layer, Conv) else layer.kernel[0]
    top, left, _, right = layer.pads
    natural = window_count(input_rows, kernel, layer.strides[0], top, 0)
    rows = node.summed_rows or node.height.settle(natural)
    bottom = end_padding(input_rows, kernel, Sweep(-top, layer.strides[0], rows))
    return replace(layer, pads=(top, left, bottom, right))
