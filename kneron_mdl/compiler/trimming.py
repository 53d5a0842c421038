"""Cuts an imported network down to the part that a NEF can hold."""

import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import open_session
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.float_layers import DilatedConv
from kneron_mdl.compiler.importing.cut import is_trained
from kneron_mdl.compiler.importing.network import Network, place_graph
from kneron_mdl.compiler.rewrites import REWRITES
from kneron_mdl.compiler.support import (
    OBSTACLE,
    NodeRefused,
    Verdict,
    converts_input,
    only_rearranges,
)
from kneron_mdl.compiler.tail import tail_graph
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, Dense, FloatFinish, Graph, Layer, Pass, Value

_UNEVEN = "its parts differ too much in size to share one scale"


@dataclass(frozen=True)
class Trimmed:
    """The part of a network that goes into the NEF, and what stands before and after it."""

    graph: Graph  # layers and knots, with one (1, C, H, W) input
    head: Graph  # from the source's input to the same numbers in the order of that one
    cut: tuple[Verdict, ...]  # the work that is left to the application
    feeds: tuple[tuple[str, ...], ...]  # for each output, the source's outputs that come from it
    tail: Graph  # from the outputs of `graph` to those of the source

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


def trim(network: Network, uneven: Container[str] = ()) -> Trimmed:
    """Drop layout changes at the input and the host-only tail; refuse anything in between.

    The Concats that make the values `uneven` go to the tail, unless the chip needs them.
    """
    return _Trimmer(network, uneven).trim()


class _Trimmer:
    def __init__(self, network: Network, uneven: Container[str]) -> None:
        self.network, self.graph = network, pruned(network.graph)
        self.verdicts = dict(zip(self.graph.layers, network.target.check(self.graph), strict=True))
        needed: set[str] = set()
        for layer in reversed(self.graph.layers):
            verdict = self.verdicts[layer]
            if layer.outputs[0] in uneven and layer.outputs[0] not in needed:
                self.verdicts[layer] = replace(verdict, place="host", reason=_UNEVEN)
            elif is_trained(layer, self.graph.constants) or needed.intersection(layer.outputs):
                needed.update(layer.inputs)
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
        head = pruned(graph, starts)
        read = {x for layer in head.layers for x in layer.inputs}.union(starts)
        head = replace(head, inputs=tuple(name for name in graph.inputs if name in read))
        slots = self._slots(starts[0], read)
        core = Graph(tuple(starts), tuple(x for x, _ in slots), tuple(body), graph.values)
        core = _with_own_outputs(_with_picture_input(core, self.network.target))
        stored = [(x, core.values[name]) for (x, _), name in zip(slots, core.outputs, strict=True)]
        hosted = [x for x in graph.layers if x.outputs[0] in self.blame and not only_rearranges(x)]
        return Trimmed(
            graph=core,
            head=head,
            cut=tuple(dict.fromkeys(self._verdict(layer) for layer in hosted)),
            feeds=tuple(tuple(feeds) for _, feeds in slots),
            tail=tail_graph(graph, head, stored),
        )

    def _slots(self, start: str, head: Container[str]) -> list[tuple[str, list[str]]]:
        """For each output of the NEF, its value and the source's outputs that come from it.

        An output that the host only rearranges has a slot of its own, so that it keeps its index.
        """
        slots: list[tuple[str, list[str]]] = []
        from_input = []
        for output in self.graph.outputs:
            sources = dict.fromkeys(start if x in head else x for x in self._frontier(output, head))
            if self._only_rearranged(output):
                slots += [(name, [output]) for name in sources]
                continue
            for name in sources:
                feeds = next((feeds for value, feeds in slots if value == name), None)
                if feeds is not None:
                    feeds.append(output)
                elif name == start:
                    from_input.append(output)
                else:
                    slots.append((name, [output]))
        return [*slots, (start, from_input)] if from_input else slots

    def _only_rearranged(self, name: str) -> bool:
        while name in self.blame and only_rearranges(self.makers[name]):
            name = self.makers[name].inputs[0]
        return name not in self.blame

    def _body(self) -> list[Layer]:
        body = []
        for layer in self.graph.layers:
            causes = [self.blame[name] for name in layer.inputs if name in self.blame]
            if converts_input(layer) and layer.inputs[0] in self.head:
                self.head.update(layer.outputs)
            elif causes or self.verdicts[layer].place == "host":
                candidates = (*causes, layer) if self.verdicts[layer].place == "host" else causes
                cause = next((x for x in candidates if not only_rearranges(x)), candidates[0])
                if is_trained(layer, self.graph.constants):
                    raise self._refusal(cause)
                self.blame.update(dict.fromkeys(filter(None, layer.outputs), cause))
            else:
                body.append(layer)
        return body

    def _frontier(self, output: str, head: Container[str]) -> Iterator[str]:
        """The values of the chip that an output is computed from, in the order of the operands."""
        pending, seen = [output], {""}
        while pending:
            name = pending.pop()
            if name in seen:
                continue
            seen.add(name)
            if name in head or not (name in self.blame or name in self.head):
                yield from () if name in self.graph.constants else (name,)
            elif name in self.makers:
                pending.extend(reversed(self.makers[name].inputs))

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


def _with_own_outputs(graph: Graph) -> Graph:
    """Every output of a NEF is a tensor of its own, so repeated ones and the input are copied."""
    names, values, layers = Names.beside(graph), dict(graph.values), list(graph.layers)
    outputs: list[str] = []
    for name in graph.outputs:
        output = name
        if name in (*graph.inputs, *outputs):
            output = names.fresh(f"{name}/output")
            values[output] = values[name]
            layers.append(Pass(output, (name,), (output,), FloatFinish()))
        outputs.append(output)
    return pruned(replace(graph, layers=tuple(layers), values=values), outputs)


def _with_picture_input(graph: Graph, target: Target) -> Graph:
    """The chip's input is a picture. One with more channels is cut up into such, in its own order.

    Dense layers read that as it is. For others, a first layer puts the channels back.
    """
    name = graph.inputs[0]
    _, channels, rows, columns = graph.values[name].shape
    if channels <= target.max_input_channels:
        return graph
    others = [x for x in graph.layers if name in x.inputs and not isinstance(x, Dense)]
    unit = np.eye(channels if others else 0, dtype=np.float32)
    restore: Layer
    if rows * columns == 1 or not others:
        shape = target.picture_shape(channels * rows * columns)
        restore = Dense("", (), (), unit, FloatFinish())
    else:
        most = target.max_input_channels if rows > 1 else 1
        planes = max(n for n in range(1, most + 1) if channels % n == 0)
        shape = (planes, channels // planes * rows, columns)
        conv = Conv("", (), (), unit.reshape(channels, planes, -1, 1), FloatFinish())
        restore = DilatedConv("", (), (), conv, (rows, 1)) if rows > 1 else conv
    graph = replace(graph, values={**graph.values, name: Value((1, *shape))})
    if not others:
        return graph
    whole = Names.beside(graph).fresh(f"{name}/channels")
    renamed = {x: tuple(whole if each == name else each for each in x.inputs) for x in others}
    layers = (
        replace(restore, name=whole, inputs=(name,), outputs=(whole,)),
        *(replace(x, inputs=renamed[x]) if x in renamed else x for x in graph.layers),
    )
    values = {**graph.values, whole: Value((1, channels, rows, columns))}
    network = place_graph(replace(graph, layers=layers, values=values), target, REWRITES)
    if network.verdicts[0].place == "host":
        raise UnsupportedError(
            f"the {target.name}'s input has at most {target.max_input_channels} channels, and "
            f"{channels} of {rows}x{columns} cannot be laid out in those: "
            f"{network.verdicts[0].reason}"
        )
    return network.graph
