"""The rules that every real KL720 stream obeys. docs/formats.md lists them by number.

Which of them the chip enforces is unknown.
"""

import numpy as np

from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720.lint import fields, frame, memory, weights
from kneron_mdl.npu_sim.kl720.lint.steps import ConvCommand, Rules, read_steps
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.parser.model import Model

KEEPS_MEMORY_AT_STOP = True


def check(model: Model, faults: Faults) -> None:
    """Note every broken rule in `faults`."""
    steps = read_steps(model)
    # What a step of an unseen mode reads and writes is not certain, so no verdict on it is.
    rules = Rules(faults, certain=all(step.is_seen for step in steps))
    frame.check(model, steps, rules)
    for step in steps:
        fields.check(step, rules)
    memory.check(model, steps, rules)
    weights.check(model, steps, rules)


def spoil_scratch(command: Command, chip: np.ndarray, mark: int) -> None:
    """Put `mark` into the items of `chip`, one for each entry, that partial sums overwrite."""
    if command.name == "CONV" and (area := ConvCommand(command).partial_sums):
        chip.reshape(-1, COLUMNS)[:, area.column_numbers()] = mark
