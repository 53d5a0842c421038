"""From fused nodes to the steps of a native plan."""

from collections import Counter
from collections.abc import Callable, Hashable
from types import NoneType
from typing import Any

import numpy as np

from kneron_mdl._support.alignment import round_up
from kneron_mdl.engines import packing
from kneron_mdl.engines.checks import stored_shape
from kneron_mdl.engines.fusion import FusedNode, fuse, last_uses
from kneron_mdl.engines.look_ups import LookUp
from kneron_mdl.engines.memory import CHANNEL_MULTIPLE, Buffers
from kneron_mdl.engines.placement import Placement, channels_of, element_bytes
from kneron_mdl.engines.sums import WeightedSums
from kneron_mdl.engines.tasks import divide_work
from kneron_mdl.engines.tile_ops import FinishWriter, changes_nothing, take_offset
from kneron_mdl.graph import (
    Concat,
    Conv,
    GlobalSum,
    Graph,
    MaxPool,
    PadChannels,
    Rearrange,
    Resample,
    Slice,
)
from kneron_mdl.native.library import KernelSet
from kneron_mdl.native.plan import (
    LOOK_UP_CHANNELS,
    SLACK_BYTES,
    BufferTensor,
    Form,
    KernelStep,
    OpKind,
    StepKind,
    TileOp,
)

PICTURE_CHANNELS = 4  # up to here, padding an input's channels would multiply a kernel's work


class Planner:
    """Lays out one checked graph for one instruction set."""

    def __init__(self, graph: Graph, kernels: KernelSet, threads: int) -> None:
        self.memory = Buffers()
        self.steps: list[KernelStep] = []
        self.layer_of_step: list[int] = []
        self._kernels, self._threads = kernels, threads
        self._layer_index = 0
        nodes = fuse(graph, narrows_last_block=False)
        self._placement = Placement(graph, nodes, self.memory)
        self._tensors = self._placement.tensors
        self._finish = FinishWriter(self.memory, self._tensors, kernels.lanes)
        self._copies: dict[str, dict[Hashable, BufferTensor]] = {}
        self._filters = Counter(
            node.inputs[0]
            for node in nodes
            if isinstance(node.head, WeightedSums) and not packing.is_depthwise(node.head)
        )
        self._filters_to_come = self._filters.copy()

        self.inputs = {
            name: self._import(graph, name) for name in (*graph.inputs, *graph.constants)
        }
        for node, released in zip(nodes, last_uses(nodes, graph.outputs), strict=True):
            self._layer_index = node.layer_index
            self._add_node(node)
            for name in released:
                self._placement.release(name)
        self.outputs = [self._export(graph, name) for name in graph.outputs]

    def _emit(
        self, kind: StepKind, source: BufferTensor, result: BufferTensor, **fields: Any
    ) -> None:
        step = KernelStep(kind, source, result, **fields)
        self.steps.append(divide_work(step, self._kernels, self._threads))
        self.layer_of_step.append(self._layer_index)

    def _import(self, graph: Graph, name: str) -> BufferTensor:
        value = graph.values[name]
        planes = self.memory.planes(value.shape, element_bytes(value))
        pixels = self._placement.new(name, value, tight=planes.channels <= PICTURE_CHANNELS)
        self._emit(StepKind.COPY, planes, pixels)
        return planes

    def _export(self, graph: Graph, name: str) -> BufferTensor:
        value = graph.values[name]
        planes = self.memory.planes(stored_shape(value), element_bytes(value))
        self._emit(StepKind.COPY, self._tensors[name], planes)
        return planes

    def _add_node(self, node: FusedNode) -> None:
        head, source, placement = node.head, self._tensors[node.inputs[0]], self._placement
        routines: dict[type, Callable[..., None]] = {
            NoneType: self._add_stages,
            WeightedSums: self._add_weighted,
            GlobalSum: self._add_total,
            MaxPool: self._add_pool,
            Resample: self._add_resample,
            PadChannels: self._add_zeros,
            Rearrange: self._add_gather,
            LookUp: self._add_look_up,
        }
        if isinstance(head, Concat):
            for part, place in placement.join(node):
                self._emit(StepKind.COPY, part, place)
        elif isinstance(head, Slice):
            placement.view(node.output, channels_of(source, head.start, head.stop - head.start))
        elif (
            head is None
            and source.element_bytes == element_bytes(node.value)
            and not placement.is_part(node.output)
            and changes_nothing(node.steps)
        ):
            placement.view(node.output, source)
        else:
            routines[type(head)](node, head, source, placement.new(node.output, node.value))

    def _add_stages(
        self, node: FusedNode, head: None, source: BufferTensor, result: BufferTensor
    ) -> None:
        finish = self._finish.fields(node.steps, result, TileOp(OpKind.LOAD, source=source))
        self._emit(StepKind.FINISH, source, result, **finish)

    def _add_weighted(
        self, node: FusedNode, head: WeightedSums, source: BufferTensor, result: BufferTensor
    ) -> None:
        add = self._add_depthwise if packing.is_depthwise(head) else self._add_filter
        add(node, head, source, result)

    def _add_total(
        self, node: FusedNode, head: GlobalSum, source: BufferTensor, result: BufferTensor
    ) -> None:
        rows = head.shift, head.multiplier.factor, head.multiplier.shift
        table, finish = self._finish.table(rows, np.int64), self._finish.fields(node.steps, result)
        self._emit(StepKind.TOTAL, source, result, table=table, **finish)

    def _add_pool(
        self, node: FusedNode, layer: MaxPool, source: BufferTensor, result: BufferTensor
    ) -> None:
        fill = 0 if layer.zero_padding else -1 << (8 * source.element_bytes - 1)
        top, left = layer.pads[:2]
        window = {"kernel": tuple(layer.kernel), "strides": tuple(layer.strides)}
        self._emit(StepKind.MAX_POOL, source, result, top=top, left=left, fill=fill, **window)

    def _add_resample(
        self, node: FusedNode, layer: Resample, source: BufferTensor, result: BufferTensor
    ) -> None:
        table = self.memory.constant(np.concatenate([layer.rows, layer.columns]).astype(np.int32))
        self._emit(StepKind.RESAMPLE, source, result, table=table, fill=layer.fill)

    def _add_zeros(
        self, node: FusedNode, layer: PadChannels, source: BufferTensor, result: BufferTensor
    ) -> None:
        first = source.channels - source.channels % CHANNEL_MULTIPLE
        if count := round_up(result.channels, CHANNEL_MULTIPLE) - first:
            target = channels_of(result, first, count)
            self._emit(StepKind.COPY, self._zeros(target), target)
        self._emit(StepKind.COPY, source, channels_of(result, 0, source.channels))

    def _zeros(self, like: BufferTensor) -> BufferTensor:
        zeros = np.zeros(like.channels * like.element_bytes + SLACK_BYTES, np.uint8)
        buffer = self.memory.constant(zeros)
        return like._replace(buffer=buffer, offset=0, row_pitch=0, pixel_pitch=0)

    def _add_gather(
        self, node: FusedNode, layer: Rearrange, source: BufferTensor, result: BufferTensor
    ) -> None:
        indices, first = layer.indices.ravel(), -1
        zero = self._zeros(result._replace(rows=1, columns=1, channels=1))
        for part in (zero, *(self._tensors[name] for name in node.inputs)):
            stop = first + part.channels * part.rows * part.columns
            own = np.flatnonzero((first <= indices) & (indices < stop))
            if len(own):
                pairs = np.stack([_offsets(result, own), _offsets(part, indices[own] - first)], 1)
                table = self.memory.constant(pairs.astype(np.int32))
                self._emit(StepKind.GATHER, part, result, table=table, fill=len(own))
            first = stop

    def _add_look_up(
        self, node: FusedNode, layer: LookUp, source: BufferTensor, result: BufferTensor
    ) -> None:
        more = -len(layer.table) % LOOK_UP_CHANNELS
        sources = self.memory.constant(np.pad(layer.sources, (0, more)).astype(np.int32))
        table = self.memory.constant(np.pad(layer.table, ((0, more), (0, 0))))
        self._emit(StepKind.LOOK_UP, source, result, program=sources, table=table)

    def _add_depthwise(
        self, node: FusedNode, head: WeightedSums, source: BufferTensor, result: BufferTensor
    ) -> None:
        layer = head.layer
        assert isinstance(layer, Conv)
        offset, steps = take_offset(head, node.steps)
        weights, form = packing.pack_depthwise(head, offset, self._kernels)
        self._emit(
            StepKind.DEPTHWISE,
            source,
            result,
            strides=tuple(layer.strides),
            top=layer.pads[0],
            left=layer.pads[1],
            weights=self.memory.constant(weights),
            form=form,
            table=self.memory.constant(np.zeros(source.row_pitch + SLACK_BYTES, np.uint8)),
            **self._finish.fields(steps, result),
        )

    def _add_filter(
        self, node: FusedNode, head: WeightedSums, source: BufferTensor, result: BufferTensor
    ) -> None:
        layer, kernels, memory = head.layer, self._kernels, self.memory
        places = self._placement.places.get(node.inputs[0])
        readers = self._filters[node.inputs[0]]
        reading = packing.choose_reading(head, source.element_bytes, places, kernels, readers)
        if isinstance(layer, Conv):
            kind = StepKind.CONV if head.fits_int32 else StepKind.WIDE_CONV
            pads, strides = layer.pads, tuple(layer.strides)
        else:
            kind = StepKind.DENSE if head.fits_int32 else StepKind.WIDE_DENSE
            pads, strides = (0, 0, 0, 0), (0, 0)
        padded = self._prepared(node.inputs[0], tuple(pads), reading)
        offset, steps = take_offset(head, node.steps)
        table = 0
        if head.narrowed:
            table = memory.constant(packing.narrowing_table(head, kernels.lanes), aligned=True)
        packed = packing.pack_filter(head, padded, places, reading, offset, kernels)
        self._emit(
            kind,
            padded,
            result,
            strides=strides,
            weights=memory.constant(packed.weights),
            program=memory.constant(packed.program),
            units=memory.constant(packed.units),
            table=table,
            form=reading.form,
            separate=head.narrowed and head.shifts[0] < 0,
            reach=packed.reach,
            **self._finish.fields(steps, result),
        )
        self._filters_to_come[node.inputs[0]] -= 1
        if not self._filters_to_come[node.inputs[0]]:
            for copy in self._copies.pop(node.inputs[0]).values():
                if copy is not source:
                    memory.release(copy)

    def _prepared(self, name: str, pads: tuple[int, ...], reading: packing.Reading) -> BufferTensor:
        """A value in the form that a kernel reads. Its readers share a form that they all need."""
        source, copies = self._tensors[name], self._copies.setdefault(name, {})
        key = pads, reading.form, reading.raised_by
        if key not in copies:
            copies[key] = padded = self._pad(source, pads, reading)
            if reading.form == Form.OWN_BYTES:
                copies[key] = self.memory.pixels((padded.channels, padded.rows, padded.columns), 4)
                self._emit(StepKind.SPREAD, padded, copies[key])
                if padded is not source:
                    self.memory.release(padded)
        return copies[key]

    def _pad(
        self, source: BufferTensor, pads: tuple[int, ...], reading: packing.Reading
    ) -> BufferTensor:
        size = reading.element_bytes
        if not any(pads) and not reading.raised_by and size == source.element_bytes:
            return source
        top, left, bottom, right = pads
        whole_vectors = round_up(source.channels, CHANNEL_MULTIPLE)
        stored = min(source.pixel_pitch // source.element_bytes, whole_vectors)
        shape = stored, top + source.rows + bottom, left + source.columns + right
        padded = self.memory.pixels(shape, size, tight=True)
        whole = source._replace(channels=stored)
        self._emit(StepKind.COPY, whole, padded, top=top, left=left, fill=reading.raised_by)
        return padded._replace(channels=source.channels)


def _offsets(tensor: BufferTensor, indices: np.ndarray) -> np.ndarray:
    """Where the elements with these (C, H, W) numbers are, from the tensor's first byte."""
    channel, pixel = np.divmod(indices, tensor.rows * tensor.columns)
    return np.asarray(channel * tensor.channel_pitch + pixel * tensor.pixel_pitch)
