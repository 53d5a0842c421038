"""From fused nodes to the steps of a native plan."""

from collections.abc import Callable
from types import NoneType
from typing import Any

import numpy as np

from kneron_mdl.engines import packing
from kneron_mdl.engines.fusion import FusedNode, WeightedSums, fuse, last_uses
from kneron_mdl.engines.memory import Buffers
from kneron_mdl.engines.stages import INT32_LIMIT, Addend, AffineStage
from kneron_mdl.engines.tasks import divide_work
from kneron_mdl.graph import Concat, Conv, GlobalSum, Graph, MaxPool, Slice, Value
from kneron_mdl.native.library import KernelSet
from kneron_mdl.native.plan import (
    SLACK_BYTES,
    BufferTensor,
    KernelStep,
    OpKind,
    StepKind,
    Terms,
    TileOp,
    encode,
)

Steps = tuple[AffineStage | Addend, ...]
PICTURE_CHANNELS = 4  # up to here, padding an input's channels would multiply a kernel's work


def _element_bytes(value: Value) -> int:
    return 1 if value.dtype == "int8" else 2


class Planner:
    """Lays out one checked graph for one instruction set."""

    def __init__(self, graph: Graph, kernels: KernelSet, threads: int) -> None:
        self.memory = Buffers()
        self.steps: list[KernelStep] = []
        self.layer_of_step: list[int] = []
        self._kernels, self._threads = kernels, threads
        self._tensors: dict[str, BufferTensor] = {}
        self._layer_index = 0

        self.inputs = {
            name: self._import(graph, name) for name in (*graph.inputs, *graph.constants)
        }
        nodes = fuse(graph)
        for node, released in zip(nodes, last_uses(nodes, graph.outputs), strict=True):
            self._layer_index = node.layer_index
            self._add_node(node)
            for name in released:
                self.memory.release(self._tensors.pop(name))
        self.outputs = [self._export(graph, name) for name in graph.outputs]

    def _emit(
        self, kind: StepKind, source: BufferTensor, result: BufferTensor, **fields: Any
    ) -> None:
        step = KernelStep(kind, source, result, **fields)
        self.steps.append(divide_work(step, self._kernels, self._threads))
        self.layer_of_step.append(self._layer_index)

    def _import(self, graph: Graph, name: str) -> BufferTensor:
        value = graph.values[name]
        planes = self.memory.planes(value.shape, _element_bytes(value))
        tight = planes.channels <= PICTURE_CHANNELS
        self._tensors[name] = self.memory.pixels(value.shape, planes.element_bytes, tight)
        self._emit(StepKind.COPY, planes, self._tensors[name])
        return planes

    def _export(self, graph: Graph, name: str) -> BufferTensor:
        value = graph.values[name]
        planes = self.memory.planes(value.shape, _element_bytes(value))
        self._emit(StepKind.COPY, self._tensors[name], planes)
        return planes

    def _add_node(self, node: FusedNode) -> None:
        source = self._tensors[node.inputs[0]]
        result = self.memory.pixels(node.value.shape, _element_bytes(node.value))
        self._tensors[node.output] = result
        routines: dict[type, Callable[..., None]] = {
            NoneType: self._add_stages,
            WeightedSums: self._add_weighted,
            GlobalSum: self._add_total,
            MaxPool: self._add_pool,
            Slice: self._add_slice,
            Concat: self._add_concat,
        }
        routines[type(node.head)](node, node.head, source, result)

    def _add_stages(
        self, node: FusedNode, head: None, source: BufferTensor, result: BufferTensor
    ) -> None:
        load = TileOp(OpKind.LOAD, source=source)
        self._emit(StepKind.FINISH, source, result, **self._finish(node, node.steps, load))

    def _add_weighted(
        self, node: FusedNode, head: WeightedSums, source: BufferTensor, result: BufferTensor
    ) -> None:
        add = self._add_depthwise if packing.is_depthwise(head, source) else self._add_filter
        add(node, head, source, result)

    def _add_total(
        self, node: FusedNode, head: GlobalSum, source: BufferTensor, result: BufferTensor
    ) -> None:
        rows = head.shift, head.multiplier.factor, head.multiplier.shift
        table, finish = self._table(rows, np.int64), self._finish(node, node.steps)
        self._emit(StepKind.TOTAL, source, result, table=table, **finish)

    def _add_slice(
        self, node: FusedNode, layer: Slice, source: BufferTensor, result: BufferTensor
    ) -> None:
        self._emit(StepKind.COPY, _channels(source, layer.start, result.channels), result)

    def _add_concat(
        self, node: FusedNode, layer: Concat, source: BufferTensor, result: BufferTensor
    ) -> None:
        start = 0
        for part in (self._tensors[name] for name in node.inputs):
            self._emit(StepKind.COPY, part, _channels(result, start, part.channels))
            start += part.channels

    def _add_pool(
        self, node: FusedNode, layer: MaxPool, source: BufferTensor, result: BufferTensor
    ) -> None:
        fill = 0 if layer.zero_padding else -1 << (8 * source.element_bytes - 1)
        top, left = layer.pads[:2]
        window = {"kernel": tuple(layer.kernel), "strides": tuple(layer.strides)}
        self._emit(StepKind.MAX_POOL, source, result, top=top, left=left, fill=fill, **window)

    def _add_depthwise(
        self, node: FusedNode, head: WeightedSums, source: BufferTensor, result: BufferTensor
    ) -> None:
        layer = head.layer
        assert isinstance(layer, Conv)
        halves = self._kernels.unsigned_bytes and head.input_range[0] < 0
        weights = packing.pack_depthwise(layer.weights, self._kernels.lanes, halves)
        start, steps = _take_offset(head, node.steps)
        if halves:
            start = start - 128 * head.weights.sum(axis=1, dtype=np.int64)
        self._emit(
            StepKind.DEPTHWISE,
            source,
            result,
            strides=tuple(layer.strides),
            top=layer.pads[0],
            left=layer.pads[1],
            weights=self.memory.constant(weights),
            taps=weights.shape[1],
            table=self.memory.constant(np.zeros(source.row_pitch + SLACK_BYTES, np.uint8)),
            block_starts=self._table((start,), np.int32),
            **self._finish(node, steps),
        )

    def _add_filter(
        self, node: FusedNode, head: WeightedSums, source: BufferTensor, result: BufferTensor
    ) -> None:
        layer, fits = head.layer, packing.fits_int32(head)
        element_bytes, raised_by = packing.input_form(head, source.element_bytes, self._kernels)
        if isinstance(layer, Conv):
            kind = StepKind.CONV if fits else StepKind.WIDE_CONV
            pads, strides = layer.pads, tuple(layer.strides)
        else:
            kind = StepKind.DENSE if fits else StepKind.WIDE_DENSE
            pads, strides = (0, 0, 0, 0), (0, 0)
        padded = self._pad(source, pads, element_bytes, raised_by)
        start, steps = _take_offset(head, node.steps)
        packed, groups = packing.pack_filter(head, padded, raised_by, start, self._kernels)
        self.memory.reserve(padded, groups.pitch)  # the last joined group may be incomplete
        arrays = packed._asdict().items()
        self._emit(
            kind,
            padded,
            result,
            strides=strides,
            taps=len(packed.tap_offsets),
            blocks=head.blocks,
            group_vectors=groups.vectors,
            group_pitch=groups.pitch,
            **{name: self.memory.constant(array) for name, array in arrays if array is not None},
            **self._finish(node, steps),
        )
        if padded is not source:
            self.memory.release(padded)

    def _pad(
        self, source: BufferTensor, pads: tuple[int, ...], element_bytes: int, raised_by: int
    ) -> BufferTensor:
        if not any(pads) and not raised_by and element_bytes == source.element_bytes:
            return source
        top, left, bottom, right = pads
        stored = source.pixel_pitch // source.element_bytes
        shape = stored, top + source.rows + bottom, left + source.columns + right
        padded = self.memory.pixels(shape, element_bytes, tight=True)
        whole = source._replace(channels=stored)
        self._emit(StepKind.COPY, whole, padded, top=top, left=left, fill=raised_by)
        return padded._replace(channels=source.channels)

    def _table(self, rows: tuple[np.ndarray, ...], dtype: type) -> int:
        return self.memory.constant(packing.channel_table(rows, self._kernels.lanes, dtype))

    def _stage_op(self, stage: AffineStage, tile: int = 0) -> TileOp:
        if stage.peak >= INT32_LIMIT:
            kind = OpKind.WIDE_LEAKY if stage.leaky else OpKind.WIDE
            return TileOp(kind, tile, self._table(stage[:5], np.int64))
        rows = stage.factor, stage.offset, np.minimum(stage.shift, 31), stage.low, stage.high
        kind = OpKind.LEAKY if stage.leaky else OpKind.STAGE
        return TileOp(kind, tile, self._table(rows, np.int32), _terms(stage))

    def _finish(self, node: FusedNode, steps: Steps, *first: TileOp) -> dict[str, int]:
        """The fields of a step that name its finish: the operations `first`, then `steps`."""
        ops = list(first)
        for step in steps:
            if isinstance(step, Addend):
                ops.append(TileOp(OpKind.LOAD, 1, source=self._tensors[step.source]))
                ops.extend(self._stage_op(stage, 1) for stage in step.stages)
                ops.append(TileOp(OpKind.ADD))
            else:
                ops.append(self._stage_op(step))
        if ops[-1].kind != OpKind.STAGE:
            ones = np.ones(node.value.shape[1], np.int64)
            high = ones * np.iinfo(node.value.dtype).max
            ops.append(
                self._stage_op(AffineStage(ones, 0 * ones, 0 * ones, ~high, high, ~high, high))
            )
        ops[-1] = ops[-1]._replace(kind=OpKind.STORE)
        return {"ops": self.memory.constant(encode(ops)), "op_count": len(ops)}


def _terms(stage: AffineStage) -> Terms:
    if stage.multiplies:
        return Terms.MULTIPLIES
    return Terms.ADDS if np.count_nonzero(stage.offset) else Terms.SHIFTS


def _take_offset(head: WeightedSums, steps: Steps) -> tuple[np.ndarray, Steps]:
    """What the sums can start from instead of 0, and the steps that remain."""
    first = steps[0]
    assert isinstance(first, AffineStage)
    zeros = np.zeros_like(first.offset)
    if head.narrowed or first.leaky or first.multiplies or first.peak >= INT32_LIMIT:
        return zeros, steps
    return first.offset, (first._replace(offset=zeros), *steps[1:])


def _channels(tensor: BufferTensor, start: int, count: int) -> BufferTensor:
    return tensor._replace(offset=tensor.offset + start * tensor.channel_pitch, channels=count)
