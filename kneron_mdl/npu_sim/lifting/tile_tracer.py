"""Follows steps element by element, for chips whose tiles are not bands of whole rows.

Tiles belong to one layer if they apply the same weights to the same channels. Copies, fills and
transposes only move tags. What a step reads in an order that no kernel explains becomes a
`Rearrange`, so the graph is right whatever a stream does, and plain if the stream is.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.dram_formats.layouts import SlotMap, place
from kneron_mdl.graph import Conv, FixedFinish, Layer, Pass, Rearrange
from kneron_mdl.graph.shapes import pad, windows
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.lifting.channels import fingerprint, outline, per_channel
from kneron_mdl.npu_sim.lifting.element_tags import (
    CHANNEL_MASK,
    FIRST_TENSOR,
    PADDING,
    POSITION_MASK,
    POSITION_SHIFT,
    TENSOR_SHIFT,
    UNKNOWN,
    WIDE,
    ZERO,
    Tagged,
    TaggedMemory,
    joined_bytes,
    low_bytes,
    padding_as_zeros,
    positions,
    single_bytes,
    tensor_numbers,
)
from kneron_mdl.npu_sim.lifting.grids import Source, Tap, Tensors, TiledLayer, pooled_position
from kneron_mdl.npu_sim.lifting.nodes import Height, NotLiftable, Runs, TracedTensor, Traffic, same
from kneron_mdl.npu_sim.lifting.operands import (
    NOWHERE,
    Scrambled,
    aligned,
    find_kernel,
    find_sources,
)
from kneron_mdl.npu_sim.steps import ENTRY, Compute, Gather, Together, Transfer
from kneron_mdl.parser.model import Model, Tensor


class _Read(NamedTuple):
    """One core's part of one pass, with its operands cropped and padded."""

    step: Compute
    operands: tuple[Tagged, ...]


_Series = list[list[_Read]]  # by pass, then by core


class TileTracer:
    """Has the calls of `Tracer`."""

    def __init__(self, model: Model) -> None:
        self._target, self._range = model.target, buffer_range(model)
        nmem_entries = find_chip(model.target).nmem_bytes // ENTRY
        self._memory = TaggedMemory(nmem_entries, len(self._range) // ENTRY)
        self._tensors = Tensors()
        self._open: dict[Hashable, tuple[int, TiledLayer]] = {}
        self._rearranged: dict[Hashable, np.ndarray] = {}
        self._series: _Series = []
        self._placed: dict[Hashable, tuple[TracedTensor, np.ndarray]] = {}  # by the CPU
        self._fetched = Traffic()  # for the next layer that computes

    def take_nodes(self) -> list[TracedTensor]:
        """The layers that have begun since the last call."""
        self._settle()
        nodes, self._tensors.made = self._tensors.made, []
        return nodes

    def follow(self, step: Transfer | Compute | Together | Gather) -> None:
        """Do to the tags what the step does to the bytes."""
        memory = self._memory
        if isinstance(step, Transfer):
            self._transfer(step)
        elif isinstance(step, Gather):
            tags = memory.read_bytes(memory.nmem, step.sources())
            memory.write_bytes(memory.nmem, step.targets(), tags)
        else:
            self._compute(step.parts if isinstance(step, Together) else (step,))

    def place(self, tensor: Tensor, name: str) -> TracedTensor:
        """Note that the CPU has written a tensor."""
        slots = self._slots(tensor)
        is_plain = len(tensor.shape) == 4 and tensor.shape[0] == 1
        node = TracedTensor(None, (), 1, 1, Height(1), name=name)
        if slots is None:  # only the CPU can read it; one tag stands for all its bytes
            self._entries(tensor)[:] = self._tensors.new(1) << TENSOR_SHIFT | 3 * WIDE
        else:
            # Any other shape gets a layer that makes it (1, C, H, W).
            axis = 1 if is_plain else _lane_axis(slots)
            order = np.moveaxis(np.arange(math.prod(tensor.shape)).reshape(tensor.shape), axis, 0)
            order = order.reshape(len(order), -1, order.shape[-1] if order.ndim > 1 else 1)
            number = self._tensors.new(len(order))
            tags = self._tensors.whole_tags(number, *order.shape[1:], slots.layout.split)
            planar = self._tensors.nodes[number]
            if is_plain:
                node, planar.name = planar, name
            else:
                planar.layer, planar.operands = Rearrange("", (), (), order[None]), (node.whole,)
                self._tensors.made.append(planar)
            addresses = self._addresses(tensor, slots).ravel()[order]
            if slots.layout.split:
                addresses, tags = np.stack([addresses, addresses + ENTRY]), np.stack([low_bytes(tags), tags])
            self._entries(tensor)[:] = UNKNOWN
            self._memory.write_bytes(self._memory.dram, addresses, tags)
        self._placed[_identity(tensor)] = node, self._entries(tensor).copy()
        return node

    def fetch(self, tensor: Tensor) -> Runs:
        """What the CPU finds when it reads a tensor."""
        self._settle()
        node, entries = self._placed.get(_identity(tensor), (None, np.zeros(0)))
        if node and np.array_equal(entries, self._entries(tensor)):
            return node.whole
        if (slots := self._slots(tensor)) is None:
            raise NotLiftable(f"no knot has written it as {tensor.layout}")
        memory, addresses = self._memory, self._addresses(tensor, slots)
        tags = memory.read_bytes(memory.dram, addresses)
        if slots.layout.split:
            tags = joined_bytes(tags, memory.read_bytes(memory.dram, addresses + ENTRY))
        else:
            tags = single_bytes(tags)
        if runs := self._as_whole_tensors(tags):
            return runs
        self._tensors.made.append(TracedTensor(*self._tensors.rearranging(tags), 1, 1, Height(1)))
        return self._tensors.made[-1].whole

    def _as_whole_tensors(self, tags: np.ndarray) -> Runs:
        """The channels that (1, C, H, W) tags are, in their own order; none if they are not."""
        if tags.ndim != 4 or len(tags) > 1:
            return ()
        by_channel = Tagged(tags.reshape(tags.shape[1], -1), 1)
        try:
            sources, places = find_sources(by_channel, np.ones(tags.shape[1], bool))
            self._tensors.common_grid(sources)
        except (Scrambled, NotLiftable):
            return ()
        first = sources[0].number
        if first == ZERO or not np.array_equal(self._tensors.plane(first), places.reshape(tags.shape[2:])):
            return ()
        return self._tensors.runs(sources)

    def _settle(self) -> None:
        self._tensors.settle()
        self._open.clear()

    def _slots(self, tensor: Tensor) -> SlotMap | None:
        """Where a tensor's elements lie, if it is in the NPU's buffers and in a layout of the NPU."""
        slots = place(tensor, self._target)
        is_readable = slots.layout.split or slots.layout.slot_bytes == 1
        return slots if is_readable and not tensor.is_outside_dram else None

    def _entries(self, tensor: Tensor) -> np.ndarray:
        if tensor.is_outside_dram:
            return self._memory.dram[:0]
        check_range(self._range, tensor.address, tensor.size, f"the tensor of shape {tensor.shape}")
        if tensor.address % ENTRY:
            raise NotLiftable("a tensor does not start on a multiple of 16 bytes")
        first = (tensor.address - self._range.start) // ENTRY
        return self._memory.dram[first : first - (-tensor.size // ENTRY)]

    def _addresses(self, tensor: Tensor, slots: SlotMap) -> np.ndarray:
        """For each element, the place in `dram` of its byte, or of its low byte."""
        self._entries(tensor)  # checks the range
        slot = np.zeros((), np.int64)
        for axis, index in enumerate(np.indices(tensor.shape, sparse=True)):
            group, lane = np.divmod(index, slots.layout.channels)
            grouped = group * slots.group_stride + lane
            slot = slot + (grouped if axis == slots.group_axis else index * slots.strides[axis])
        if slots.layout.split:
            slot += slot // ENTRY * ENTRY
        return slot + tensor.address - self._range.start

    def _transfer(self, step: Transfer) -> None:
        outside, inside = step.entries()
        nmem, dram = self._memory.nmem, self._memory.dram
        outside = outside + (step.address - self._range.start) // ENTRY
        if not step.to_dram:
            nmem[inside] = dram[outside]
            self._fetched.read += step.size
            return
        dram[outside] = nmem[inside]
        number = int(tensor_numbers(self._memory.lanes(dram[outside[:1]])).max())
        if number >= FIRST_TENSOR:
            self._tensors.nodes[number].traffic.written += step.size

    def _compute(self, parts: Sequence[Compute]) -> None:
        reads = [_Read(step, tuple(self._operand(step, p) for p in range(len(step.operands)))) for step in parts]
        self._fetched.weights += parts[0].weight_bytes
        self._series = [*(self._series if parts[0].resumes else ()), reads]
        if not parts[0].finishes:
            return
        if _only_copies(parts[0]) and not parts[0].pool:
            copied = (read.operands[0] for read in reads)
            results = [Tagged(padding_as_zeros(tags), span) for tags, span in copied]
        else:
            try:
                results = self._under_kernel(self._series)
            except Scrambled:
                results = self._scrambled(self._series)
        for step, result in zip(parts, results, strict=True):
            if step.result:
                self._memory.write(step.result, result)

    def _operand(self, step: Compute, index: int) -> Tagged:
        tags, span = self._memory.read(step.operands[index])
        tags = tags[:, step.crop[0], step.crop[1]]
        if isinstance(step.layer, Conv) and any(step.layer.pads):
            tags = pad(tags, step.layer.pads, PADDING << TENSOR_SHIFT)
        return Tagged(tags, span)

    def _under_kernel(self, series: _Series) -> list[Tagged]:
        """The results of a series whose operands are channels of whole tensors."""
        last, passes = series[-1][0].step, _passes(series)
        reads = [read for cores in series for read in cores]
        found = [
            find_sources(_flattened([read.operands[index] for read in reads]), _weighted(series))
            for index in range(len(last.operands))
        ]
        places = found[0][1]
        if not isinstance(passes[-1], Conv) and min(own.min() for _, own in found) == NOWHERE:
            raise Scrambled
        operands = (found[0][0], *(aligned(sources, own, places) for sources, own in found[1:]))
        under = _windows(reads, places, last)
        sizes = [window.shape[:2] for window in under[: len(series[0])]]
        by_pass = np.concatenate([w.reshape(-1, *w.shape[2:]) for w in under])
        by_tap = np.moveaxis(by_pass.reshape(len(series), -1, *by_pass.shape[1:]), 1, -1)
        is_used = (by_tap != NOWHERE).any(axis=-1)
        if isinstance(passes[-1], Conv):
            has_weight = np.stack([p.weights.any(axis=(0, 1)) for p in passes if isinstance(p, Conv)])
            is_used &= has_weight if (is_used & has_weight).any() else True
        read_at = by_tap[is_used]
        offsets, places = find_kernel(read_at)
        taps = tuple(Tap(*at, by) for at, by in zip(np.argwhere(is_used).tolist(), offsets, strict=True))
        channels = len(last.finish.bias)
        number, tiled = self._layer(passes, operands, taps, channels)
        tiled.computed.append(places)
        if len(padding := (places + np.array(offsets)[:, None])[read_at == NOWHERE]):
            tiled.padding.append(padding)
        if last.finish.pools:
            places, sizes = pooled_position(), [(1, 1)]
        span = 1 if channels % ENTRY else ENTRY
        tags = _stem(number, last) + np.arange(0, channels, span)[:, None] + (places << POSITION_SHIFT)
        return [Tagged(part, span) for part in _split(tags, sizes)]

    def _layer(
        self,
        passes: Sequence[Layer],
        operands: tuple[tuple[Source, ...], ...],
        taps: tuple[Tap, ...],
        channels: int,
    ) -> tuple[int, TiledLayer]:
        """The layer that a tile belongs to, and the number of its result."""
        key = (tuple(map(fingerprint, passes)), operands, taps)
        if key not in self._open:
            tiled = TiledLayer(passes, operands, taps)
            self._open[key] = self._tensors.new(channels, tiled), tiled
        traffic = self._tensors.nodes[self._open[key][0]].traffic
        traffic.read += self._fetched.read
        traffic.weights += self._fetched.weights
        self._fetched = Traffic()
        return self._open[key]

    def _scrambled(self, series: _Series) -> list[Tagged]:
        """The results of a step whose operands are elements in some other order."""
        if len(series) > 1:
            raise NotLiftable("the passes of one layer do not read one tensor under one kernel")
        if results := self._before_the_scrambling(series[0]):
            return results
        results, weighted = [], _weighted(series)[:, None, None]
        for step, operands in series[0]:
            own = []
            for operand in operands:
                tags = operand.by_channel()
                is_stale = ~weighted & (tensor_numbers(tags) == UNKNOWN)
                own.append(Tagged(self._rearrange(np.where(is_stale, ZERO << TENSOR_SHIFT, tags)), 1))
            results += self._under_kernel([[_Read(step, tuple(own))]])
        return results

    def _rearrange(self, tags: np.ndarray) -> np.ndarray:
        """The tags of a new tensor that holds these elements."""
        key = (tags.shape, tags.tobytes())
        if key not in self._rearranged:
            number, is_wide = self._tensors.new(len(tags), tags[None]), bool((tags & WIDE).any())
            self._rearranged[key] = self._tensors.whole_tags(number, *tags.shape[1:], is_wide)
        return self._rearranged[key]

    def _before_the_scrambling(self, reads: Sequence[_Read]) -> list[Tagged] | None:
        """Apply a scaling to the tensors that its elements come from, if it treats each of their
        channels in one way. Only the model's outputs then need rearranging."""
        step = reads[0].step
        layer = _passes([list(reads)])[0]
        is_scaling = isinstance(layer, Conv) and layer.is_depthwise and layer.kernel == (1, 1)
        if not (is_scaling or isinstance(layer, Pass)) or step.finish.pools:
            return None
        kept = [read.operands[0].by_channel()[:, step.keep[0], step.keep[1]] for read in reads]
        tags = np.concatenate([each.reshape(len(each), -1) for each in kept], axis=1)
        numbers = tensor_numbers(tags)
        if np.isin(numbers, (ZERO, PADDING)).any():
            return None
        rows = np.broadcast_to(np.arange(len(tags))[:, None], tags.shape)
        is_data = numbers != UNKNOWN  # the rest stays unknown
        channel_tags, first, which = np.unique(
            tags[is_data] & ~POSITION_MASK, return_index=True, return_inverse=True
        )
        like = rows[is_data][first]  # for each channel read, one that it is read as
        if not same(_picked(layer, like[which]), _picked(layer, rows[is_data])):
            return None
        made = np.zeros(len(channel_tags), np.int64)
        for source in np.unique(tensor_numbers(channel_tags)).tolist():
            is_own = tensor_numbers(channel_tags) == source
            picked = np.split(
                channels := channel_tags[is_own] & CHANNEL_MASK,
                np.flatnonzero(np.diff(channels) != 1) + 1,
            )
            sources = tuple(Source(source, int(run[0]), int(run[-1]) + 1) for run in picked)
            own = [_picked(layer, like[is_own])]
            number, tiled = self._layer(own, (sources,), (Tap(0, 0, 0, 0),), len(channels))
            tiled.computed.append(positions(tags[numbers == source]))
            made[is_own] = _stem(number, step) + np.arange(len(channels))
        tags[is_data] = made[which] | tags[is_data] & POSITION_MASK
        return [Tagged(part, 1) for part in _split(tags, [each.shape[1:] for each in kept])]


def _identity(tensor: Tensor) -> Hashable:
    return tensor.segment, tensor.address, tensor.layout, tensor.shape, tensor.strides


def _lane_axis(slots: SlotMap) -> int:
    """The axis that the NPU most likely takes for the channels."""
    neighbouring = [axis for axis, stride in enumerate(slots.strides) if stride == 1]
    return neighbouring[-1] if neighbouring and slots.layout.channels > 1 else 0


def _only_copies(step: Compute) -> bool:
    bits = 16 if step.operands[0].packing.dtype == "int16" else 8
    neutral = replace(FixedFinish.neutral(len(step.finish.bias)), bits=bits)
    return isinstance(step.layer, Pass) and same(step.finish, neutral)


def _passes(series: _Series) -> list[Layer]:
    """The layer of each pass, without the padding of its tile."""
    steps = [cores[0].step for cores in series]
    last = steps[-1]
    if last.pool:
        if not _only_copies(last):
            raise NotLiftable("one command both computes and pools")
        return [last.pool]
    layers = [step.layer for step in steps]
    for cores, layer in zip(series[:-1], layers, strict=False):
        if (
            not isinstance(layer, Conv)
            or [read.step.core for read in cores] != [read.step.core for read in series[-1]]
            or outline(replace(layer, pads=(0,) * 4, finish=last.finish))
            != outline(replace(last.layer, pads=(0,) * 4) if isinstance(last.layer, Conv) else None)
            or not np.array_equal(cores[0].step.finish.sum_shift, last.finish.sum_shift)
        ):
            raise NotLiftable("the passes of one layer differ in their kind, cores or shift")
    return [replace(x, pads=(0, 0, 0, 0)) if isinstance(x, Conv) else x for x in layers]


def _weighted(series: _Series) -> np.ndarray:
    """For each input channel, whether it affects the result."""
    weighted = np.zeros(series[0][0].step.operands[0].shape[0], bool)
    for (step, _), *_ in series:
        if not isinstance(step.layer, Conv):
            return ~np.zeros_like(weighted)
        weighted |= step.layer.weights.any(axis=(int(step.layer.is_depthwise), 2, 3))
    return weighted


def _flattened(operands: Sequence[Tagged]) -> Tagged:
    """The places of all these tiles in one row for each channel."""
    span = min(operand.span for operand in operands)
    tiles = (each.tags if each.span == span else each.by_channel() for each in operands)
    return Tagged(np.concatenate([tags.reshape(len(tags), -1) for tags in tiles], axis=1), span)


def _split(tags: np.ndarray, sizes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """The opposite of `_flattened`, for tiles of these rows and columns."""
    parts = np.split(tags, np.cumsum([math.prod(size) for size in sizes[:-1]], dtype=int), axis=-1)
    return [part.reshape(*tags.shape[:-1], *size) for part, size in zip(parts, sizes, strict=True)]


def _windows(reads: Sequence[_Read], places: np.ndarray, last: Compute) -> list[np.ndarray]:
    """For each read, the positions under the kernel: (rows, columns, kernel rows, columns)."""
    mover = last.pool or last.layer
    kernel, strides = getattr(mover, "kernel", (1, 1)), getattr(mover, "strides", (1, 1))
    planes = _split(places, [read.operands[0].tags.shape[1:] for read in reads])
    return [windows(plane, kernel, strides)[last.keep] for plane in planes]


def _stem(number: int, step: Compute) -> int:
    """What the tags of a step's results have in common."""
    return number << TENSOR_SHIFT | WIDE * (step.finish.dtype == "int16")


def _picked(layer: Layer, channels: np.ndarray) -> Layer:
    """A layer that treats channels one by one, for these of its channels."""
    picked: Layer = per_channel([layer], lambda arrays: arrays[0][channels])
    return replace(picked, groups=len(channels)) if isinstance(picked, Conv) else picked
