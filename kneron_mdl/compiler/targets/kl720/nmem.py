"""Which tensors stay in the KL720's on-chip memory, and where.

Any tensor may lie at any column. One stays from its last use so far until the next, if there is
room at every moment between; otherwise it goes through DRAM. An addition has three moments, one
for each of its tasks, and any other operation has one.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kneron_mdl.compiler.planning.memory import Buffer, pack
from kneron_mdl.compiler.planning.ops import PlannedTensor
from kneron_mdl.compiler.planning.tiling import Bands, Chain, ChainDraft, ChainStage
from kneron_mdl.compiler.targets.kl720.geometry import Layout
from kneron_mdl.compiler.targets.kl720.ops import KL720Op, Needs
from kneron_mdl.core.chips import KL720
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.kl720.timing import TIMING

MAX_BUFFER_BYTES = 1 << 24  # what a transfer's address holds
_CAPACITY_STEP = 128  # columns


@dataclass
class _Stay:
    """A tensor on the chip, from a stage's load on. Moments count back from the chain's end."""

    stage: ChainStage[KL720Op]
    operand: int
    rows: Bands
    columns: int
    first: int
    last: int


class NmemDraft(ChainDraft[KL720Op]):
    chip, timing = KL720, TIMING
    max_work_bytes = MAX_BUFFER_BYTES

    def __init__(self, bands: int, capacity: int = COLUMNS) -> None:
        super().__init__(bands)
        self._capacity = capacity
        self._used: list[int] = []  # columns, at each moment
        self._stays: dict[PlannedTensor[Layout], list[_Stay]] = defaultdict(list)  # earliest last

    @classmethod
    def chain(cls, ops: Sequence[KL720Op], bands: int) -> Chain[KL720Op]:
        """Free columns may be scattered, so tensors go to DRAM until the others can be placed."""
        for capacity in range(COLUMNS, -1, -_CAPACITY_STEP):
            draft = cls(bands, capacity)
            for op in reversed(ops):
                draft.prepend(op)
            if allocate(draft.stages[::-1])[1] <= COLUMNS:
                break
        return draft.stages[::-1]

    def fits(self, stage: ChainStage[KL720Op]) -> bool:
        return max(_needs(stage).moments) <= COLUMNS and _bands_are_alike(stage)

    def can_transfer(self, tensor: PlannedTensor[Layout], rows: int) -> bool:
        return True

    def hand_over(self, stage: ChainStage[KL720Op]) -> None:
        op, now, needs = stage.op, len(self._used), _needs(stage)
        self._used += reversed(needs.moments)
        if op.row_factor == 1:
            columns = needs.areas["result"]
            self._keep(op.output, _Stay(stage, 0, stage.output_rows, columns, now, now))
        for operand, tensor in reversed(list(enumerate(op.inputs))):
            moment = len(self._used) - 1 - operand
            stay = _Stay(stage, operand, stage.input_rows, needs.inputs[operand], moment, moment)
            self._keep(tensor, stay)
            self._stays[tensor].append(stay)

    def _keep(self, tensor: PlannedTensor[Layout], stay: _Stay) -> None:
        """Lengthen a stay over the later ones of its tensor, as far as there is room."""
        later, used = self._stays[tensor], self._used
        while later and _serves(stay.rows, later[-1]):
            other = later[-1]
            between, during = slice(other.first + 1, stay.last), slice(other.last, other.first + 1)
            growth = stay.columns - other.columns
            if (
                max(max(used[between], default=0) + stay.columns, max(used[during]) + growth)
                > self._capacity
            ):
                return
            used[between] = [columns + stay.columns for columns in used[between]]
            used[during] = [columns + growth for columns in used[during]]
            stay.last = other.last
            self.cancel_load(other.stage, later.pop().operand)


@dataclass
class Held:
    """An area of on-chip memory, and the rows of its tensor that it holds in each band."""

    area: Buffer
    rows: Bands


@dataclass
class Places:
    """Where a stage's inputs are, and its own areas by the names of `KL720Op.views`."""

    inputs: list[Held]
    areas: dict[str, Buffer]


def allocate(chain: Chain[KL720Op]) -> tuple[list[Places], int]:
    """The places of each stage, and the columns that all of them need."""
    held: dict[PlannedTensor[Layout], Held] = {}
    places, areas, now = [], [], 0
    for stage in chain:
        op, inputs = stage.op, []
        for moment, (tensor, loads) in enumerate(zip(op.inputs, stage.loads, strict=True), now):
            if loads:
                areas.append(Buffer(_columns(tensor.layout, stage.input_rows), moment, moment))
                held[tensor] = Held(areas[-1], stage.input_rows)
            held[tensor].area.last = moment
            inputs.append(held[tensor])
        last = now + 2 * op.adds
        own = {
            name: Buffer(columns, now if name == "pair" else last, last)
            for name, columns in _needs(stage).areas.items()
        }
        areas += own.values()
        held[op.output] = Held(own["result"], stage.output_rows)
        places.append(Places(inputs, own))
        now = last + 1
    return places, pack(areas)


def _bands_are_alike(stage: ChainStage[KL720Op]) -> bool:
    """A command cannot work on padding alone, and bands that lack a pass would not lift."""
    op, bands = stage.op, stage.output_rows
    task = op.tasks[-1]
    if len(bands) == 1:
        return True
    if any(stop - start < op.least_rows for start, stop in stage.input_rows):
        return False
    if task.passes == [(0, 0)]:
        return True
    top, bottom = (task.rows_of_passes(op.task_rows(bands[end])) for end in (0, -1))
    return top == bottom == task.rows_of_passes((0, task.size[0]))


def _serves(bands: Bands, reader: _Stay) -> bool:
    """Whether a later stage can read its input from these rows."""
    if bands == reader.rows:
        return True
    if reader.stage.op.tasks[0].skips and any(row % 2 for band in bands for row in band):
        return False
    return all(a[0] <= b[0] and b[1] <= a[1] for a, b in zip(bands, reader.rows, strict=True))


def _columns(layout: Layout, bands: Bands) -> int:
    return max(layout.view(rows).columns for rows in {stop - start for start, stop in bands})


def _needs(stage: ChainStage[KL720Op]) -> Needs:
    op, bands = stage.op, stage.output_rows
    if bands not in op.needs_by_bands:
        areas: dict[str, int] = {}
        one_of_each_size = {stop - start: (start, stop) for start, stop in bands[:-1]}
        for made in (*one_of_each_size.values(), bands[-1]):
            for name, view in op.views(made).items():
                areas[name] = max(areas.get(name, 0), view.columns)
        inputs = [_columns(tensor.layout, stage.input_rows) for tensor in op.inputs]
        own = sum(areas.values())
        moments = (
            [*(areas["pair"] + each for each in inputs), own] if op.adds else [inputs[0] + own]
        )
        op.needs_by_bands[bands] = Needs(areas, inputs, moments)
    return op.needs_by_bands[bands]
