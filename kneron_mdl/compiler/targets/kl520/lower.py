"""Choosing each layer's mode and each tensor's format, from the pairs that real streams have."""

import math
from collections import defaultdict
from dataclasses import replace

from kneron_mdl.compiler.planning.ops import PlannedTensor, nest_concats
from kneron_mdl.compiler.planning.order import running_order
from kneron_mdl.compiler.targets.emitting import Lowered
from kneron_mdl.compiler.targets.finishes import has_activation, is_never_negative
from kneron_mdl.compiler.targets.kernels import depthwise_copy, padded_to_3x3
from kneron_mdl.compiler.targets.kl520 import kernels
from kneron_mdl.compiler.targets.kl520.dense import DenseInput
from kneron_mdl.compiler.targets.kl520.geometry import Format, Layout, layout_of
from kneron_mdl.compiler.targets.kl520.ops import NO_COMMAND, KL520Op
from kneron_mdl.compiler.targets.kl520.rewrite import restated
from kneron_mdl.compiler.targets.kl520.support import POINTWISE_BLOCK, SPATIAL_BLOCK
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
)
from kneron_mdl.npu_sim.kl520.records import (
    ADD,
    CONV1,
    CONV3,
    CONV_RGBA,
    DENSE,
    DEPTHWISE,
    PASS8,
    PASS16,
)

_MODES = {Dense: DENSE, Add: ADD, Operator: NO_COMMAND, Concat: NO_COMMAND, Slice: NO_COMMAND}
_READS = {
    CONV3: Format.COL8,
    CONV1: Format.CHNL8,
    CONV_RGBA: Format.RGBA8,
    PASS16: Format.SEQ16,
}
# The widest input from which a real convolution stores chnl8.
WIDEST_FOR_CHNL8 = {CONV3: 14, CONV1: 7}


def legalise(graph: Graph) -> Graph:
    """The graph in the layers that the KL520 will run, in their order. No output changes.

    Raises `UnsupportedError`, naming the layer, for what the chip cannot do.
    """
    return lower(graph).graph


def lower(graph: Graph) -> Lowered[KL520Op]:
    """A fixed-point graph as the operations of the KL520."""
    return _Lowering(restated(graph)).run()


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.values = dict(graph.values)
        self.ops: list[KL520Op] = []
        self.tensors: dict[str, dict[Format, PlannedTensor[Layout]]] = defaultdict(dict)
        self.readers: dict[str, list[Layer]] = defaultdict(list)
        self._never_negative: set[str] = set()
        for layer in graph.layers:
            for name in layer.inputs:
                self.readers[name].append(layer)
            if is_never_negative(layer, self._never_negative.issuperset(layer.inputs)):
                self._never_negative.add(layer.outputs[0])
        self._outputs = set(graph.outputs)
        self._fused: set[Layer] = set()
        # For a value: a 1x1 convolution that makes it, and is no dearer to run again than a copy.
        self._repeatable: dict[str, KL520Op] = {}

    def run(self) -> Lowered[KL520Op]:
        picture = self._new_tensor(self.graph.inputs[0], Format.RGBA8)
        for layer in self.graph.layers:
            if layer not in self._fused:
                self._lower(layer)
        outputs = tuple(self._tensor(name, Format.SEQ8) for name in self.graph.outputs)
        for name, tensor in zip(self.graph.outputs, outputs, strict=True):
            self.values[tensor.name] = self.graph.values[name]
        for tensor in (picture, *outputs):
            tensor.pinned = tensor.is_edge = True
        nest_concats(self.ops)
        ops = running_order(self.ops)
        layers = dict.fromkeys(layer for op in ops for layer in (op.layer, op.pool) if layer)
        names = (picture.name, *(layer.outputs[0] for layer in layers))
        values = {name: self.values[name] for name in names}
        graph = Graph((picture.name,), tuple(t.name for t in outputs), tuple(layers), values)
        return Lowered(graph, tuple(op for op in ops if not op.is_view), picture, outputs)

    def _mode(self, layer: Layer) -> int:
        if isinstance(layer, Conv):
            if layer.inputs[0] == self.graph.inputs[0]:
                return CONV_RGBA
            return {POINTWISE_BLOCK: CONV1, SPATIAL_BLOCK: CONV3, None: DEPTHWISE}[
                layer.block_channels
            ]
        if isinstance(layer, Pass | MaxPool):
            return PASS16 if self.values[layer.inputs[0]].dtype == "int16" else PASS8
        return _MODES[type(layer)]

    def _reads(self, layer: Layer) -> Format:
        if isinstance(layer, Dense):
            _, channels, rows, columns = self.values[layer.inputs[0]].shape
            return DenseInput.of(layer, (channels, rows, columns)).format
        return _READS.get(self._mode(layer), Format.SEQ8)

    def _wanted(self, name: str) -> set[Format]:
        formats = set(map(self._reads, self.readers[name]))
        return formats | {Format.SEQ8} if name in self._outputs else formats

    def _lower(self, layer: Layer) -> None:
        mode, result = self._mode(layer), layer.outputs[0]
        inputs = tuple(self._tensor(name, self._reads(layer)) for name in layer.inputs)
        layer = replace(layer, inputs=tuple(tensor.name for tensor in inputs))
        pool = layer if isinstance(layer, MaxPool) else None
        if mode == PASS8 and _only_activates(layer) and self._wanted(result) != {Format.CHNL8}:
            layer, mode = _as_depthwise(layer, inputs[0]), DEPTHWISE
        elif mode == CONV3 and (pool := self._fusable_pool(layer)):
            self._fused.add(pool)
            result = pool.outputs[0]
        stores = [Format.COL8] if pool and mode == CONV3 else _stores(layer, mode, inputs[0])
        wanted = self._wanted(result)
        # Every format can be reached from seq8, and col8 more directly from chnl8.
        choices = [*wanted] if len(wanted) == 1 else []
        choices += [Format.SEQ8] if Format.SEQ8 in wanted else []
        choices += [Format.CHNL8, *stores]
        output = self._new_tensor(result, next(each for each in choices if each in stores))
        self._append(KL520Op(layer.name, layer, inputs, output, pool, mode=mode))
        if mode == CONV1 and math.prod(inputs[0].shape) <= math.prod(output.shape):
            self._repeatable[result] = self.ops[-1]

    def _fusable_pool(self, layer: Layer) -> MaxPool | None:
        """The pool that real streams would put into this 3x3 convolution's command."""
        result = layer.outputs[0]
        pool, *others = self.readers[result] or [layer]
        if others or result in self._outputs or not isinstance(pool, MaxPool):
            return None
        if not isinstance(layer, Conv) or not isinstance(layer.finish, FixedFinish):
            return None
        plain_conv = layer.passes is None and layer.strides == (1, 1) and _only_activates(layer)
        plain_pool = (pool.kernel, pool.strides, any(pool.pads)) == ((2, 2), (2, 2), False)
        even = self.values[result].shape[2] % 2 == 0
        fits = plain_conv and plain_pool and even and self._wanted(pool.outputs[0]) == {Format.COL8}
        return pool if fits else None

    def _append(self, op: KL520Op) -> None:
        self.ops.append(op)
        op.connect()

    def _new_tensor(
        self, value: str, format: Format, name: str | None = None
    ) -> PlannedTensor[Layout]:
        _, channels, rows, columns = self.values[value].shape
        uncut = any(isinstance(layer, Dense) for layer in self.readers[value])
        shape = (channels, rows, columns)
        tensor = PlannedTensor(name or value, shape, layout_of(format, shape, uncut))
        tensor.never_negative = value in self._never_negative
        self.tensors[value][format] = tensor
        return tensor

    def _tensor(self, value: str, format: Format) -> PlannedTensor[Layout]:
        """The value in a format, converted if need be.

        Real streams convert only from seq8 to chnl8. From there, a 1x1 convolution that copies can
        store any format.
        """
        if format in self.tensors[value]:
            return self.tensors[value][format]
        if format == Format.CHNL8:
            source = self.tensors[value][Format.SEQ8]
            op = KL520Op(value, None, (source,), self._new_tensor(value, format), mode=PASS8)
        elif earlier := self._repeatable.get(value):
            op = replace(earlier, output=self._new_tensor(value, format, earlier.output.name))
        else:
            source = self._tensor(value, Format.CHNL8)
            name = f"{value}/reformat"
            while name in self.values:
                name += "'"
            self.values[name] = self.values[value]
            layer = kernels.pointwise_copy(name, source.name, source.shape[0])
            op = KL520Op(name, layer, (source,), self._new_tensor(value, format, name), mode=CONV1)
            self._repeatable[value] = op
        self._append(op)
        return op.output


def _only_activates(layer: Layer) -> bool:
    finish = getattr(layer, "finish", None)
    return finish is not None and has_activation(finish) and not finish.scale and finish.bits == 8


def _as_depthwise(layer: Layer, source: PlannedTensor[Layout]) -> Conv:
    """A real pass-through with an activation stores chnl8 only; a depthwise layer stores seq8."""
    conv = depthwise_copy(source.shape[0], getattr(layer, "finish", None))
    conv = replace(conv, name=layer.name, inputs=layer.inputs, outputs=layer.outputs)
    return padded_to_3x3(conv)


def _stores(layer: Layer, mode: int, source: PlannedTensor[Layout]) -> list[Format]:
    """The formats in which real streams store the result of such a layer."""
    finish = getattr(layer, "finish", None)
    if finish and finish.bits == 16:
        return [Format.SEQ16]
    if isinstance(layer, MaxPool):
        return [Format.CHNL8, Format.COL8]
    if isinstance(layer, Conv) and mode in WIDEST_FOR_CHNL8 and layer.passes is None:
        narrow = source.shape[2] <= WIDEST_FOR_CHNL8[mode]
        return [Format.SEQ8, Format.COL8, *([Format.CHNL8] if narrow else [])]
    if isinstance(layer, Pass) and _only_activates(layer):
        return [Format.CHNL8]
    if mode == PASS8 and finish and finish.scale:
        return [Format.SEQ8, Format.CHNL8]
    return [Format.SEQ8]
