"""Cutting the operations into chains, and the chains into bands of rows.

Within a chain a tensor may stay on the chip; between chains it goes through DRAM. A longer chain
saves such transfers, but needs more bands, and each band fetches the weights again and computes the
rows that it shares. Dynamic programming finds the cuts that take the least time by the chip's
`Timing`. What fits on a chip is for its `ChainDraft` to say.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple

from kneron_mdl.compiler.planning.ops import AnyOp, Op, PlannedTensor, Rows
from kneron_mdl.core.chips import Chip
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.npu_sim.steps import ceil_div
from kneron_mdl.npu_sim.timing import Timing

Bands = tuple[Rows, ...]

# Weights load beside the arithmetic, but the camera and the CPUs need DRAM too. So this share of
# their time always counts, which also decides between plans that are equally quick.
_WEIGHT_SHARE = 0.5
# These bound the search where ramps make thousands of operations. Tuned on YOLOX-nano.
_MOST_ENDS, _LONGEST_STRETCH, _BRIEF_WHOLE, _BRIEF_BANDED = 250, 6, 4, 2


class Effort(NamedTuple):
    """How far the search goes."""

    longest_whole: int  # operations in a chain of one band
    longest_banded: int
    patience: float  # more bands are tried while they cost less than this times what a cut does


class Cut(NamedTuple):
    """A possible chain: operations `start` to `stop - 1`, in `bands` bands."""

    start: int
    stop: int
    bands: int
    cost: float  # seconds
    memory: int  # an estimate of the work buffer that is in use meanwhile


@dataclass
class ChainStage(Generic[AnyOp]):
    """An operation within a chain."""

    op: AnyOp
    input_rows: Bands
    output_rows: Bands
    loads: list[bool]  # for each input, whether it comes from DRAM
    stores: bool  # whether the result goes to a buffer of its own

    def distinct_bands(self) -> Iterator[tuple[int, Rows]]:
        """The count of input rows and the output rows, for one band of each size and padding."""
        seen, last = set(), len(self.output_rows) - 1
        for band, (read, rows) in enumerate(zip(self.input_rows, self.output_rows, strict=True)):
            kind = (read[1] - read[0], rows[1] - rows[0], band == 0, band == last)
            if kind not in seen:
                seen.add(kind)
                yield kind[0], rows


Chain = list[ChainStage[AnyOp]]


class ChainDraft(ABC, Generic[AnyOp]):
    """A chain that grows backwards, as the rows of a layer follow from those of its readers."""

    chip: ClassVar[Chip]
    timing: ClassVar[Timing]
    max_work_bytes: ClassVar[float] = float("inf")

    def __init__(self, bands: int) -> None:
        self.bands = bands
        self.stages: list[ChainStage[AnyOp]] = []  # the last one first
        self.cost = 0.0
        self.local_bytes = 0
        self._wanted: dict[PlannedTensor[Any], Bands] = {}
        self._reads: Counter[PlannedTensor[Any]] = Counter()
        self._reads_on_chip: Counter[PlannedTensor[Any]] = Counter()
        self._untransferable = 0

    @abstractmethod
    def fits(self, stage: ChainStage[AnyOp]) -> bool:
        """Whether every band of an operation fits on the chip, if nothing else is there."""

    @abstractmethod
    def can_transfer(self, tensor: PlannedTensor[Any], rows: int) -> bool:
        """Whether this many rows of a tensor can move between DRAM and the chip."""

    @abstractmethod
    def hand_over(self, stage: ChainStage[AnyOp]) -> None:
        """Call `cancel_load` for what a stage that is about to be prepended leaves on the chip."""

    @classmethod
    def chain(cls, ops: Sequence[AnyOp], bands: int) -> Chain[AnyOp]:
        """The stages of a cut that the search has chosen."""
        first = ops[0]
        if first.is_knot:
            read, made = ((0, first.inputs[0].rows),), ((0, first.output.rows),)
            return [ChainStage(first, read, made, [True], True)]
        draft = cls(bands)
        for op in reversed(ops):
            draft.prepend(op)
        return draft.stages[::-1]

    def cancel_load(self, stage: ChainStage[AnyOp], index: int) -> None:
        """Let a later stage find one of its inputs on the chip."""
        stage.loads[index] = False
        self._move(stage.op.inputs[index], stage.input_rows, -1)
        self._reads_on_chip[stage.op.inputs[index]] += 1

    def prepend(self, op: AnyOp) -> bool:
        """Put an operation at the start, unless it does not fit. The draft is then of no use."""
        result = op.output
        if op.is_knot or result.rows < self.bands:
            return False
        made = self._wanted.get(result) or _even_bands(result.rows, self.bands)
        if (factor := op.row_factor) > 1:
            made = tuple((a // factor * factor, ceil_div(b, factor) * factor) for a, b in made)
        stage = ChainStage(op, _input_rows(op, made), made, [True] * len(op.inputs), False)
        if not self.fits(stage):
            return False
        self.hand_over(stage)
        self.stages.append(stage)
        for tensor in op.inputs:
            self._move(tensor, stage.input_rows, 1)
            self._reads[tensor] += 1
            for source in tensor.sources:
                self._wanted[source] = _hull(stage.input_rows, self._wanted.get(source))
        stage.stores = result.pinned or self._reads_on_chip[result] < result.readers
        self._move(result, made, stage.stores + len(result.sinks))
        if stage.stores and not result.pinned and self._reads[result] == result.readers:
            self.local_bytes += tallest(made) * result.row_bytes
        for read, rows in zip(stage.input_rows, made, strict=True):
            self.cost += self._band_seconds(op, (read[1] - read[0], rows[1] - rows[0]))
        return True

    def is_transferable(self) -> bool:
        """Whether the chip can make all the transfers that the chain has as it stands."""
        return not self._untransferable

    def bytes_after_first(
        self, live: dict[PlannedTensor[Any], int], at_end: dict[PlannedTensor[Any], int]
    ) -> int:
        """Of the `live` bytes, those that are in DRAM after the first stage of a one-band chain."""
        first = self.stages[-1].op.inputs
        return sum(
            size
            for t, size in live.items()
            if t.pinned or t in at_end or self._reads[t] > self._reads_on_chip[t] + first.count(t)
        )

    def _band_seconds(self, op: AnyOp, rows: tuple[int, int]) -> float:
        if rows not in op.seconds_by_rows:
            busy = sum(self.timing.arithmetic_seconds(*each) for each in op.work(*rows))
            fetching = self.timing.dram_seconds(op.weight_bytes)
            op.seconds_by_rows[rows] = max(busy, fetching) + _WEIGHT_SHARE * fetching
        return op.seconds_by_rows[rows]

    def _move(self, tensor: PlannedTensor[Any], bands: Bands, times: int) -> None:
        if times:
            self.cost += times * self.timing.dram_seconds(_total(bands) * tensor.row_bytes)
            self._untransferable += times * (not self.can_transfer(tensor, tallest(bands)))


def find_cuts(
    ops: Sequence[AnyOp], draft: type[ChainDraft[AnyOp]], effort: Effort
) -> list[list[Cut]]:
    """For each operation, the chains that are worth considering among those that end with it."""
    live = _live_buffers(ops)
    ends = _promising_ends(live)
    brief = effort._replace(longest_whole=_BRIEF_WHOLE, longest_banded=_BRIEF_BANDED)
    return [
        list(_cuts_before(ops, draft, stop, effort if stop in ends else brief, live))
        for stop in range(1, len(ops) + 1)
    ]


def _promising_ends(live: Sequence[dict[PlannedTensor[Any], int]]) -> set[int]:
    """Where long chains may end: in each stretch of a long network, where least goes to DRAM."""
    stretch = min(ceil_div(len(live), _MOST_ENDS), _LONGEST_STRETCH)
    stops, sizes = range(len(live) - 1, 0, -1), [sum(each.values()) for each in live]
    return {
        min(stops[at : at + stretch], key=sizes.__getitem__) for at in range(0, len(stops), stretch)
    }


def least_memory(cuts: Sequence[Sequence[Cut]]) -> int:
    """The lowest `memory_limit` for which `cheapest` has an answer."""
    peaks = [0]
    for choices in cuts:
        peaks.append(min(max(peaks[cut.start], cut.memory) for cut in choices))
    return peaks[-1]


def cheapest(cuts: Sequence[Sequence[Cut]], memory_limit: float = float("inf")) -> list[Cut]:
    """The cuts, one after another, that cover all operations at the least cost."""
    costs, lasts = [0.0], []
    for choices in cuts:
        totals = [
            costs[c.start] + (c.cost if c.memory <= memory_limit else float("inf")) for c in choices
        ]
        costs.append(min(totals))
        lasts.append(choices[totals.index(costs[-1])])
    path = [lasts[-1]]
    while path[-1].start:
        path.append(lasts[path[-1].start - 1])
    return path[::-1]


def _live_buffers(ops: Sequence[Op[Any]]) -> list[dict[PlannedTensor[Any], int]]:
    """Before each operation and after the last: what would be in the work buffer at a cut there."""
    last_use = {tensor.owner: index for index, op in enumerate(ops) for tensor in op.inputs}
    live: list[dict[PlannedTensor[Any], int]] = [{}]
    for index, op in enumerate(ops):
        made = [op.output, *(whole for whole, _ in op.output.sinks)]
        tensors = [*live[-1], *(tensor for tensor in made if not tensor.is_edge)]
        live.append({tensor: tensor.size for tensor in tensors if last_use.get(tensor, 0) > index})
    return live


def _cuts_before(
    ops: Sequence[AnyOp],
    new_draft: type[ChainDraft[AnyOp]],
    stop: int,
    effort: Effort,
    live: Sequence[dict[PlannedTensor[Any], int]],
) -> Iterator[Cut]:
    last = ops[stop - 1]
    if last.is_knot:
        yield Cut(stop - 1, stop, 1, 0, sum((live[stop - 1] | live[stop]).values()))
        return
    # More bands are of use only for chains that start earlier than any so far.
    earliest, cost_from_earliest = stop, 0.0
    for bands in _band_counts(last.output.rows):
        longest = effort.longest_whole if bands == 1 else effort.longest_banded
        if stop - earliest >= longest or not earliest or ops[earliest - 1].is_knot:
            break
        draft, peak, known = new_draft(bands), sum(live[stop].values()), earliest
        for start in range(stop - 1, max(stop - longest, 0) - 1, -1):
            if not draft.prepend(ops[start]):
                break
            if start == known:
                cut_off = sum(t.size for t in {*live[known], *ops[known].inputs})
                saving = 2 * draft.timing.dram_seconds(cut_off)
                if draft.cost - cost_from_earliest > effort.patience * saving:
                    return
            if start >= known or not draft.is_transferable():
                continue
            if bands == 1:
                peak = max(peak, draft.bytes_after_first(live[start + 1], live[stop]))
                memory = max(peak, sum(live[start].values()))
            else:
                memory = _banded_memory(live[start], live[stop], bands) + draft.local_bytes
            yield Cut(start, stop, bands, draft.cost, memory)
            earliest, cost_from_earliest = start, draft.cost
    if earliest == stop:
        raise UnsupportedError(
            f"layer {last.name}: the least part of its input of {last.inputs[0].shape} and of its "
            f"result of {last.output.shape} does not fit into on-chip memory; use a smaller input"
        )


def _banded_memory(
    before: dict[PlannedTensor[Any], int], after: dict[PlannedTensor[Any], int], bands: int
) -> int:
    """The results overwrite the inputs, about a band behind."""
    smaller, larger = sorted((sum(before.values()), sum(after.values())))
    return larger + smaller // bands


def _band_counts(rows: int) -> Iterator[int]:
    count = 1
    while count < rows:
        yield count
        # Among many bands, only a lower tallest band makes a difference.
        count = count + 1 if count < 8 else ceil_div(rows, ceil_div(rows, count) - 1)
    yield rows


def tallest(bands: Bands) -> int:
    """The most rows in a band."""
    return max(stop - start for start, stop in bands)


def _total(bands: Bands) -> int:
    return sum(stop - start for start, stop in bands)


def _even_bands(rows: int, count: int) -> Bands:
    return tuple((band * rows // count, (band + 1) * rows // count) for band in range(count))


def _hull(bands: Bands, others: Bands | None) -> Bands:
    if others is None or others == bands:
        return bands
    return tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(bands, others, strict=True))


def _input_rows(op: Op[Any], made: Bands) -> Bands:
    """The rows that each band reads: together all, even those that a stride or a crop skips."""
    rows = op.inputs[0].rows
    if op.is_global or len(made) == 1:
        return ((0, rows),) * len(made)
    if op.row_factor > 1:
        return tuple((start // op.row_factor, stop // op.row_factor) for start, stop in made)
    kernel, stride, top = op.window
    if (kernel, stride, top, op.output.rows) == (1, 1, 0, rows):
        return made
    starts = [0, *(max(start * stride - top, 0) for start, _ in made[1:])]
    stops = [min((stop - 1) * stride - top + kernel, rows) for _, stop in made]
    return tuple(zip(starts, map(max, stops, [*starts[1:], rows]), strict=True))
