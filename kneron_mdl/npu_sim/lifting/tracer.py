"""Follows a stream's steps on tagged memory, and joins bands of rows into whole layers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.core.chips import find_chip
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, MaxPool, Pass, Rearrange, Resample
from kneron_mdl.graph.shapes import window_count
from kneron_mdl.npu_sim.decoder import copy_layer
from kneron_mdl.npu_sim.lifting.channels import first_channels, outline, per_channel
from kneron_mdl.npu_sim.lifting.dram import TaggedDram
from kneron_mdl.npu_sim.lifting.kernels import (
    Sweep,
    check_edges,
    end_padding,
    join_passes,
    without_filling,
)
from kneron_mdl.npu_sim.lifting.lanes import copy_lanes
from kneron_mdl.npu_sim.lifting.memory import PLACE_BITS, Tags, Window
from kneron_mdl.npu_sim.lifting.nodes import (
    Height,
    NotLiftable,
    Runs,
    TracedTensor,
    Traffic,
    channel_count,
    cut,
    join,
    same,
)
from kneron_mdl.npu_sim.lifting.resampling import Resampler, constant_result
from kneron_mdl.npu_sim.steps import (
    BY_CHANNEL,
    ENTRY,
    Compute,
    DramCopy,
    NmemTensor,
    Packing,
    Step,
    Transfer,
    as_conv,
    ceil_div,
)
from kneron_mdl.parser.model import Model, Tensor


class _Chunk(NamedTuple):
    """Some output channels of a convolution, for one band."""

    step: Compute
    layer: Conv
    sweeps: list[Sweep]
    window: Window

    def fits(self, other: "_Chunk") -> bool:
        return (
            (self.window.runs, self.sweeps) == (other.window.runs, other.sweeps)
            and self.layer.groups == 1
            and outline(self.layer) == outline(other.layer)
            and same(self.step.pool, other.step.pool)
            and outline(self.step.activation) == outline(other.step.activation)
        )


class Tracer:
    """With `shifts_apart`, a band only continues a 1x1 kernel that shifts rows where that ended.

    Otherwise two shifted copies of a tensor look like overlapping bands of one taller copy.
    """

    def __init__(self, model: Model, shifts_apart: bool = False) -> None:
        self._shifts_apart = shifts_apart
        self._nodes: list[TracedTensor] = []
        self._tags = Tags()
        self.dram = TaggedDram(model, self._tags)
        self._resampler = Resampler(self._tags, self._nodes)
        self._nmem = np.zeros(find_chip(model.target).nmem_bytes // ENTRY, np.int64)
        self._readers: dict[tuple[Runs, ...], list[TracedTensor]] = {}
        self._passes: list[tuple[Compute, Conv, Window]] = []
        self._chunks: list[_Chunk] = []
        self._held_entries = np.zeros(len(self._nmem), bool)  # what those chunks will store to
        self._marked = 0  # how many of them it covers so far
        self._windows: dict[NmemTensor, Window] = {}  # as read since the last write
        self._fetched = Traffic()  # for the next layer that computes

    def take_nodes(self) -> list[TracedTensor]:
        """The layers that have begun since the last call."""
        self.flush()
        nodes = self._nodes.copy()
        self._nodes.clear()
        return nodes

    def place(self, tensor: Tensor, name: str) -> TracedTensor:
        """Note that the CPU has written a tensor."""
        return self.dram.place(tensor, name, self._nodes)

    def fetch(self, tensor: Tensor) -> Runs:
        """What the CPU finds when it reads a tensor."""
        self.flush()
        return self.dram.fetch(tensor)

    def follow(self, step: Step) -> None:
        if isinstance(step, Transfer):
            self._transfer(step)
        elif isinstance(step, DramCopy):
            self.dram.copy(step)
        elif isinstance(step, Compute):
            self._compute(step)
        else:
            raise NotLiftable(f"bands cannot follow a {type(step).__name__} step")

    def _transfer(self, step: Transfer) -> None:
        self.flush()
        outside, inside = step.entries()
        dram = self.dram.entries_from(step.address)
        if step.to_dram:
            dram[outside] = self._nmem[inside]
            for run in self._tags.source_of(int(dram[0])).runs[:1]:
                run.node.traffic.written += step.size
        else:
            self._windows.clear()
            self._nmem[inside] = dram[outside]
            self._fetched.read += step.size

    def _compute(self, step: Compute) -> None:
        if not step.resumes and not self._continues_chunks(step):
            self.flush()
        self._fetched.weights += step.weight_bytes
        self._fetched.steps.append(step)
        if isinstance(step.layer, Dense):
            self._store([step], self._dense(step, step.layer))
        elif isinstance(step.layer, Conv) or self._changes_size(step):
            self._convolve(step, step.layer if isinstance(step.layer, Conv) else _as_conv(step))
        else:
            self._store([step], self._pointwise(step, step.layer))

    def _convolve(self, step: Compute, layer: Conv) -> None:
        if self._chunks and not self._rereads(step) and self._reads_held_result(step.operands[0]):
            self.flush()
        try:
            window = self._flattened(step, layer) or self._read(step.operands[0], step.resample)
        except NotLiftable:
            if not self._fill(step):
                raise
            return
        if layer.groups > 1:  # groups of unknown channels give unknown ones
            known = channel_count(window.runs) // layer.weights.shape[1]
            if 0 < known < layer.groups:
                layer = first_channels(layer, known * len(layer.weights) // layer.groups)
                window = window._replace(runs=cut(window.runs, 0, known * layer.weights.shape[1]))
        self._passes = [*(self._passes if step.resumes else ()), (step, layer, window)]
        if not step.finishes:
            return
        chunk = _Chunk(step, *join_passes(self._passes), window)
        if self._chunks and not (self._continues_chunks(step) and chunk.fits(self._chunks[-1])):
            self.flush()
        self._chunks.append(chunk)

    def _fill(self, step: Compute) -> bool:
        """Follow a step whose result is one constant, whatever it reads. False for any other."""
        value, result = constant_result(step.layer), step.result
        if value is None or step.resumes or step.pool or step.activation or not result:
            return False
        self.flush()
        self._windows.clear()
        whole = not (result.first_lane or result.shape[0] % result.packing.channels)
        self._nmem[result.entries()] = self._tags.filled(result.packing, value) if whole else 0
        return True

    def _rereads(self, step: Compute) -> bool:
        """Whether a step is a further pass over what the one before it read."""
        return step.resumes and [own.operands for own, *_ in self._passes[-1:]] == [step.operands]

    def _reads_held_result(self, place: NmemTensor) -> bool:
        for chunk in self._chunks[self._marked :]:
            if chunk.step.result:
                self._held_entries[chunk.step.result.entries()] = True
        self._marked = len(self._chunks)
        return bool(self._held_entries[place.entries()].any())

    def _continues_chunks(self, step: Compute) -> bool:
        """Whether a step has the channels that follow those of the chunks held back."""
        if not self._chunks or not isinstance(step.layer, Conv):
            return False
        last = self._chunks[-1]
        return step.first_channel == last.step.first_channel + len(last.layer.weights)

    def flush(self) -> None:
        """Join the chunks held back. Bands of one layer need not be cut into the same chunks."""
        chunks, self._chunks = self._chunks, []
        if chunks:
            if self._marked:
                self._held_entries[:], self._marked = False, 0
            layers = [chunk.layer for chunk in chunks]
            layer = per_channel(layers, np.concatenate) if layers[1:] else layers[0]
            window = self._swept(without_filling(layer), chunks[0].sweeps, chunks[0].window)
            self._store([chunk.step for chunk in chunks], window)

    def _store(self, steps: Sequence[Compute], window: Window) -> None:
        if steps[0].activation:
            activation = per_channel([step.activation for step in steps], np.concatenate)
            window = self._applied(activation, [window])
        if steps[0].pool:
            window = self._pooled(steps[0].pool, window)
        for step in steps:
            start = step.first_channel - steps[0].first_channel
            if step.result:
                runs = cut(window.runs, start, start + step.result.shape[0])
                self._write(step.result, window._replace(runs=runs))

    def _read(self, place: NmemTensor, resample: Resample | None = None) -> Window:
        if resample:
            tags = self._nmem[place.entries()]
            fill, span = self._tags.filled(place.packing, resample.fill), place.packing.span
            planes = np.moveaxis(tags.reshape(*tags.shape[:2], -1, span), 3, 0)
            moved = np.moveaxis(replace(resample, fill=fill).evaluate([planes]), 0, 3)
            shape = (place.shape[0], len(resample.rows), len(resample.columns))
            return self._window(moved.reshape(*moved.shape[:2], -1), place._replace(shape=shape))
        if (window := self._windows.get(place)) is None:
            window = self._windows[place] = self._window(self._nmem[place.entries()], place)
        return window

    def _window(self, tags: np.ndarray, place: NmemTensor) -> Window:
        lane, (channels, *size) = place.first_lane, place.shape
        view = place.packing, (lane + channels, size[0], size[1])
        try:
            window = self._tags.window(tags, *view, place.steps)
            is_whole = ceil_div(channel_count(window.runs), place.packing.channels) == len(tags)
        except NotLiftable:
            is_whole = False
        if not is_whole:
            window = self._tags.window(
                self._resampler.regular(tags, place.packing), *view, place.steps
            )
        if channel_count(window.runs) <= lane:
            raise NotLiftable("its result depends on padding channels or on stale memory")
        return window._replace(runs=cut(window.runs, lane, lane + channels)) if lane else window

    def _write(self, place: NmemTensor, window: Window) -> None:
        self._windows.clear()
        entries, lane = place.entries(), place.first_lane
        if not window.runs:
            self._nmem[entries] = 0
        elif place.packing == BY_CHANNEL and place.shape[0] == 1:  # these come in any order
            tags = self._tags.make(BY_CHANNEL, window, entries.shape)
            self._nmem[entries] = copy_lanes(self._tags, self._nmem[entries], tags, 0, lane, 1)
        else:
            if lane:
                window = self._after_earlier_lanes(place, window)
            self._nmem[entries] = self._tags.make(place.packing, window, entries.shape)

    def _after_earlier_lanes(self, place: NmemTensor, window: Window) -> Window:
        shape = (place.first_lane, *place.shape[1:])
        before = self._tags.window(self._nmem[place.entries()[:1]], place.packing, shape)
        if channel_count(before.runs) < place.first_lane or before.origin != window.origin:
            raise NotLiftable("it fills the channels of an entry out of order")
        if before.width != window.width:
            raise NotLiftable("it stores tensors of two widths in the same entries")
        return window._replace(runs=join(before.runs + window.runs))

    @staticmethod
    def _changes_size(step: Compute) -> bool:
        """Whether a step without a kernel drops rows or columns, or adds padding."""
        (_, rows, columns), crop, keep = step.operands[0].shape, step.crop, step.keep
        left = len(range(rows)[crop[0]][keep[0]]), len(range(columns)[crop[1]][keep[1]])
        return left != (rows, columns) or step.operands[0].steps != (1, 1)

    def _add(self, node: TracedTensor) -> TracedTensor:
        for runs in node.operands:
            for run in runs[1:]:
                runs[0].node.height.share(run.node.height)
        self._readers.setdefault(node.operands, []).append(node)
        self._nodes.append(node)
        return node

    def _band(self, node: TracedTensor, row: int, rows: int) -> Window:
        node.height.extend_to(row + rows)
        node.traffic.add(self._fetched)
        self._fetched = Traffic()
        return Window(node.whole, (row, 0), (rows, node.width))

    def _swept(self, layer: Conv | MaxPool, sweeps: Sequence[Sweep], window: Window) -> Window:
        """The band that a moving kernel makes; the first band seen is taken to be the top one."""
        rows, columns = sweeps
        if isinstance(layer, Conv):
            channels, kernel_columns = layer.weights.shape[::3]
        else:
            channels, kernel_columns = channel_count(window.runs), layer.kernel[1]
        right = end_padding(window.width, kernel_columns, columns)
        placed = replace(layer, pads=(-rows.start, -columns.start, 0, right))
        operands = (window.runs,)
        if isinstance(layer, Conv) and layer.finish.pools:
            node = TracedTensor(placed, operands, channels, 1, Height(1), rows.count)
            return self._band(self._add(node), 0, 1)
        fitting = []
        for node in self._readers.get(operands, ()):
            if isinstance(node.layer, Conv | MaxPool):
                row, phase = divmod(rows.start + node.layer.pads[0], rows.stride)
                pads = (node.layer.pads[0], *placed.pads[1:])
                is_shift = self._shifts_apart and pads[0] and layer.kernel == (1, 1)
                if is_shift and (row != node.height.seen or not window.origin[0]):
                    continue
                if row >= 0 and not phase and same(node.layer, replace(placed, pads=pads)):
                    fitting.append((node, row))
        if fitting:  # layers that differ only in their top padding: the one that the band continues
            going_on = ((n, row) for n, row in fitting if row <= n.height.seen < row + rows.count)
            return self._band(*next(going_on, fitting[0]), rows.count)
        node = TracedTensor(placed, operands, channels, columns.count, Height())
        return self._band(self._add(node), 0, rows.count)

    def _pooled(self, pool: MaxPool, window: Window) -> Window:
        sweeps = []
        for axis, (origin, size) in enumerate(zip(window.origin, window.size, strict=True)):
            kernel, stride, before = pool.kernel[axis], pool.strides[axis], pool.pads[axis]
            count = window_count(size, kernel, stride, before, pool.pads[axis + 2])
            sweeps.append(Sweep(origin - before, stride, count))
            check_edges(window, axis, sweeps[-1], range(kernel), range(origin, origin + size))
        return self._swept(pool, sweeps, window)

    def _pointwise(self, step: Compute, layer: Add | Pass) -> Window:
        windows = [self._read(place, step.resample) for place in step.operands]
        if isinstance(layer, Pass) and _only_copies(layer, step.operands[0].packing):
            return windows[0].complete(1)
        return self._applied(layer, windows)

    def _applied(self, layer: Add | Pass, windows: Sequence[Window]) -> Window:
        """The band that a layer makes element by element, as far as its channels are known."""
        channels = min(channel_count(own.complete(1).runs) for own in windows)
        if channels < len(_fixed(layer).bias):
            layer = first_channels(layer, channels)
            windows = [own._replace(runs=cut(own.runs, 0, channels)) for own in windows]
        window = windows[0]
        if window.origin != windows[-1].origin:
            raise NotLiftable("it adds different rows of two tensors")
        operands = tuple(own.runs for own in windows)
        height = window.runs[0].node.height
        height.share(windows[-1].runs[0].node.height)
        if layer.finish.pools:
            if window.origin[0]:
                raise NotLiftable("it adds up only the lower rows of a tensor")
            height.close(window.size[0])
            node = TracedTensor(layer, operands, channels, 1, Height(1))
            return self._band(self._add(node), 0, 1)
        earlier = (n for n in self._readers.get(operands, ()) if same(n.layer, layer))
        node = next(earlier, None) or self._add(
            TracedTensor(layer, operands, channels, window.width, height)
        )
        return self._band(node, window.origin[0], window.size[0])

    def _elements(self, place: NmemTensor, weighted: np.ndarray) -> tuple[Runs, np.ndarray]:
        """The tensor that some entries come from, and each byte's place in it, or -1."""
        runs, (c, y, x) = self._tags.elements(self._nmem[place.entries()].ravel(), weighted)
        if not runs or weighted[c < 0].any() or c.max() < 0:
            raise NotLiftable("its result depends on padding channels or on stale memory")
        runs = cut(runs, 0, int(c.max()) + 1)
        rows, width = runs[0].node.height.seen, runs[0].node.width
        for run in runs:
            run.node.height.close(rows)
        if any(run.node.width != width for run in runs):
            raise NotLiftable("a dense layer reads tensors of two sizes")
        return runs, np.where(c < 0, -1, (c * rows + y) * width + x)

    def _flattened(self, step: Compute, layer: Conv) -> Window | None:
        """For a 1x1 kernel that takes the pixels of a tensor for more channels of one pixel."""
        place = step.operands[0]
        if (place.packing, place.shape[1:], layer.groups) != (BY_CHANNEL, (1, 1), 1):
            return None
        weighted = np.zeros(ceil_div(place.shape[0], ENTRY) * ENTRY, bool)
        weighted[: place.shape[0]] = layer.weights.any(axis=(0, 2, 3))
        tags = self._nmem[place.entries()].ravel()[weighted.reshape(-1, ENTRY).any(axis=1)]
        if len(np.unique(tags % (1 << PLACE_BITS))) < 2:
            return None
        runs, places = self._elements(place, weighted)
        flatten = Rearrange("", (), (), places[: place.shape[0]].reshape(1, -1, 1, 1))
        earlier = (n for n in self._readers.get((runs,), ()) if same(n.layer, flatten))
        node = next(earlier, None) or self._add(
            TracedTensor(flatten, (runs,), place.shape[0], 1, Height(1))
        )
        return Window(node.whole, (0, 0), (1, 1))

    def _dense(self, step: Compute, layer: Dense) -> Window:
        runs, places = self._elements(step.operands[0], np.asarray(layer.weights.any(axis=0)))
        known = places >= 0
        flat, rows, width = places[known], runs[0].node.height.seen, runs[0].node.width
        if layer.parts is None or np.bincount(flat).max() > 1:
            raise NotLiftable("a dense layer reads an element twice")
        size = channel_count(runs) * rows * width
        if np.array_equal(flat, np.arange(size)) and known[:size].all():
            weights, parts = layer.weights[:, :size], layer.parts[:size]
        else:
            weights, parts = np.zeros((len(layer.weights), size), np.int8), np.zeros(size, np.int32)
            weights[:, flat], parts[flat] = layer.weights[:, known], layer.parts[known]
        whole = replace(layer, weights=weights, parts=parts)
        node = TracedTensor(whole, (runs,), len(weights), 1, Height(1))
        return self._band(self._add(node), 0, 1)


def _fixed(layer: Add | Pass) -> FixedFinish:
    assert isinstance(layer.finish, FixedFinish)
    return layer.finish


def _only_copies(layer: Pass, packing: Packing) -> bool:
    channels = len(_fixed(layer).bias)
    lossless = (8,) if packing.dtype == "int8" else (15, 16) if packing.span == 2 else (16,)
    bits = _fixed(layer).bits
    return bits in lossless and same(layer, copy_layer(channels, bits))


def _as_conv(step: Compute) -> Conv:
    if isinstance(step.layer, Add):
        raise NotLiftable("it drops rows or columns of a sum")
    return as_conv(step.finish, step.operands[0].packing.dtype)
