"""What all targets do to restate a fixed-point graph in their own layers, with no value changed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl.compiler.targets.finishes import every, is_never_negative
from kneron_mdl.compiler.targets.kernels import UNIT_WEIGHT, depthwise_copy
from kneron_mdl.compiler.walker import Walk, pruned
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Graph,
    Layer,
    Operator,
    Pass,
    Slice,
    SummingLayer,
    Value,
)
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.steps import Shape

MAX_INPUT_CHANNELS = 4  # a model's input is a picture in 4W4C8B


class Restating(Walk):
    """Each old value keeps its name; added ones are named after it."""

    def __init__(
        self, graph: Graph, chip_name: str, *rules: Callable[[Layer, Any], Layer | str | None]
    ) -> None:
        _check_edges(graph, chip_name)
        super().__init__(pruned(graph), rules)
        self.picture = graph.inputs[0]
        self.never_negative: set[str] = set()
        self._copies: dict[str, str] = {}

    def run(self) -> Graph:
        """The new graph, in which a layer of its own writes each output."""
        for layer in self.source.layers:
            try:
                self.visit(layer)
            except UnsupportedError as error:
                raise UnsupportedError(f"layer {layer.name}: {error}") from None
        outputs: list[str] = []
        for name in self.source.outputs:
            outputs.append(self.copy(name, again=True) if name in outputs else self.for_dram(name))
            self.values[outputs[-1]] = self.source.values[name]
        return self.graph(outputs)

    def add(self, layer: Layer, value: Value | None = None) -> str:
        if is_never_negative(layer, self.never_negative.issuperset(layer.inputs)):
            self.never_negative.add(layer.outputs[0])
        return super().add(layer, value)

    def chw(self, name: str) -> Shape:
        """The channels, rows and columns of a value."""
        _, channels, rows, columns = self.shape(name)
        return channels, rows, columns

    def check_operand(self, name: str, may_be_wide: bool = False) -> None:
        """Raise unless the NPU can load a value."""
        if name in self.source.constants:
            raise UnsupportedError(f"it reads the constant {name!r}, which the NPU cannot load")
        if self.values[name].dtype != "int8" and not may_be_wide:
            raise UnsupportedError(f"it reads the 16-bit {name!r}, which only a Pass can")

    def for_dram(self, name: str) -> str:
        """A name under which the NPU writes the value to a place of the caller's choice."""
        maker = self.maker(name)
        return self.copy(name) if maker is None or isinstance(maker, Slice | Operator) else name

    def planar(self, name: str) -> str:
        """Only a convolution can read the model's input as it is."""
        return self.copy(name) if name == self.picture else name

    def copy(self, name: str, again: bool = False) -> str:
        """The name of a copy of a value. All callers share one, unless they ask for it `again`."""
        if again or name not in self._copies:
            self._copies[name] = self.insert(self.copier(name), f"{name}/copy", name)
            self.values[self._copies[name]] = self.values[name]
        return self._copies[name]

    def copier(self, name: str) -> Layer:
        """A layer, without names, that can copy this value."""
        channels = self.chw(name)[0]
        if name == self.picture:
            return depthwise_copy(channels)
        return Pass("", (), (), FixedFinish.neutral(channels))

    def flat_concat(self, layer: Concat) -> str:
        """Add a concat whose every part is written to its place by the layer that makes it."""
        parts: list[str] = []
        for name in layer.inputs:
            maker = self.maker(name)
            parts += maker.inputs if isinstance(maker, Concat) else [self.for_dram(name)]
        return self.add(replace(layer, inputs=tuple(parts)))

    def padded_with_lowest(self, source: str, pads: Pads, base: str) -> str:
        """The chips pad with 0. Add a frame of -128 to that, so that the padding never wins."""
        channels = self.chw(source)[0]

        def depthwise(role: str, source: str, tap: int, bias: int, pads: Pads) -> str:
            finish = replace(FixedFinish.neutral(channels), bias=every(channels, bias))
            conv = replace(depthwise_copy(channels, finish, tap), pads=pads)
            return self.insert(conv, f"{base}/{role}", source)

        padded = depthwise("padded", source, UNIT_WEIGHT, 0, pads)
        highest = depthwise("highest", source, 0, INT16_MAX, (0, 0, 0, 0))
        frame = depthwise("frame", highest, 2 * UNIT_WEIGHT, INT16_MIN, pads)
        total = Add("", (), (), FixedFinish.neutral(channels), saturate=True)
        return self.insert(total, f"{base}/framed", padded, frame)


def fixed_finish(layer: SummingLayer) -> FixedFinish:
    """The finish of a layer, which must be quantised."""
    if not isinstance(layer.finish, FixedFinish):
        raise UnsupportedError("it is in floating point; quantise the graph first")
    if isinstance(layer, Conv | Dense) and layer.weights.dtype != np.int8:
        raise UnsupportedError(f"its weights are {layer.weights.dtype}, not int8")
    return layer.finish


def _check_edges(graph: Graph, chip: str) -> None:
    if len(graph.inputs) != 1:
        raise UnsupportedError(f"a {chip} model has one input, and this has {len(graph.inputs)}")
    if not graph.outputs:
        raise InputError("the graph has no outputs")
    for name in (*graph.inputs, *graph.outputs):
        value = graph.values[name]
        if value.dtype != "int8" or len(value.shape) != 4 or value.shape[0] != 1:
            raise UnsupportedError(
                f"{name!r} is {value.dtype} {value.shape}; "
                f"the inputs and outputs of a {chip} model are int8 (1, C, H, W)"
            )
        if len(set(value.scale)) > 1 or len(set(value.radix)) > 1:
            raise UnsupportedError(
                f"{name!r} has a factor for each channel; a {chip} file holds one"
            )
    name, value = graph.inputs[0], graph.values[graph.inputs[0]]
    if value.shape[1] > MAX_INPUT_CHANNELS:
        raise UnsupportedError(
            f"input {name!r} has {value.shape[1]} channels; "
            f"the {chip} takes 1 to {MAX_INPUT_CHANNELS}"
        )
    if set(value.scale) - {1.0}:
        raise UnsupportedError(f"input {name!r} has the scale {value.scale[0]}; it must be 1")
