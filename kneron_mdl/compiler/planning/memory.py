"""Placing in the work buffer the tensors that pass through DRAM."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from kneron_mdl.compiler.planning.ops import PlannedTensor
from kneron_mdl.compiler.planning.tiling import Chain, tallest


@dataclass(eq=False)
class Buffer:
    """It is in use from moment `first` to moment `last`; a stage loads and then stores."""

    size: int
    first: int
    last: int
    one_band: bool = False  # every band of its chain uses it anew, from its start
    offset: int = 0
    # Buffers that its first chain uses up from the top. It may overlap each one of them, if it
    # starts at least this many bytes before it.
    leads: dict["Buffer", int] = field(default_factory=dict)


@dataclass(frozen=True)
class WorkBuffer:
    buffers: dict[PlannedTensor[Any], Buffer]
    size: int


# No one order packs best, and trying several is cheap.
_ORDERS: tuple[Callable[[Buffer], float], ...] = (
    lambda buffer: -buffer.size,
    lambda buffer: -buffer.size * (buffer.last - buffer.first + 1),
    lambda buffer: buffer.first,
    lambda buffer: -buffer.first,
    lambda buffer: -buffer.last,
)


def plan_work_buffer(chains: Sequence[Chain[Any]], rows_first: bool) -> WorkBuffer:
    """With `rows_first` a row is one piece of DRAM, so a result can overwrite used-up rows."""
    buffers: dict[PlannedTensor[Any], Buffer] = {}
    starts = [0]
    for chain in chains:
        starts.append(_note_lifetimes(chain, starts[-1], buffers))
    for chain, now in zip(chains, starts, strict=False):
        if rows_first and len(chain[0].output_rows) > 1:
            _note_leads(chain, now, buffers)
    return WorkBuffer(buffers, pack(buffers.values()))


def pack(buffers: Collection[Buffer]) -> int:
    """Give offsets at which no two that are in use at once overlap, and return the size of all."""
    return _place(min((sorted(buffers, key=key) for key in _ORDERS), key=_place))


def _note_lifetimes(chain: Chain[Any], now: int, buffers: dict[PlannedTensor[Any], Buffer]) -> int:
    """Returns the first moment after the chain."""
    # The bands of a chain take turns, and a knot reads while it writes: all is in use at once.
    together = len(chain[0].output_rows) > 1 or chain[0].op.is_knot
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
    return now + together


def _note_leads(chain: Chain[Any], now: int, buffers: dict[PlannedTensor[Any], Buffer]) -> None:
    """Let each result of a banded chain overwrite the rows of an input that are done with."""
    for position, stage in enumerate(chain):
        result = stage.op.output
        if not stage.stores or result.is_edge or buffers[result].one_band:
            continue
        ends = [stop * result.row_bytes for _, stop in stage.output_rows]
        for source, buffer in _used_up(chain, now, buffers):
            needed = _first_needed(chain, source, position)
            lead = max(
                end - row * source.row_bytes
                for end, row in zip(ends, needed, strict=True)
                if row < source.rows
            )
            buffers[result].leads[buffer] = max(lead, 0)


def _used_up(
    chain: Chain[Any], now: int, buffers: dict[PlannedTensor[Any], Buffer]
) -> Iterator[tuple[PlannedTensor[Any], Buffer]]:
    """The tensors that were complete before the chain, and that nothing reads after it."""
    written = {whole for stage in chain for whole, _ in stage.op.output.sinks}
    for tensor in dict.fromkeys(t.owner for stage in chain for t in stage.op.inputs):
        buffer = buffers.get(tensor)
        if buffer and buffer.first < now == buffer.last and tensor not in written:
            yield tensor, buffer


def _first_needed(chain: Chain[Any], source: PlannedTensor[Any], position: int) -> list[int]:
    """For each band: the top row of `source` that is still to be read after that stage has run."""
    bands = len(chain[0].output_rows)
    needed = [source.rows] * bands
    for index, stage in enumerate(chain):
        if any(tensor.owner is source for tensor in stage.op.inputs):
            # A stage that has had its turn in this band reads next in the band below.
            still_to_read = stage.input_rows[1:] if index <= position else stage.input_rows
            for band, (row, _) in enumerate(still_to_read):
                needed[band] = min(needed[band], row)
    return list(accumulate(reversed(needed), min))[::-1]


def _place(buffers: Sequence[Buffer]) -> int:
    """Give each buffer in turn the lowest offset that is free, and return the size of all."""
    for count, buffer in enumerate(buffers):
        rivals = (b for b in buffers[:count] if b.first <= buffer.last and buffer.first <= b.last)
        buffer.offset = 0
        for below, above in sorted(_barred(buffer, rival) for rival in rivals):
            if below < buffer.offset < above:
                buffer.offset = above
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)


def _barred(buffer: Buffer, rival: Buffer) -> tuple[int, int]:
    """The buffer's offset may not lie strictly between these two."""
    below = rival.offset - buffer.leads.get(rival, buffer.size)
    return below, rival.offset + rival.leads.get(buffer, rival.size)
