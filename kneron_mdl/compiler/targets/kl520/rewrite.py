"""Restating a graph in layers that each are one operation of the KL520, with no value changed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.kl520 import finishes, geometry, kernels
from kneron_mdl.compiler.targets.kl520.finishes import every, legal_finish, unit_scale
from kneron_mdl.compiler.targets.kl520.geometry import BANK_COLUMNS, BANK_ROWS, Shape, ceil_div
from kneron_mdl.compiler.targets.kl520.knots import knot_number
from kneron_mdl.compiler.targets.kl520.support import unsupported_reason
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Graph,
    Layer,
    MaxPool,
    Operator,
    Pass,
    Slice,
    Value,
    infer_value,
)
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.graph.layers import Pads

_PIECE_ROWS = 7  # a depthwise layer is cut into pieces that can make this many rows at a time


def rewrite(graph: Graph) -> Graph:
    """The graph in the chip's layers, but as yet without regard to on-chip formats."""
    _check_edges(graph)
    layers = live_layers(graph.layers, graph.outputs)
    rewriter = _Rewriter(graph, layers)
    for layer in layers:
        try:
            rewriter.restate(layer)
        except UnsupportedError as error:
            raise UnsupportedError(f"layer {layer.name}: {error}") from None
    outputs: list[str] = []
    for name in graph.outputs:
        output = rewriter.for_dram(name, again=name in outputs)
        rewriter.values[output] = graph.values[name]
        outputs.append(output)
    return Graph(
        graph.inputs, tuple(outputs), live_layers(rewriter.layers, outputs), rewriter.values
    )


def live_layers(layers: Sequence[Layer], outputs: Iterable[str]) -> tuple[Layer, ...]:
    """The layers on which the outputs depend."""
    wanted, kept = set(outputs), []
    for layer in reversed(layers):
        if wanted.intersection(layer.outputs):
            kept.append(layer)
            wanted.update(layer.inputs)
    return tuple(reversed(kept))


def _check_edges(graph: Graph) -> None:
    if len(graph.inputs) != 1:
        raise UnsupportedError(f"a KL520 model has one input, and this has {len(graph.inputs)}")
    if not graph.outputs:
        raise InputError("the graph has no outputs")
    for name in (*graph.inputs, *graph.outputs):
        value = graph.values[name]
        if value.dtype != "int8" or len(value.shape) != 4 or value.shape[0] != 1:
            raise UnsupportedError(
                f"{name!r} is {value.dtype} {value.shape}; "
                "the inputs and outputs of a KL520 model are int8 (1, C, H, W)"
            )
        if len(set(value.scale)) > 1 or len(set(value.radix)) > 1:
            raise UnsupportedError(
                f"{name!r} has a factor for each channel; a KL520 file holds one"
            )
    name, value = graph.inputs[0], graph.values[graph.inputs[0]]
    if value.shape[1] > 4:
        raise UnsupportedError(
            f"input {name!r} has {value.shape[1]} channels; the KL520 takes 1 to 4"
        )
    if set(value.scale) - {1.0}:
        raise UnsupportedError(f"input {name!r} has the scale {value.scale[0]}; it must be 1")


class _Rewriter:
    """Collects the new layers. Each old value keeps its name; added ones are named after it."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self.graph = graph
        self.picture = graph.inputs[0]
        self.layers: list[Layer] = []
        self.values = {self.picture: graph.values[self.picture]}
        self._makers: dict[str, Layer] = {}
        self._taken = {*graph.values, *(layer.name for layer in layers)}
        self._copies: dict[str, str] = {}
        self._never_negative: set[str] = set()
        self._read_alone = {
            layer.inputs[0] for layer in layers if isinstance(layer, Conv | Dense | Pass | MaxPool)
        }

    def shape(self, name: str) -> Shape:
        _, channels, rows, columns = self.values[name].shape
        return channels, rows, columns

    def restate(self, layer: Layer) -> None:
        if isinstance(layer, Operator):
            self._knot(layer)
            return
        self._check_operands(layer, layer.inputs)
        if reason := unsupported_reason(layer, [self.values[name].shape for name in layer.inputs]):
            raise UnsupportedError(reason)
        if isinstance(layer, Conv | Dense | Add | Pass):
            if not isinstance(layer.finish, FixedFinish):
                raise UnsupportedError("it is in floating point; quantise the graph first")
            if isinstance(layer, Conv | Dense) and layer.weights.dtype != np.int8:
                raise UnsupportedError(f"its weights are {layer.weights.dtype}, not int8")
            self._compute(layer, legal_finish(layer.finish))
        elif isinstance(layer, MaxPool):
            self._pool(layer)
        elif isinstance(layer, Concat):
            self._concat(layer)
        else:
            self._add(replace(layer, inputs=(self._planar(layer.inputs[0]),)))

    def for_dram(self, name: str, again: bool = False) -> str:
        """A name under which the NPU writes the value to a place of the caller's choice."""
        maker = self._makers.get(name)
        if maker is None or isinstance(maker, Slice | Operator) or again:
            return self._copy(name, again)
        return name

    def _check_operands(self, layer: Layer, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.values:
                raise UnsupportedError(f"it reads the constant {name!r}, which the NPU cannot load")
            if self.values[name].dtype != "int8" and not isinstance(layer, Pass):
                raise UnsupportedError(f"it reads the 16-bit {name!r}, which only a Pass can")

    def _add(self, layer: Layer, value: Value | None = None) -> str:
        name = layer.outputs[0]
        value = value or infer_value(layer, [self.values[each] for each in layer.inputs])
        given = self.graph.values.get(name, value)
        self.values[name] = replace(value, scale=given.scale, radix=given.radix)
        self.layers.append(layer)
        self._makers[name] = layer
        if finishes.is_never_negative(layer, self._never_negative.issuperset(layer.inputs)):
            self._never_negative.add(name)
        return name

    def _named(self, layer: Layer, base: str, role: str, *inputs: str) -> Layer:
        """The layer under a fresh name, which is also that of its result."""
        name = f"{base}/{role}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return replace(layer, name=name, inputs=inputs, outputs=(name,))

    def _step(self, layer: Layer, base: str, role: str, source: str, *others: str) -> str:
        """Restate an added layer, and return the name of its result."""
        named = self._named(layer, base, role, source, *others)
        self.restate(named)
        return named.outputs[0]

    def _instead(self, original: Layer, layer: Layer, source: str) -> None:
        """Restate a layer that makes the result of `original`."""
        self.restate(
            replace(layer, name=original.name, inputs=(source,), outputs=original.outputs[:1])
        )

    def _copy(self, name: str, again: bool = False) -> str:
        if again or name not in self._copies:
            self._copies[name] = self._step(self._copier(name), name, "copy", name)
            self.values[self._copies[name]] = self.values[name]
        return self._copies[name]

    def _copier(self, name: str) -> Layer:
        channels = self.shape(name)[0]
        if name == self.picture:
            return kernels.depthwise_copy(channels)
        return Pass("", (), (), FixedFinish.neutral(channels))

    def _planar(self, name: str) -> str:
        """Only a convolution can read the model's input as it is."""
        return self._copy(name) if name == self.picture else name

    def _compute(self, layer: Conv | Dense | Add | Pass, finish: FixedFinish) -> None:
        if isinstance(layer, Dense):
            layer = replace(layer, inputs=(self._planar(layer.inputs[0]),))
            self._add(kernels.legal_dense(layer, finish, self.shape(layer.inputs[0])))
        elif finish.global_sum and not (isinstance(layer, Pass) and finishes.only_stores(finish)):
            wide = replace(layer, finish=replace(finish, global_sum=None, bits=16))
            source = self._step(wide, layer.name, "before_sum", *layer.inputs)
            total = replace(FixedFinish.neutral(len(finish.bias)), global_sum=finish.global_sum)
            self._instead(layer, Pass("", (), (), replace(total, bits=finish.bits)), source)
        elif isinstance(layer, Conv):
            self._conv(layer, finish)
        elif isinstance(layer, Add):
            self._sum(layer, finish)
        else:
            self._pass(layer, finish)

    def _conv(self, layer: Conv, finish: FixedFinish) -> None:
        source = layer.inputs[0]
        if max(layer.strides) > 2:
            first = replace(layer, strides=(min(layer.strides[0], 2), min(layer.strides[1], 2)))
            source = self._step(first, layer.name, "stride_2", source)
            rest = (ceil_div(layer.strides[0], 2), ceil_div(layer.strides[1], 2))
            self._instead(
                layer, replace(kernels.depthwise_copy(len(finish.bias)), strides=rest), source
            )
            return
        layer = kernels.legal_conv(layer, finish, self.shape(source), source == self.picture)
        if layer.groups > 1 and layer.passes is not None:
            self._in_pieces(layer, finish, _depthwise_piece(layer, self.shape(source)))
        else:
            self._add(layer)

    def _sum(self, layer: Add, finish: FixedFinish) -> None:
        if not layer.saturate:
            raise UnsupportedError("the chip limits a sum of two tensors to int8; set `saturate`")
        if not finishes.has_neutral_sums(finish):
            raise UnsupportedError("an add on the chip has no shift or bias")
        if finishes.has_activation(finish) and not finish.scale:  # no real add activates unscaled
            finish = replace(finish, scale=unit_scale(len(finish.bias)))
        self._add(replace(layer, inputs=tuple(map(self._planar, layer.inputs)), finish=finish))

    def _pass(self, layer: Pass, finish: FixedFinish) -> None:
        source = self._planar(layer.inputs[0])
        channels, rows, columns = self.shape(source)
        narrow = self.values[source].dtype == "int8"
        if not finishes.has_neutral_sums(finish):
            if not narrow or finish.sum_shift.any():
                raise UnsupportedError("a pass-through on the chip has no shift or bias")
            self._instead(layer, kernels.depthwise_copy(channels, finish), source)
        elif finish.global_sum and narrow:
            fitting = BANK_COLUMNS // ceil_div(columns, 16) * BANK_ROWS // rows
            self._in_pieces(replace(layer, inputs=(source,), finish=finish), finish, fitting)
        else:
            if finishes.only_stores(finish) and not finish.global_sum:  # real copies all rescale
                finish = replace(finish, scale=unit_scale(channels))
            self._add(replace(layer, inputs=(source,), finish=finish))

    def _in_pieces(self, layer: Conv | Pass, finish: FixedFinish, most: int) -> None:
        """Add a layer whose channels are independent, at most `most` of them at a time."""
        channels = len(finish.bias)
        if channels <= most or most < 1 or finish.bits != 8:
            self._add(layer)
            return
        size, pieces = ceil_div(channels, ceil_div(channels, most)), []
        for start in range(0, channels, size):
            part = slice(start, min(start + size, channels))
            label = f"{start}-{part.stop - 1}"
            cut = Slice("", (), (), start, part.stop)
            source = self._add(self._named(cut, layer.name, f"input_{label}", *layer.inputs))
            piece = replace(layer, finish=finishes.channels_of(finish, part))
            if isinstance(piece, Conv):
                piece = replace(piece, weights=piece.weights[part], groups=part.stop - start)
            pieces.append(self._add(self._named(piece, layer.name, label, source)))
        self._add(Concat(layer.name, tuple(pieces), layer.outputs))

    def _pool(self, layer: MaxPool) -> None:
        source = self._planar(layer.inputs[0])
        windows = kernels.pool_windows(layer, self.shape(source)) or [(1, 1, (0, 0, 0, 0))]
        for number, (size, step, pads) in enumerate(windows, 1):
            pads = kernels.used_pads(pads, (size, size), (step, step), self.shape(source))
            if any(pads) and not layer.zero_padding and source not in self._never_negative:
                source, pads = self._padded_with_lowest(source, pads, layer.name), (0, 0, 0, 0)
            stage: Layer = MaxPool("", (), (), (size, size), (step, step), pads, zero_padding=True)
            if size == 1:
                stage = replace(kernels.depthwise_copy(self.shape(source)[0]), strides=(step, step))
            if number < len(windows):
                stage = self._named(stage, layer.name, f"stage_{number}", source)
            else:
                stage = replace(stage, name=layer.name, inputs=(source,), outputs=layer.outputs)
            if size == 1:
                self.restate(stage)
            else:
                self._add(stage)
            source = stage.outputs[0]

    def _padded_with_lowest(self, source: str, pads: Pads, base: str) -> str:
        """The chip pads with 0. Add a frame of -128 to that, so that the padding never wins."""
        channels = self.shape(source)[0]

        def depthwise(role: str, source: str, tap: int, bias: int, pads: Pads) -> str:
            finish = replace(FixedFinish.neutral(channels), bias=every(channels, bias))
            conv = replace(kernels.depthwise_copy(channels, finish, tap), pads=pads)
            return self._step(conv, base, role, source)

        padded = depthwise("padded", source, kernels.UNIT_WEIGHT, 0, pads)
        highest = depthwise("highest", source, 0, INT16_MAX, (0, 0, 0, 0))
        frame = depthwise("frame", highest, 2 * kernels.UNIT_WEIGHT, INT16_MIN, pads)
        total = Add("", (), (), FixedFinish.neutral(channels), saturate=True)
        return self._add(self._named(total, base, "framed", padded, frame))

    def _concat(self, layer: Concat) -> None:
        parts: list[str] = []
        for name in layer.inputs:
            maker = self._makers.get(name)
            parts += maker.inputs if isinstance(maker, Concat) else [self.for_dram(name)]
        self._add(replace(layer, inputs=tuple(parts)))

    def _knot(self, layer: Operator) -> None:
        source, result = layer.inputs[0], layer.outputs[0]
        before = self.graph.values[source].shape
        knot_number(layer, before, self.graph.values[result].shape)
        self._check_operands(layer, [source])
        knot = replace(layer, inputs=(self.for_dram(source),), outputs=(result,))
        value = replace(self.graph.values[result], dtype="int8")
        if reason := unsupported_reason(Concat("", (), ()), [value.shape]):
            raise UnsupportedError(reason)
        if result in self._read_alone:
            self._add(knot, value)
            return
        # Real streams always have work between two stops, and between the last one and the end.
        raw = self._add(self._named(knot, layer.name, "knot", *knot.inputs), value)
        self._instead(layer, self._copier(raw), raw)


def _depthwise_piece(layer: Conv, shape: Shape) -> int:
    """The channels of a depthwise layer in passes whose sums and results share a bank.

    No stream shows how to address a later group of input channels, so all go at once.
    """
    kernel, (top, left, bottom, right) = layer.weights.shape[2:], layer.pads
    reach = [3 * geometry.pass_count(size) - 3 for size in kernel]
    rows = min(_PIECE_ROWS * layer.strides[0] + kernel[0] - 1, shape[1] + top + bottom)
    scratch = geometry.scratch_view(rows + reach[0], shape[2] + left + right + reach[1], 16, 1)
    width = ceil_div(ceil_div(shape[2] + left + right, layer.strides[1]), 16)
    room = (BANK_COLUMNS - width - scratch.width) * BANK_ROWS
    return room // (scratch.width * scratch.lines + width * _PIECE_ROWS)
