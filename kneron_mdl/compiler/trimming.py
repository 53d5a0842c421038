"""Cuts an imported network down to the part that a NEF can hold."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl.compiler._onnx import open_session
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.importing.network import Network
from kneron_mdl.compiler.support import (
    OBSTACLE,
    NodeRefused,
    Verdict,
    converts_input,
    only_rearranges,
)
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, Dense, Graph, Layer, Operator, Value

_TRAINED = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Gemm", "LSTM", "GRU", "RNN")
_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul")


@dataclass(frozen=True)
class Trimmed:
    """The part of a network that goes into the NEF, and what stands before and after it."""

    graph: Graph  # layers and knots, with one (1, C, H, W) input
    head: Graph  # from the source's input to the same numbers in the order of that one
    cut: tuple[Verdict, ...]  # the work that is left to the application
    feeds: tuple[tuple[str, ...], ...]  # for each output, the source's outputs that come from it

    def convert(self, x: np.ndarray) -> np.ndarray:
        """An input of the source model as an input of `graph`."""
        if self.head.layers:
            (x,) = self._head_session.run(None, {self.head.inputs[0]: np.ascontiguousarray(x)})
        return x.reshape(self.graph.values[self.graph.inputs[0]].shape)

    @functools.cached_property
    def _head_session(self) -> Any:
        return open_session(to_onnx(self.head), 1)

    def pixel_scaling(self) -> tuple[float, float] | None:
        """For an input of bytes, the mean and std with which `graph` gets them."""
        value = self.head.values[self.head.inputs[0]]
        if value.dtype != "uint8":
            return None
        black, white = (
            float(self.convert(np.full(value.shape, p, np.uint8)).flat[0]) for p in (0, 255)
        )
        return (-255 * black / (white - black), 255 / (white - black)) if white > black else None


def trim(network: Network) -> Trimmed:
    """Drop layout changes at the input and the host-only tail; refuse anything in between."""
    return _Trimmer(network).trim()


class _Trimmer:
    def __init__(self, network: Network) -> None:
        self.network, self.graph = network, pruned(network.graph)
        self.verdicts = dict(zip(self.graph.layers, network.target.check(self.graph), strict=True))
        self.makers = {name: layer for layer in self.graph.layers for name in layer.outputs}
        self.head = set(self.graph.inputs)
        self.blame: dict[str, Layer] = {}  # for each value of the tail, the layer that began it

    def trim(self) -> Trimmed:
        graph, body = self.graph, self._body()
        if not body:
            blocker = next((x for x in graph.layers if not only_rearranges(x)), None)
            raise (
                self._refusal(blocker)
                if blocker
                else UnsupportedError("the model computes nothing")
            )
        starts = list(dict.fromkeys(x for layer in body for x in layer.inputs if x in self.head))
        if len(starts) != 1:
            names = ", ".join(map(repr, graph.inputs))
            problem = (
                f"the model has {names}"
                if len(graph.inputs) > 1
                else f"{names} is read in several layouts"
            )
            raise UnsupportedError(
                f"a {self.network.target.name} model has one input, but {problem}"
            )
        feeds: dict[str, list[str]] = {}
        for output in graph.outputs:
            for name in self._frontier(output):
                feeds.setdefault(name, []).append(output)
        head = pruned(graph, starts)
        read = {x for layer in head.layers for x in layer.inputs}.union(starts)
        head = replace(head, inputs=tuple(name for name in graph.inputs if name in read))
        core = pruned(Graph(tuple(starts), tuple(feeds), tuple(body), graph.values))
        tail = [x for x in graph.layers if x.outputs[0] in self.blame and not only_rearranges(x)]
        cut = tuple(dict.fromkeys(self._verdict(layer) for layer in tail))
        core = _with_picture_input(core, self.network.target)
        return Trimmed(core, head, cut, tuple(map(tuple, feeds.values())))

    def _body(self) -> list[Layer]:
        body = []
        for layer in self.graph.layers:
            causes = [self.blame[name] for name in layer.inputs if name in self.blame]
            if converts_input(layer) and layer.inputs[0] in self.head:
                self.head.update(layer.outputs)
            elif causes or self.verdicts[layer].place == "host":
                candidates = (*causes, layer) if self.verdicts[layer].place == "host" else causes
                cause = next((x for x in candidates if not only_rearranges(x)), candidates[0])
                if self._is_trained(layer):
                    raise self._refusal(cause)
                self.blame.update(dict.fromkeys(filter(None, layer.outputs), cause))
            else:
                body.append(layer)
        return body

    def _is_trained(self, layer: Layer) -> bool:
        """Such a layer is part of the network proper, never of its post-processing."""
        if not isinstance(layer, Operator):
            return isinstance(layer, Conv | Dense)
        constant = not self.graph.constants.keys().isdisjoint(layer.inputs)
        return layer.op_type in _TRAINED or (layer.op_type in _PRODUCTS and constant)

    def _frontier(self, output: str) -> Iterator[str]:
        """The results of the NPU that an output is computed from, in the order of the operands."""
        pending, seen = [output], set()
        while pending:
            name = pending.pop()
            if name in self.blame and name not in seen:
                pending.extend(reversed(self.makers[name].inputs))
            elif name in self.makers and name and name not in self.head and name not in seen:
                yield name
            seen.add(name)

    def _verdict(self, layer: Layer) -> Verdict:
        verdict = self.verdicts[layer]
        if verdict.place != "host":
            verdict = replace(verdict, place="host", reason="it follows a host operator")
        elif only_rearranges(layer):
            verdict = replace(verdict, reason=OBSTACLE)
        origin = self.network.origins.get(layer.name)
        return replace(verdict, name=origin.name, op_type=origin.op_type) if origin else verdict

    def _refusal(self, layer: Layer) -> UnsupportedError:
        verdict = self._verdict(layer)
        return NodeRefused(
            f"node {verdict.name} ({verdict.op_type}) cannot run on the "
            f"{self.network.target.name}: {verdict.reason}"
        )


def _with_picture_input(graph: Graph, target: Target) -> Graph:
    """The chip's input is a picture. A vector for dense layers is cut up into one."""
    name = graph.inputs[0]
    shape = graph.values[name].shape
    if shape[1] <= target.max_input_channels:
        return graph
    readers = [layer for layer in graph.layers if name in layer.inputs]
    if not all(isinstance(layer, Dense) for layer in readers):
        raise UnsupportedError(
            f"node {readers[0].name} reads an input of {shape[1]} channels; the "
            f"{target.name}'s input has at most {target.max_input_channels}"
        )
    picture = Value((1, *target.picture_shape(math.prod(shape))))
    return replace(graph, values={**graph.values, name: picture})
