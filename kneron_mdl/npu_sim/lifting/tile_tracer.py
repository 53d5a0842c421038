"""Follows steps element by element, for chips whose tiles are not bands of whole rows.

Copies, fills and transposes only move tags; `tile_joiner` makes layers of the rest.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.dram_formats.layouts import SlotMap, place
from kneron_mdl.graph import Conv, Rearrange
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.lifting.element_tags import (
    FIRST_TENSOR,
    PADDING,
    TENSOR_SHIFT,
    UNKNOWN,
    WIDE,
    ZERO,
    Tagged,
    TaggedMemory,
    joined_bytes,
    low_bytes,
    single_bytes,
    tensor_numbers,
)
from kneron_mdl.npu_sim.lifting.grids import Tensors
from kneron_mdl.npu_sim.lifting.nodes import Height, NotLiftable, Runs, TracedTensor
from kneron_mdl.npu_sim.lifting.operands import Scrambled, find_sources
from kneron_mdl.npu_sim.lifting.tile_joiner import Read, Series, TileJoiner
from kneron_mdl.npu_sim.steps import ENTRY, Compute, Gather, Step, Transfer, computations
from kneron_mdl.parser.model import Model, Tensor


class TileTracer:
    """Has the calls of `Tracer`."""

    def __init__(self, model: Model) -> None:
        self._target, self._range = model.target, buffer_range(model)
        nmem_entries = find_chip(model.target).nmem_bytes // ENTRY
        self._memory = TaggedMemory(nmem_entries, len(self._range) // ENTRY)
        self._tensors = Tensors()
        self._joiner = TileJoiner(self._tensors)
        self._series: Series = []
        self._placed: dict[Hashable, tuple[TracedTensor, np.ndarray]] = {}  # by the CPU

    def take_nodes(self) -> list[TracedTensor]:
        """The layers that have begun since the last call."""
        self._joiner.settle()
        nodes, self._tensors.made = self._tensors.made, []
        return nodes

    def follow(self, step: Step) -> None:
        """Do to the tags what the step does to the bytes."""
        memory = self._memory
        if isinstance(step, Transfer):
            self._transfer(step)
        elif isinstance(step, Gather):
            tags = memory.read_bytes(memory.nmem, step.sources())
            memory.write_bytes(memory.nmem, step.targets(), tags)
        elif parts := computations(step):
            self._compute(parts)
        else:
            raise NotLiftable(f"tiles cannot follow a {type(step).__name__} step")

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
            addresses = _planar(self._addresses(tensor, slots), axis)
            number = self._tensors.new(len(addresses))
            tags = self._tensors.whole_tags(number, addresses.shape[1:], slots.layout.split)
            planar = self._tensors.nodes[number]
            if is_plain:
                node, planar.name = planar, name
            else:
                order = _planar(np.arange(addresses.size).reshape(tensor.shape), axis)
                planar.layer, planar.operands = Rearrange("", (), (), order[None]), (node.whole,)
                self._tensors.made.append(planar)
            if slots.layout.split:
                addresses, tags = (
                    np.stack([addresses, addresses + ENTRY]),
                    np.stack([low_bytes(tags), tags]),
                )
            self._entries(tensor)[:] = UNKNOWN
            self._memory.write_bytes(self._memory.dram, addresses, tags)
        self._placed[_identity(tensor)] = node, self._entries(tensor).copy()
        return node

    def fetch(self, tensor: Tensor) -> Runs:
        """What the CPU finds when it reads a tensor."""
        self._joiner.settle()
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
        if first == ZERO or not np.array_equal(
            self._tensors.plane(first), places.reshape(tags.shape[2:])
        ):
            return ()
        return self._tensors.runs(sources)

    def _slots(self, tensor: Tensor) -> SlotMap | None:
        """Where a tensor's elements lie, if it is in a buffer and a layout that the NPU reads."""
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
            self._joiner.fetched.read += step.size
            return
        dram[outside] = nmem[inside]
        number = int(tensor_numbers(self._memory.lanes(dram[outside[:1]])).max())
        if number >= FIRST_TENSOR:
            self._tensors.nodes[number].traffic.written += step.size

    def _compute(self, parts: Sequence[Compute]) -> None:
        reads = [Read(step, self._operands(step)) for step in parts]
        self._joiner.fetched.weights += parts[0].weight_bytes
        self._series = [*(self._series if parts[0].resumes else ()), reads]
        if not parts[0].finishes:
            return
        for step, result in zip(parts, self._joiner.results(self._series), strict=True):
            if step.result:
                self._memory.write(step.result, result)

    def _operands(self, step: Compute) -> tuple[Tagged, ...]:
        _, left, _, right = step.layer.pads if isinstance(step.layer, Conv) else (0, 0, 0, 0)
        operands = []
        for tags, span in map(self._memory.read, step.operands):
            tags = tags[:, step.crop[0], step.crop[1]]
            operands.append(Tagged(_widened(tags, left, right) if left or right else tags, span))
        return tuple(operands)


def _widened(tags: np.ndarray, left: int, right: int) -> np.ndarray:
    """With columns of padding. Rows of padding are among the operand's own entries."""
    wider = np.empty((*tags.shape[:2], left + tags.shape[2] + right), tags.dtype)
    wider.fill(PADDING << TENSOR_SHIFT)
    wider[:, :, left : left + tags.shape[2]] = tags
    return wider


def _planar(elements: np.ndarray, channel_axis: int) -> np.ndarray:
    """As (C, H, W)."""
    moved = np.moveaxis(elements, channel_axis, 0)
    return moved.reshape(len(moved), -1, moved.shape[-1] if moved.ndim > 1 else 1)


def _identity(tensor: Tensor) -> Hashable:
    return tensor.segment, tensor.address, tensor.layout, tensor.shape, tensor.strides


def _lane_axis(slots: SlotMap) -> int:
    """The axis that the NPU most likely takes for the channels."""
    neighbouring = [axis for axis, stride in enumerate(slots.strides) if stride == 1]
    return neighbouring[-1] if neighbouring and slots.layout.channels > 1 else 0
