"""Turns the traced nodes into a `Graph`: final sizes, names, and the slices and joins between."""

from dataclasses import replace

import numpy as np

from kneron_mdl.graph import Concat, Conv, Layer, MaxPool, Slice, Value, infer_value
from kneron_mdl.graph.shapes import window_count
from kneron_mdl.npu_sim.lifting.kernels import Sweep
from kneron_mdl.npu_sim.lifting.nodes import Runs, TracedTensor
from kneron_mdl.npu_sim.lifting.tracer import end_padding


class GraphWriter:
    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self.values: dict[str, Value] = {}
        self.constants: dict[str, np.ndarray] = {}
        self._joined: dict[Runs, str] = {}

    def next_name(self, kind: str) -> str:
        return f"{kind}_{len(self.layers)}"

    def add_node(self, node: TracedTensor) -> None:
        if node.layer is None:
            return
        inputs = tuple(map(self.name_of, node.operands))
        layer = node.layer
        if isinstance(layer, Conv | MaxPool):
            layer = _with_bottom_padding(node, layer, self.values[inputs[0]].shape[2])
        node.name = self._append(replace(layer, inputs=inputs))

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
        self.values[name] = infer_value(self.layers[-1], [self.values[n] for n in layer.inputs])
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
