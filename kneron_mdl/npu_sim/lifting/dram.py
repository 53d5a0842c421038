"""Tagged DRAM, where the CPU's tensors meet the NPU's."""

import numpy as np

from kneron_mdl.core.chips import find_chip
from kneron_mdl.npu_sim.decoder import copy_layer
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.lifting.lanes import copy_lanes
from kneron_mdl.npu_sim.lifting.memory import Tags, Window
from kneron_mdl.npu_sim.lifting.nodes import Height, NotLiftable, Runs, TracedTensor
from kneron_mdl.npu_sim.steps import (
    BY_CHANNEL,
    BY_CHANNEL_15,
    BY_COLUMN,
    BY_COLUMN_16,
    ENTRY,
    RGBA,
    DramCopy,
    Packing,
    Shape,
    ceil_div,
)
from kneron_mdl.parser.model import Model, Tensor

_PACKINGS = {
    "4W4C8B": RGBA,
    "16W1C8B": BY_COLUMN,
    "1W16C8B": BY_CHANNEL,
    "8W1C16B": BY_COLUMN_16,
    "1W16C8BHL": BY_CHANNEL_15,
}


class TaggedDram:
    def __init__(self, model: Model, tags: Tags) -> None:
        self._chip = find_chip(model.target)
        self._range = buffer_range(model)
        self._tags = tags
        self._entries = np.zeros(len(self._range) // ENTRY, np.int64)
        # Tensors in layouts that only the CPU uses: each gets one tag for all its entries.
        self._opaque: dict[tuple[int, str, tuple[int, ...]], tuple[int, TracedTensor]] = {}

    def entries_from(self, address: int) -> np.ndarray:
        return self._entries[(address - self._range.start) // ENTRY :]

    def copy(self, step: DramCopy) -> None:
        """Follow a copy of whole entries, or of the same bytes of each entry."""
        sources, start = np.divmod(step.sources - self._range.start, ENTRY)
        targets, to = np.divmod(step.targets - self._range.start, ENTRY)
        entries = self._entries
        if not (start.any() or to.any() or step.length % ENTRY):
            along = np.arange(step.length // ENTRY)
            entries[targets[:, None] + along] = entries[sources[:, None] + along]
            return
        lanes = int(start[0]), int(to[0])
        scattered = np.ptp(start) or np.ptp(to) or len(np.unique(targets)) < len(targets)
        if scattered or max(lanes) + step.length > ENTRY:
            raise NotLiftable("it copies bytes from one column to another")
        entries[targets] = copy_lanes(
            self._tags, entries[targets], entries[sources], *lanes, step.length
        )

    def place(self, tensor: Tensor, name: str, nodes: list[TracedTensor]) -> TracedTensor:
        """Note that the CPU has written a tensor. A layer for what that does joins `nodes`."""
        if not self._is_packed(tensor):
            node = TracedTensor(None, (), 1, 1, Height(1), name=name)
            tag = self._tags.make(
                Packing(1, 1, "opaque"), Window(node.whole, (0, 0), (1, 1)), (1, 1, 1)
            )
            self._span(tensor, tensor.size)[:] = tag.item()
            self._opaque[tensor.address, tensor.layout, tensor.shape] = tag.item(), node
            return node
        packing, (channels, rows, columns), entries = self._grid(tensor)
        node = TracedTensor(None, (), channels, columns, Height(rows), name=name)
        stored = node
        if packing == BY_CHANNEL_15:  # bit 0 is lost
            stored = TracedTensor(
                copy_layer(channels, 15), (node.whole,), channels, columns, node.height
            )
            nodes.append(stored)
        entries[:] = self._tags.make(
            packing, Window(stored.whole, (0, 0), (rows, columns)), entries.shape
        )
        return node

    def fetch(self, tensor: Tensor) -> Runs:
        """What the CPU finds when it reads a tensor."""
        if not self._is_packed(tensor):
            tag, node = self._opaque.get((tensor.address, tensor.layout, tensor.shape), (0, None))
            if node is None or (self._span(tensor, tensor.size) != tag).any():
                raise NotLiftable(f"no knot has written it as {tensor.layout}")
            return node.whole
        packing, shape, entries = self._grid(tensor)
        window = self._tags.window(entries, packing, shape).complete(shape[0])
        if window.origin[0]:
            raise NotLiftable("it takes only the lower rows of a tensor")
        window.close(shape[1])
        return window.runs

    @staticmethod
    def _is_packed(tensor: Tensor) -> bool:
        single = len(tensor.shape) == 4 and tensor.shape[0] == 1
        return single and tensor.layout in _PACKINGS and tensor.address % ENTRY == 0

    def _span(self, tensor: Tensor, size: int) -> np.ndarray:
        check_range(self._range, tensor.address, size, f"the tensor of shape {tensor.shape}")
        return self.entries_from(tensor.address)[: ceil_div(tensor.address % ENTRY + size, ENTRY)]

    def _grid(self, tensor: Tensor) -> tuple[Packing, Shape, np.ndarray]:
        """A view of the tensor's entries as (channel groups, rows, entries in a row)."""
        packing, shape = (
            _PACKINGS[tensor.layout],
            (tensor.shape[1], tensor.shape[2], tensor.shape[3]),
        )
        groups, rows, count = packing.grid(shape)
        alignment = self._chip.rgba_alignment // RGBA.columns if packing == RGBA else 1
        span = self._span(tensor, groups * rows * ceil_div(count, alignment) * alignment * ENTRY)
        if self._chip.rows_first:
            return packing, shape, span.reshape(rows, groups, -1).swapaxes(0, 1)
        return packing, shape, span.reshape(groups, rows, -1)
