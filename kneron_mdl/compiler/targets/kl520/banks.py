"""What fits into the KL520's two banks, and what one operation leaves there for the next.

Each bank holds one tensor, so an operation finds on the chip only the result and the input of the
one before it, and only if it wants exactly those rows.
"""

from kneron_mdl.compiler.planning.ops import Tensor
from kneron_mdl.compiler.planning.tiling import Draft, Stage
from kneron_mdl.compiler.targets.kl520.geometry import Layout
from kneron_mdl.compiler.targets.kl520.ops import KL520Op
from kneron_mdl.core.chips import KL520


def fits(stage: Stage[KL520Op], group: int) -> bool:
    """Whether every band fits, with `group` output channels at a time."""
    return all(stage.op.fits(read, rows, group) for read, rows in stage.distinct_bands())


class BankDraft(Draft[KL520Op]):
    chip = KL520

    def fits(self, stage: Stage[KL520Op]) -> bool:
        return fits(stage, stage.op.group_sizes[-1])

    def can_transfer(self, tensor: Tensor[Layout], rows: int) -> bool:
        return tensor.layout.transfer_view(rows) is not None

    def hand_over(self, stage: Stage[KL520Op]) -> None:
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
