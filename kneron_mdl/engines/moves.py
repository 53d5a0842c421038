"""Finds the 1x1 convolutions that only move runs of channels, and makes them slices and joins.

A chip that stores 16 channels at a time needs a convolution to take or join other ranges. Several
such moves in a row become one, which placement can often turn into a view.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.graph import Concat, Conv, FixedFinish, Graph, Layer, PadChannels, Slice

_LEAST_RUN = 8  # channels, on average; shorter runs are quicker to multiply than to copy


class _Run(NamedTuple):
    source: str  # "" for zeros
    start: int
    count: int  # type: ignore[assignment]


def with_plain_moves(graph: Graph) -> tuple[Graph, list[int]]:
    """The graph without such convolutions, and each of its layers' places in the old one."""
    picks = {layer: found for layer in graph.layers if (found := _picks(layer, graph)) is not None}
    if not picks:
        return graph, list(range(len(graph.layers)))
    writer = _Writer(graph)
    for writer.origin, layer in enumerate(graph.layers):
        if layer in picks or type(layer) in (Concat, Slice):
            runs = [run for name in layer.inputs for run in writer.runs_of(name)]
            if isinstance(layer, Slice):
                runs = _picked(runs, np.arange(layer.start, layer.stop))
            elif layer in picks:
                runs = _picked(runs, picks[layer])
            is_long = len(runs) <= 1 + sum(run.count for run in runs) // _LEAST_RUN
            if runs[0].source and (is_long or layer not in picks):
                writer.moved[layer.outputs[0]] = runs
                continue
        writer.add(layer)
    for name in graph.outputs:
        writer.make(name)
    return replace(graph, layers=tuple(writer.layers), values=writer.values), writer.origins


def _picks(layer: Layer, graph: Graph) -> np.ndarray | None:
    """Each output's input channel, or -1 for zeros, if a layer stores those values unchanged."""
    if type(layer) is not Conv or np.count_nonzero(layer.weights[0]) > 1:
        return None
    finish, unmoved = layer.finish, tuple(layer.strides) == (1, 1) and not any(layer.pads)
    if layer.groups > 1 or layer.kernel != (1, 1) or not unmoved:
        return None
    assert isinstance(finish, FixedFinish)  # the graph has been checked
    others = finish.scale, finish.slope, finish.low, finish.high, finish.gain, finish.global_sum
    if any(step is not None for step in others) or (finish.width, finish.bits) != (16, 8):
        return None
    if finish.store_shift is not None or graph.values[layer.inputs[0]].dtype != "int8":
        return None
    if np.count_nonzero([finish.bias, finish.bias_shift, finish.sum_gain, finish.sum_shift > 0]):
        return None
    weights = layer.weights[:, :, 0, 0]
    largest = weights.max(axis=1).astype(np.int64) << -finish.sum_shift
    if np.count_nonzero(weights) != np.count_nonzero(largest == 256):
        return None
    return np.where(largest, weights.argmax(axis=1), -1)


def _picked(runs: list[_Run], picks: np.ndarray) -> list[_Run]:
    """The runs of these channels, where -1 is one of zeros."""
    channels = [(run.source, run.start + i) for run in runs for i in range(run.count)] + [("", 0)]
    found: list[_Run] = []
    for source, number in map(channels.__getitem__, picks.tolist()):
        last = found[-1] if found else None
        if last and last.source == source and (not source or last.start + last.count == number):
            found[-1] = _Run(source, last.start, last.count + 1)
        else:
            found.append(_Run(source, number, 1))
    return found


class _Writer:
    """Collects the layers. A moved value is made only when another kind of layer reads it."""

    def __init__(self, graph: Graph) -> None:
        self.layers: list[Layer] = []
        self.origins: list[int] = []
        self.origin = 0
        self.values = dict(graph.values)
        self.moved: dict[str, list[_Run]] = {}
        self._made: set[str] = set()

    def runs_of(self, name: str) -> list[_Run]:
        return self.moved.get(name) or [_Run(name, 0, self.values[name].shape[1])]

    def add(self, layer: Layer) -> None:
        for name in layer.inputs:
            self.make(name)
        self.layers.append(layer)
        self.origins.append(self.origin)

    def make(self, name: str) -> None:
        if name not in self.moved or name in self._made:
            return
        self._made.add(name)
        parts: list[str] = []
        for source, start, count in self.moved[name]:
            if not source:
                parts.append(self._part(PadChannels(name, (parts.pop(),), (), count)))
            elif count == self.values[source].shape[1]:
                parts.append(source)
            else:
                parts.append(self._part(Slice(name, (source,), (), start, start + count)))
        whole = Slice(name, (parts[0],), (name,), 0, self.values[name].shape[1])
        self.add(Concat(name, tuple(parts), (name,)) if parts[1:] else whole)

    def _part(self, layer: Layer) -> str:
        name = f"{layer.name}/{len(self.layers)}"
        while name in self.values:
            name += "'"
        self.values[name] = layer.infer([self.values[layer.inputs[0]]])
        self.add(replace(layer, outputs=(name,)))
        return name
