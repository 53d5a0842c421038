"""Planned chains to a command stream and its weights."""

from collections.abc import Sequence

from kneron_mdl import parser
from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.planning.ops import PlannedTensor, Rows
from kneron_mdl.compiler.planning.tiling import Chain, ChainStage
from kneron_mdl.compiler.targets.emitting import Emitter, Lowered, ModelReport, model_space
from kneron_mdl.compiler.targets.kl720 import commands, inferred
from kneron_mdl.compiler.targets.kl720.commands import Band, Stream, Transfer
from kneron_mdl.compiler.targets.kl720.geometry import Layout
from kneron_mdl.compiler.targets.kl720.lower import plain_copy, scaled_copy
from kneron_mdl.compiler.targets.kl720.nmem import MAX_BUFFER_BYTES, NmemDraft, Places, allocate
from kneron_mdl.compiler.targets.kl720.ops import KL720Op, Task
from kneron_mdl.compiler.targets.kl720.weights import records_of
from kneron_mdl.core.errors import Error, UnsupportedError
from kneron_mdl.graph import MaxPool
from kneron_mdl.npu_sim.kl720 import lint, records
from kneron_mdl.npu_sim.kl720.compression import MAX_PLAIN_BYTES
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.npu_sim.steps import ENTRY
from kneron_mdl.parser import PLACEHOLDERS

_MAX_WEIGHT_BYTES = 1 << 28  # what a fetch's address and length hold
_COMMAND_SHARE = 0.05  # of the model space, left for commands; a 640x640 YOLOv5s takes 0.012


class KL720Emitter(Emitter[KL720Op]):
    """One fetch covers all weights, as in the stream that has a board result.

    That takes a copy of a layer's records for each band. Where memory is short, each band has a
    fetch of its own instead, and bands with the same records fetch the same bytes.
    """

    draft = NmemDraft

    def __init__(self, lowered: Lowered[KL720Op], preference: str) -> None:
        super().__init__(lowered, preference)
        self._stream = Stream()
        self._band_starts: dict[PlannedTensor[Layout], int] = {}
        self._records: dict[tuple[Task, tuple[tuple[int, int], ...]], bytes] = {}
        self._unfetched = bytearray()  # the records of the steps since the last barrier
        self._addresses: dict[bytes, int] = {}  # of the fetches of the current chain
        outputs = sum(tensor.size for tensor in lowered.outputs)
        buffers = {"input": lowered.input.size, "output": outputs, "work": self.work.size}
        for name, size in buffers.items():
            if size >= MAX_BUFFER_BYTES:
                raise UnsupportedError(
                    f"the model needs {size / 2**20:.1f} MiB for its {name} buffer, and the NPU "
                    f"can address {MAX_BUFFER_BYTES >> 20}; use a smaller input"
                )
        copies = sum(len(x.output_rows) * x.op.weight_bytes for xs in self.chains for x in xs)
        room = (1 - _COMMAND_SHARE) * model_space(self.draft.chip) - sum(buffers.values())
        self._shares_weights = preference == "memory" or copies > room

    def build(self, model_id: int, progress: Progress) -> tuple[parser.Model, ModelReport]:
        """Also checks the stream against the rules that all real ones obey."""
        model, report = super().build(model_id, progress)
        faults = Faults(model_id)
        waived = {rule for op in self.lowered.ops for rule in inferred.rules_beyond(op)}
        lint.check(model, faults, waived)
        if findings := faults.findings():
            raise Error(
                f"the compiler has made a faulty stream; please report this: {findings[0].message}"
            )
        return model, report

    def add(self, chain: Chain[KL720Op]) -> None:
        places, _ = allocate(chain)
        bands = len(chain[0].output_rows)
        shares = self._shares_weights and bands > 1
        self._records.clear()
        self._addresses.clear()
        for stage in chain:
            self.note(stage.op, *inferred.forms_of(stage.op))
            if shares:
                self.note(stage.op, inferred.SHARED_WEIGHTS)
        if shares:
            self._end_fetch()
        tasks = list(map(self._tasks, chain, places))
        for number in range(bands):
            for stage, own_places, own_tasks in zip(chain, places, tasks, strict=True):
                self._run(stage, own_places, own_tasks, number)
            if shares:
                self._end_fetch()
            stored, fetched = (
                len(self._unfetched) + n for n in (len(self.weights), self.fetched_bytes)
            )
            if stored >= _MAX_WEIGHT_BYTES or fetched > MAX_PLAIN_BYTES:
                raise UnsupportedError(
                    f"the model's bands store over {_MAX_WEIGHT_BYTES >> 20} MiB of weights, or "
                    f"fetch over {MAX_PLAIN_BYTES >> 20}; use a smaller input"
                )

    def end(self) -> tuple[bytes, Sequence[parser.Knot]]:
        self._end_fetch()
        return self._stream.finished(), ()

    def _end_fetch(self) -> None:
        if not self._unfetched:
            return
        data, self._unfetched = bytes(self._unfetched), bytearray()
        if data not in self._addresses:
            self._addresses[data] = len(self.weights)
            self.weights += data
        self._stream.end_fetch(self._addresses[data], len(data))
        self.fetched_bytes += len(data)

    def _tasks(self, stage: ChainStage[KL720Op], places: Places) -> Sequence[Task]:
        """An operation's tasks, given which rows of their inputs are on the chip."""
        op = stage.op
        if op.tasks[0].mode == records.BYPASS:
            needed = tuple(map(op.task_rows, stage.output_rows))
        else:
            needed = stage.input_rows
        if all(held.rows == needed for held in places.inputs):
            return op.tasks
        self.note(op, inferred.PART_OF_A_BAND)
        return [task.for_some_rows for task in op.tasks]

    def _run(
        self, stage: ChainStage[KL720Op], places: Places, tasks: Sequence[Task], number: int
    ) -> None:
        """One band of an operation."""
        op, made = stage.op, stage.output_rows[number]
        rows, at = op.task_rows(made), {name: area.offset for name, area in places.areas.items()}
        result = computed = Band(
            op.output.layout, rows if op.row_factor > 1 else made, at["result"]
        )
        if op.pfunc_layout:
            computed = Band(op.pfunc_layout, made if op.is_global else rows, at["before_pfunc"])
        pair = Band(op.pair_layout, rows, at.get("pair", 0))
        loads = list(stage.loads)
        for task in tasks:
            if task is not tasks[0]:
                self._stream.end_step()
            if task.mode == records.ADD:
                self._compute(task, pair, rows, computed)
                continue
            tensor, held = op.inputs[task.operand], places.inputs[task.operand]
            source = Band(tensor.layout, held.rows[number], held.area.offset)
            if loads[task.operand]:
                loads[task.operand] = False
                self._stream.load(
                    source, self._transfer(tensor.owner, tensor.first_channel, source.rows[0])
                )
                self.read_bytes += source.height * tensor.row_bytes
            destination = pair if op.adds else computed
            sums_x = at.get("sums", 0)
            self._compute(task, source, rows, destination, sums_x, len(tasks) > 1, op.pool)
        if op.pfunc_layout:
            is_padded = op.pool is not None and any(op.pool.pads)
            self._stream.pfunc(computed, result, op.band_pool(made), is_padded)
        self._band_starts[op.output] = made[0]
        self._store(stage, result, made[0])
        self._stream.end_step()

    def _compute(
        self,
        task: Task,
        source: Band,
        rows: Rows,
        result: Band,
        sums_x: int = 0,
        interleaves: bool = False,
        pool: MaxPool | None = None,
    ) -> None:
        key = (task, tuple(commands.spans(task, source, rows)))
        if key not in self._records:
            self._records[key] = records_of(*key, pool)
        self._unfetched += self._records[key]
        self._stream.compute(
            list(commands.conv_commands(task, source, rows, result, sums_x, interleaves))
        )

    def _store(self, stage: ChainStage[KL720Op], result: Band, first_row: int) -> None:
        """A WDMA follows a command that makes the whole band. All but one need a copy in place."""
        op, tensor = stage.op, stage.op.output
        shape = (tensor.shape[0], result.rows[1], tensor.shape[2])
        can_follow = tensor.layout.turns == 1
        for phase in range(op.row_factor):
            for whole, channel in [(tensor, 0)] * stage.stores + tensor.sinks:
                if not can_follow:
                    self._stream.end_step()
                    zeros = op.spaces_rows and phase > 0
                    copy = scaled_copy(shape, zeros=True) if zeros else plain_copy(shape)
                    self._compute(copy, result, result.rows, result)
                can_follow = False
                transfer = self._transfer(whole, channel, first_row + phase)
                self._stream.store(
                    result, transfer._replace(line_pitch=op.row_factor * transfer.line_pitch)
                )
                self.written_bytes += result.height * tensor.row_bytes

    def _transfer(self, whole: PlannedTensor[Layout], channel: int, row: int) -> Transfer:
        """For the part of a tensor in DRAM that starts at this channel and row."""
        bank, size = commands.WORK, whole.size
        if whole.is_edge:
            bank, segment = (
                (commands.INPUT, "input")
                if whole is self.lowered.input
                else (commands.OUTPUT, "output")
            )
            start = self.edges[whole] - PLACEHOLDERS[segment]
        else:
            buffer = self.work.buffers[whole]
            start, size = buffer.offset, buffer.size
            row -= self._band_starts[whole] if buffer.one_band else 0
        layout = whole.layout
        line, plane = ENTRY * layout.entries, size // layout.planes
        return Transfer(
            bank, start + channel // layout.packing.channels * plane + row * line, line, plane
        )
