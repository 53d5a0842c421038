"""Planned chains to a command stream and its weights."""

from collections.abc import Mapping

from kneron_mdl.compiler.planning.memory import WorkBuffer
from kneron_mdl.compiler.planning.ops import Rows, Tensor
from kneron_mdl.compiler.planning.tiling import Chain, Stage
from kneron_mdl.compiler.targets.base import InferredUse
from kneron_mdl.compiler.targets.kl520 import inferred
from kneron_mdl.compiler.targets.kl520.banks import fits
from kneron_mdl.compiler.targets.kl520.commands import Band, Stream, other_bank
from kneron_mdl.compiler.targets.kl520.geometry import ENTRY_BYTES, Layout, View
from kneron_mdl.compiler.targets.kl520.ops import KL520Op
from kneron_mdl.compiler.targets.kl520.weights import records_of
from kneron_mdl.npu_sim.kl520.records import ADD, CONV_RGBA
from kneron_mdl.parser import PLACEHOLDERS


class Emitter:
    """Writes chains in turn, against the placeholder addresses, and counts what they move."""

    def __init__(self, work: WorkBuffer, edges: Mapping[Tensor[Layout], int]) -> None:
        self.stream = Stream()
        self.weights = bytearray()
        self.read_bytes = self.written_bytes = self.fetched_bytes = 0
        self.inferred: dict[InferredUse, None] = {}
        self._work = work
        self._edges = edges
        self._band_starts: dict[Tensor[Layout], int] = {}
        self._banks: dict[Tensor[Layout], int] = {}
        self._last_bank = 2

    def address(self, tensor: Tensor[Layout]) -> int:
        """Of row 0, even if the buffer holds only the current band."""
        if tensor.is_edge:
            return self._edges[tensor]
        buffer = self._work.buffers[tensor]
        skipped = self._band_starts[tensor] if buffer.one_band else 0
        return int(PLACEHOLDERS["work"] + buffer.offset - skipped * tensor.row_bytes)

    def add(self, chain: Chain[KL520Op]) -> None:
        for stage in chain:
            self._note(stage.op, *inferred.forms_of(stage.op))
        if chain[0].op.is_knot:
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

    def _gather(
        self, stage: Stage[KL520Op], number: int, following: tuple[Tensor[Layout], ...]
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

    def _run(self, stage: Stage[KL520Op], band: Band, weights_address: int) -> None:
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

    def _load(self, op: KL520Op, tensor: Tensor[Layout], rows: Rows, bank: int) -> None:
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
        self, op: KL520Op, tensor: Tensor[Layout], rows: Rows, whole: Tensor[Layout], channel: int
    ) -> tuple[int, int, View]:
        """The address, pitch and view for rows of a tensor that starts at `channel` of `whole`."""
        count = rows[1] - rows[0]
        view = tensor.layout.transfer_view(count)
        if view is None:
            raise ValueError(f"{count} rows of {tensor.name} were planned for one transfer")
        address = self.address(whole) + rows[0] * whole.row_bytes
        address += channel * ENTRY_BYTES * whole.layout.width
        pitch = view.line_bytes if whole is tensor or count == 1 else whole.row_bytes
        self._note(op, *inferred.transfer_forms(view, pitch))
        return address, pitch, view

    def _note(self, op: KL520Op, *forms: str) -> None:
        self.inferred |= dict.fromkeys(InferredUse(op.name, form) for form in forms)
