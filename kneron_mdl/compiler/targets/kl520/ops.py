"""An operation in one of the KL520's modes, and the on-chip memory that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kneron_mdl.compiler.planning.ops import Op, PlannedTensor, Rows
from kneron_mdl.compiler.planning.tiling import ChainDraft, ChainStage
from kneron_mdl.compiler.targets.kernels import pass_count
from kneron_mdl.compiler.targets.kl520 import geometry
from kneron_mdl.compiler.targets.kl520.dense import DenseInput
from kneron_mdl.compiler.targets.kl520.geometry import BANK_COLUMNS, Layout, View
from kneron_mdl.core.chips import KL520
from kneron_mdl.graph import Conv, FixedFinish, Layer, Pass
from kneron_mdl.npu_sim.kl520.records import CONV1, CONV3, DENSE, DEPTHWISE, record_size
from kneron_mdl.npu_sim.kl520.timing import TIMING
from kneron_mdl.npu_sim.steps import Shape

NO_COMMAND = -1  # in place of a mode, for a knot, a concat or a slice
_GROUP_SIZES = (16, 8, 4, 2, 1)


@dataclass(eq=False, kw_only=True)
class KL520Op(Op[Layout]):
    """One CONV command, or all the passes of a large kernel."""

    mode: int

    @cached_property
    def dense_input(self) -> DenseInput:
        return DenseInput(self.inputs[0].shape, self.inputs[0].layout.format)

    @cached_property
    def reads_column(self) -> bool:
        """Whether it loads its input from DRAM as a single column of entries."""
        return self.mode == DENSE and self.dense_input.is_column

    @cached_property
    def passes(self) -> tuple[int, int]:
        """Along the rows and along the columns."""
        return pass_count(self.kernel[0]), pass_count(self.kernel[1])

    @cached_property
    def in_passes(self) -> bool:
        return self.passes != (1, 1)

    @cached_property
    def record_inputs(self) -> int:
        """The input channels of a record, or its bytes in a dense layer."""
        if self.mode == DENSE:
            return geometry.ENTRY_BYTES * self.dense_input.entries
        return 1 if self.mode == DEPTHWISE else self.inputs[0].shape[0]

    @cached_property
    def weight_bytes(self) -> int:
        if self.layer is None or self.mode == NO_COMMAND:
            return 0
        count = self.output.shape[0] * self.passes[0] * self.passes[1]
        return count * record_size(self.mode, self.record_inputs)

    def work(self, read: int, made: int) -> Iterator[tuple[Layer, Shape]]:
        channels, _, columns = self.inputs[0].shape
        yield self.layer or Pass("", (), (), FixedFinish.neutral(1)), (channels, read, columns)

    def input_view(self, rows: int) -> View:
        source = self.inputs[0]
        if self.reads_column:
            return View(1, source.size // geometry.ENTRY_BYTES)
        return source.layout.compute_view(rows)

    def scratch(self, input_rows: int, rows: Rows, group: int = 1) -> View | None:
        """The area for the partial sums of a band, with `group` output channels at a time."""
        if not isinstance(self.layer, Conv):
            return None
        top, left, bottom, right = self.band_pads(rows)
        height = input_rows + top + bottom + 3 * (self.passes[0] - 1)
        width = self.inputs[0].shape[2] + left + right + 3 * (self.passes[1] - 1)
        return geometry.scratch_view(height, width, 8 if self.mode in (CONV3, CONV1) else 16, group)

    @cached_property
    def group_sizes(self) -> tuple[int, ...]:
        """How many output channels may share the scratch area, the largest number first."""
        channels = self.output.shape[0]
        if not self.in_passes:
            return (1,)
        if self.mode == DEPTHWISE:
            return (channels,)
        return tuple(dict.fromkeys(min(size, channels) for size in _GROUP_SIZES))

    def fits(self, input_rows: int, rows: Rows, group: int) -> bool:
        """Whether one band fits into the banks and into the register fields."""
        made = rows[1] - rows[0]
        if input_rows < 1 or (input_rows > geometry.SEEN_ROWS and not self.is_global):
            return False
        last_group = (self.output.shape[0] - 1) // group * group
        if self.in_passes and last_group * made > geometry.MAX_LINE_OFFSET:
            return False
        scratch = self.scratch(input_rows, rows, group)
        result = self.output.layout.compute_view(made).columns + (scratch.columns if scratch else 0)
        return max(result, self.input_view(input_rows).columns) <= BANK_COLUMNS


def fits(stage: ChainStage[KL520Op], group: int) -> bool:
    """Whether every band fits, with `group` output channels at a time."""
    return all(stage.op.fits(read, rows, group) for read, rows in stage.distinct_bands())


class BankDraft(ChainDraft[KL520Op]):
    """Each bank holds one tensor, so an operation finds on the chip only the result and the input
    of the one before it, and only if it wants exactly those rows."""

    chip, timing = KL520, TIMING

    def fits(self, stage: ChainStage[KL520Op]) -> bool:
        return fits(stage, stage.op.group_sizes[-1])

    def can_transfer(self, tensor: PlannedTensor[Layout], rows: int) -> bool:
        return tensor.layout.transfer_view(rows) is not None

    def hand_over(self, stage: ChainStage[KL520Op]) -> None:
        if not self.stages or self.stages[-1].op.reads_column:
            return
        op, after = stage.op, self.stages[-1]
        left = {op.output: stage.output_rows}
        if not op.reads_column:
            # An add overwrites one operand, which is never the one that is read next.
            kept = next((t for t in op.inputs if t in after.op.inputs), op.inputs[0])
            left[kept] = stage.input_rows
        for index, tensor in enumerate(after.op.inputs):
            if left.pop(tensor, None) == after.input_rows:
                self.cancel_load(after, index)
