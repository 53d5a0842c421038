"""Cutting the operations into chains, and the chains into bands of rows.

Each bank holds one tensor, so an operation finds on the chip only the result and the input of the
one before it, and only if it wants exactly those rows. Everything else goes through DRAM. A longer
chain saves such transfers, but needs more bands, and each band fetches the weights again. The
cheapest cuts are found by dynamic programming.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kneron_mdl.compiler.targets.kl520.geometry import ceil_div
from kneron_mdl.compiler.targets.kl520.ops import KNOT, Op, Rows, Tensor
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv

Bands = tuple[Rows, ...]

# A rough exchange rate, so that rows which are computed twice are not free.
_PRODUCTS_PER_BYTE = 256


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
    cost: int
    memory: int  # an estimate of the work buffer that is in use meanwhile


@dataclass
class Stage:
    """An operation within a chain."""

    op: Op
    input_rows: Bands
    output_rows: Bands
    loads: list[bool]  # for each input, whether it comes from DRAM
    stores: bool  # whether the result goes to a buffer of its own

    def fits(self, group: int) -> bool:
        op, checked = self.op, set()
        last = len(self.output_rows) - 1
        for band, (read, rows) in enumerate(zip(self.input_rows, self.output_rows, strict=True)):
            kind = (read[1] - read[0], rows[1] - rows[0], band == 0, band == last)
            if kind not in checked and not op.fits(kind[0], rows, group):
                return False
            checked.add(kind)
        return True


Chain = list[Stage]


def find_cuts(ops: Sequence[Op], effort: Effort) -> list[list[Cut]]:
    """For each operation, the chains that are worth considering among those that end with it."""
    live = _live_buffers(ops)
    return [list(_cuts_before(ops, stop, effort, live)) for stop in range(1, len(ops) + 1)]


def least_memory(cuts: Sequence[Sequence[Cut]]) -> int:
    """The lowest `memory_limit` for which `cheapest` has an answer."""
    peaks = [0]
    for choices in cuts:
        peaks.append(min(max(peaks[cut.start], cut.memory) for cut in choices))
    return peaks[-1]


def cheapest(cuts: Sequence[Sequence[Cut]], memory_limit: float = float("inf")) -> list[Cut]:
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


def chain_of(ops: Sequence[Op], cut: Cut) -> Chain:
    if ops[cut.start].mode == KNOT:
        knot = ops[cut.start]
        return [Stage(knot, ((0, knot.inputs[0].rows),), ((0, knot.output.rows),), [True], True)]
    draft = _Draft(cut.bands)
    for op in reversed(ops[cut.start : cut.stop]):
        draft.prepend(op)
    return draft.stages[::-1]


def _live_buffers(ops: Sequence[Op]) -> list[dict[Tensor, int]]:
    """Before each operation and after the last: what would be in the work buffer at a cut there."""
    last_use = {tensor.owner: index for index, op in enumerate(ops) for tensor in op.inputs}
    live: list[dict[Tensor, int]] = [{}]
    for index, op in enumerate(ops):
        made = [op.output, *(whole for whole, _ in op.output.sinks)]
        tensors = [*live[-1], *(tensor for tensor in made if not tensor.is_edge)]
        live.append({tensor: tensor.size for tensor in tensors if last_use.get(tensor, 0) > index})
    return live


def _cuts_before(
    ops: Sequence[Op], stop: int, effort: Effort, live: Sequence[dict[Tensor, int]]
) -> Iterator[Cut]:
    last = ops[stop - 1]
    if last.mode == KNOT:
        yield Cut(stop - 1, stop, 1, 0, sum((live[stop - 1] | live[stop]).values()))
        return
    reach, cost_at_reach = stop, 0
    for bands in _band_counts(last.output.rows):
        longest = effort.longest_whole if bands == 1 else effort.longest_banded
        if stop - reach >= longest or not reach or ops[reach - 1].mode == KNOT:
            break
        draft, peak, known = _Draft(bands), sum(live[stop].values()), reach
        for start in range(stop - 1, max(stop - longest, 0) - 1, -1):
            if not draft.prepend(ops[start]):
                break
            if start == known:
                saving = 2 * sum(t.size for t in {*live[known], *ops[known].inputs})
                if draft.cost - cost_at_reach > effort.patience * saving:
                    return
            if start >= known or not draft.is_transferable():
                continue
            if bands == 1:
                peak = max(peak, draft.bytes_after_first(live[start + 1], live[stop]))
                memory = max(peak, sum(live[start].values()))
            else:
                memory = _banded_memory(live[start], live[stop], bands) + draft.local_bytes
            yield Cut(start, stop, bands, draft.cost, memory)
            reach, cost_at_reach = start, draft.cost
    if reach == stop:
        raise UnsupportedError(
            f"layer {last.name}: the least part of its input of {last.inputs[0].shape} and of its "
            f"result of {last.output.shape} does not fit into on-chip memory; use a smaller input"
        )


def _banded_memory(before: dict[Tensor, int], after: dict[Tensor, int], bands: int) -> int:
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


class _Draft:
    """A chain that grows backwards, as the rows of a layer follow from those of its readers."""

    def __init__(self, bands: int) -> None:
        self.bands = bands
        self.stages: list[Stage] = []  # the last one first
        self.cost = 0
        self.local_bytes = 0
        self._wanted: dict[Tensor, Bands] = {}
        self._reads: Counter[Tensor] = Counter()
        self._reads_on_chip: Counter[Tensor] = Counter()
        self._untransferable = 0

    def prepend(self, op: Op) -> bool:
        """Put an operation at the start, unless it does not fit. The draft is then spoilt."""
        result = op.output
        if op.mode == KNOT or result.rows < self.bands:
            return False
        made = self._wanted.get(result) or _even_bands(result.rows, self.bands)
        stage = Stage(op, _input_rows(op, made), made, [True] * len(op.inputs), False)
        if not stage.fits(op.group_sizes[-1]):
            return False
        if self.stages:
            self._hand_over(stage, self.stages[-1])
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
        self.cost += self.bands * op.weight_bytes
        if isinstance(op.layer, Conv):
            products = op.layer.weights.size * op.inputs[0].shape[2] * _total(made) * op.window[1]
            self.cost += products // _PRODUCTS_PER_BYTE
        return True

    def is_transferable(self) -> bool:
        return not self._untransferable

    def bytes_after_first(self, live: dict[Tensor, int], at_end: dict[Tensor, int]) -> int:
        """Of the `live` bytes, those that are in DRAM after the first stage of a one-band chain."""
        first = self.stages[-1].op.inputs
        return sum(
            size
            for t, size in live.items()
            if t.pinned or t in at_end or self._reads[t] > self._reads_on_chip[t] + first.count(t)
        )

    def _hand_over(self, before: Stage, after: Stage) -> None:
        """Cancel the loads of what `before` leaves in the banks."""
        if after.op.reads_column:
            return
        left = {before.op.output: before.output_rows}
        if not before.op.reads_column:
            # An add overwrites one operand, which is never the one that is read next.
            kept = next((t for t in before.op.inputs if t in after.op.inputs), before.op.inputs[0])
            left[kept] = before.input_rows
        for index, tensor in enumerate(after.op.inputs):
            if left.pop(tensor, None) == after.input_rows:
                after.loads[index] = False
                self._move(tensor, after.input_rows, -1)
                self._reads_on_chip[tensor] += 1

    def _move(self, tensor: Tensor, bands: Bands, times: int) -> None:
        if times:
            self.cost += times * _total(bands) * tensor.row_bytes
            self._untransferable += times * (tensor.layout.transfer_view(tallest(bands)) is None)


def tallest(bands: Bands) -> int:
    return max(stop - start for start, stop in bands)


def _total(bands: Bands) -> int:
    return sum(stop - start for start, stop in bands)


def _even_bands(rows: int, count: int) -> Bands:
    return tuple((band * rows // count, (band + 1) * rows // count) for band in range(count))


def _hull(bands: Bands, others: Bands | None) -> Bands:
    if others is None or others == bands:
        return bands
    return tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(bands, others, strict=True))


def _input_rows(op: Op, made: Bands) -> Bands:
    """The rows that each band reads. A row that a stride skips goes to the band above it."""
    rows = op.inputs[0].rows
    if op.is_global or len(made) == 1:
        return ((0, rows),) * len(made)
    kernel, stride, top = op.window
    if (kernel, stride, top) == (1, 1, 0):
        return made
    starts = [max(start * stride - top, 0) for start, _ in made]
    stops = [min((stop - 1) * stride - top + kernel, rows) for _, stop in made]
    return tuple(zip(starts, map(max, stops, [*starts[1:], rows]), strict=True))
