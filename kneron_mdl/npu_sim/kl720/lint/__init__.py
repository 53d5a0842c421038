"""The rules that every real KL720 stream obeys. docs/internals.md lists them by number.

Which of them the chip enforces is unknown.
"""

from collections.abc import Collection

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720.lint import fields, frame, memory, weights
from kneron_mdl.npu_sim.kl720.lint.steps import ConvCommand, Verdicts, read_steps
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.parser.model import Model

KEEPS_MEMORY_AT_STOP = True


def check(model: Model, faults: Faults, waived: Collection[str] = ()) -> None:
    """Note in `faults` every broken rule whose number is not `waived`."""
    steps = read_steps(model)
    # What a step of an unseen mode reads and writes is not certain, so no verdict on it is.
    certain = all(step.is_known and all(x.is_seen for x in step.pfuncs) for step in steps)
    verdicts = Verdicts(faults, certain, waived)
    frame.check(model, steps, verdicts)
    for step in steps:
        fields.check(step, verdicts)
    memory.check(model, steps, verdicts)
    weights.check(model, steps, verdicts)


def spoil_scratch(command: Command, chip: np.ndarray, mark: int) -> None:
    """Put `mark` into the items of `chip`, one for each entry, that partial sums overwrite."""
    if command.name == "CONV" and (area := ConvCommand(command).partial_sums):
        chip.reshape(-1, COLUMNS)[:, area.column_numbers()] = mark
