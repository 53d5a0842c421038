"""Planned chains to a command stream and its weights."""

from kneron_mdl import parser
from kneron_mdl.compiler.planning.ops import PlannedTensor, Rows
from kneron_mdl.compiler.planning.tiling import Chain, ChainStage
from kneron_mdl.compiler.targets.emitting import Emitter, Lowered
from kneron_mdl.compiler.targets.kl520 import inferred
from kneron_mdl.compiler.targets.kl520.commands import Band, Stream, other_bank
from kneron_mdl.compiler.targets.kl520.geometry import ENTRY_BYTES, Layout, View
from kneron_mdl.compiler.targets.kl520.ops import BankDraft, KL520Op, fits
from kneron_mdl.compiler.targets.kl520.support import knot_number
from kneron_mdl.compiler.targets.kl520.weights import records_of
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.core.records import KL520_OPERATORS
from kneron_mdl.graph import Operator
from kneron_mdl.npu_sim.kl520.records import ADD, CONV_RGBA
from kneron_mdl.parser import PLACEHOLDERS

_MAX_COMMAND_BYTES = (1 << 20) - 1  # what the NPU's length register holds


class KL520Emitter(Emitter[KL520Op]):
    draft = BankDraft

    def __init__(self, lowered: Lowered[KL520Op], preference: str) -> None:
        super().__init__(lowered, preference)
        self.stream = Stream()
        self._knots: list[parser.Knot] = []
        self._band_starts: dict[PlannedTensor[Layout], int] = {}
        self._banks: dict[PlannedTensor[Layout], int] = {}
        self._last_bank = 2

    def address(self, tensor: PlannedTensor[Layout]) -> int:
        """Of row 0, even if the buffer holds only the current band."""
        if tensor.is_edge:
            return self.edges[tensor]
        buffer = self.work.buffers[tensor]
        skipped = self._band_starts[tensor] if buffer.one_band else 0
        return int(PLACEHOLDERS["work"] + buffer.offset - skipped * tensor.row_bytes)

    def add(self, chain: Chain[KL520Op]) -> None:
        for stage in chain:
            self.note(stage.op, *inferred.forms_of(stage.op))
        if isinstance(layer := chain[0].op.layer, Operator):
            self._knots.append(self._knot(chain[0].op, layer))
            self.stream.interrupt(wait=True)
            return
        groups = [next(n for n in stage.op.group_sizes if fits(stage, n)) for stage in chain]
        addresses = []
        for stage, group in zip(chain, groups, strict=True):
            addresses.append(PLACEHOLDERS["weights"] + len(self.weights))
            if stage.op.weight_bytes:
                self.weights += records_of(stage.op, group)
        for number in range(len(chain[0].output_rows)):
            for index, stage in enumerate(chain):
                following = chain[index + 1].op.inputs if index + 1 < len(chain) else ()
                bank = self._gather(stage, number, following)
                start, stop = stage.input_rows[number]
                band = Band(stage.op, stop - start, stage.output_rows[number], bank, groups[index])
                self._run(stage, band, addresses[index])
            self._commands()  # a stream that is far too long fails early

    def end(self) -> tuple[bytes, list[parser.Knot]]:
        self.stream.interrupt(wait=False)
        return self._commands(), self._knots

    def _commands(self) -> bytes:
        commands = self.stream.to_bytes()
        if len(commands) > _MAX_COMMAND_BYTES:
            raise UnsupportedError(
                f"the model needs more than the {_MAX_COMMAND_BYTES} bytes of commands that the "
                "NPU can run; use a smaller input, or smaller kernels"
            )
        return commands

    def _knot(self, op: KL520Op, layer: Operator) -> parser.Knot:
        x, y = (self.described(t, address=self.address(t)) for t in (*op.inputs, op.output))
        number = knot_number(layer, x.shape, y.shape)
        return parser.Knot(
            op.name, dict(KL520_OPERATORS)[number], number, (x,), (y,), op_type=number
        )

    def _gather(
        self, stage: ChainStage[KL520Op], number: int, following: tuple[PlannedTensor[Layout], ...]
    ) -> int:
        """Load what is not on the chip. The result is the bank for `Band`."""
        op = stage.op
        banks = [
            0 if load else self._banks[t] for t, load in zip(op.inputs, stage.loads, strict=True)
        ]
        for index, tensor in enumerate(op.inputs):
            if not banks[index]:
                banks[index] = other_bank(max(banks) or self._last_bank)
                self._load(op, tensor, stage.input_rows[number], banks[index])
        self._banks = dict(zip(op.inputs, banks, strict=True))
        if op.mode != ADD:
            return banks[0]
        kept = next((index for index, t in enumerate(op.inputs) if t in following), 1)
        self._banks = {op.inputs[kept]: banks[kept]}
        return other_bank(banks[kept])

    def _run(self, stage: ChainStage[KL520Op], band: Band, weights_address: int) -> None:
        op, result = stage.op, stage.op.output
        if op.weight_bytes:
            self.stream.fetch(weights_address, op.weight_bytes)
            self.fetched_bytes += op.weight_bytes
        self.stream.compute(band)
        self._banks[result] = self._last_bank = band.result_bank
        self._band_starts[result] = band.rows[0]
        for whole, channel in [(result, 0)] * stage.stores + result.sinks:
            address, pitch, view = self._transfer(op, result, band.rows, whole, channel)
            self.stream.store(address, pitch, view, band.result_bank)
            self.written_bytes += view.lines * view.line_bytes

    def _load(self, op: KL520Op, tensor: PlannedTensor[Layout], rows: Rows, bank: int) -> None:
        if op.reads_column:
            address, pitch, view = self.address(tensor), ENTRY_BYTES, op.input_view(tensor.rows)
        else:
            address, pitch, view = self._transfer(
                op, tensor, rows, tensor.owner, tensor.first_channel
            )
        from_input = op.mode == CONV_RGBA
        self.stream.load(
            address - from_input * PLACEHOLDERS["input"], pitch, view, bank, from_input
        )
        self.read_bytes += view.lines * view.line_bytes

    def _transfer(
        self,
        op: KL520Op,
        tensor: PlannedTensor[Layout],
        rows: Rows,
        whole: PlannedTensor[Layout],
        channel: int,
    ) -> tuple[int, int, View]:
        """The address, pitch and view for rows of a tensor that starts at `channel` of `whole`."""
        count = rows[1] - rows[0]
        view = tensor.layout.transfer_view(count)
        if view is None:
            raise ValueError(f"{count} rows of {tensor.name} were planned for one transfer")
        address = self.address(whole) + rows[0] * whole.row_bytes
        address += channel * ENTRY_BYTES * whole.layout.width
        pitch = view.line_bytes if whole is tensor or count == 1 else whole.row_bytes
        self.note(op, *inferred.transfer_forms(view, pitch))
        return address, pitch, view
