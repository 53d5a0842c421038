"""Placing in the work buffer the tensors that pass through DRAM."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kneron_mdl.compiler.codegen.ops import KNOT, Tensor
from kneron_mdl.compiler.codegen.tiling import Chain, tallest


@dataclass
class Buffer:
    """It is in use from moment `first` to moment `last`; a stage loads and then stores."""

    size: int
    first: int
    last: int
    one_band: bool = False  # every band of its chain uses it anew, from its start
    offset: int = 0


@dataclass(frozen=True)
class WorkBuffer:
    buffers: dict[Tensor, Buffer]
    size: int


# No one order packs best, and trying several is cheap.
_ORDERS: tuple[Callable[[Buffer], float], ...] = (
    lambda buffer: -buffer.size,
    lambda buffer: -buffer.size * (buffer.last - buffer.first + 1),
    lambda buffer: buffer.first,
    lambda buffer: -buffer.last,
)


def plan_work_buffer(chains: Sequence[Chain]) -> WorkBuffer:
    buffers = _lifetimes(chains)
    orders = [sorted(buffers.values(), key=key) for key in _ORDERS]
    return WorkBuffer(buffers, _place(min(orders, key=_place)))


def _lifetimes(chains: Sequence[Chain]) -> dict[Tensor, Buffer]:
    buffers: dict[Tensor, Buffer] = {}
    now = 0
    for chain in chains:
        # The bands of a chain take turns, and a knot reads while it writes: all is in use at once.
        together = len(chain[0].output_rows) > 1 or chain[0].op.mode == KNOT
        reads = Counter(tensor for stage in chain for tensor in stage.op.inputs)
        for stage in chain:
            for tensor, loaded in zip(stage.op.inputs, stage.loads, strict=True):
                if loaded and not tensor.owner.is_edge:
                    buffers[tensor.owner].last = now
            now += not together
            result = stage.op.output
            if stage.stores and not result.pinned and reads[result] == result.readers:
                size = tallest(stage.output_rows) * result.row_bytes
                buffers[result] = Buffer(size, now, now, one_band=True)
            elif stage.stores and not result.is_edge:
                buffers[result] = Buffer(result.size, now, now)
            for whole, _ in result.sinks:
                if not whole.is_edge:
                    buffers.setdefault(whole, Buffer(whole.size, now, now)).last = now
            now += not together
        now += together
    return buffers


def _place(buffers: Sequence[Buffer]) -> int:
    """Give each buffer in turn the lowest offset that is free, and return the size of all."""
    for count, buffer in enumerate(buffers):
        rivals = [b for b in buffers[:count] if b.first <= buffer.last and buffer.first <= b.last]
        buffer.offset = 0
        for rival in sorted(rivals, key=lambda rival: rival.offset):
            if rival.offset >= buffer.offset + buffer.size:
                break
            buffer.offset = max(buffer.offset, rival.offset + rival.size)
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)
