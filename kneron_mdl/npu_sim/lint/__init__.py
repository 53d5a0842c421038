"""Faults in a command stream that a simulator would hide and a board would not.

The simulator starts with zeroed memory and runs one command at a time. The chip does neither.
"""

from types import ModuleType

from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.lint.faults import Faults
from kneron_mdl.npu_sim.lint.flow import Flow
from kneron_mdl.npu_sim.lint.races import Races
from kneron_mdl.npu_sim.program import check_readable, chip_module, decode
from kneron_mdl.npu_sim.steps import DramCopy, Stop
from kneron_mdl.parser import Finding, Model
from kneron_mdl.parser.relocation import with_separate_buffers

__all__ = ["lint"]


def lint(model: Model) -> list[Finding]:
    """Check memory limits, reads of what was never written, and units that could collide.

    A sound stream gives no findings. Each kind of fault is listed once, with its first place.
    """
    check_readable(model)
    model = with_separate_buffers(model)
    faults, rules = Faults(model.id), chip_module(model.target, "lint")
    try:
        if rules:
            rules.check(model, faults)
        _follow_data(model, faults, rules)
    except (FormatError, UnsupportedError) as error:
        return [*faults.findings(), _stopped(model, error)]
    return faults.findings()


def _follow_data(model: Model, faults: Faults, rules: ModuleType | None) -> None:
    steps = iter(decode(model).steps)
    if len(model.schedule) > 1:
        raise UnsupportedError("data is not followed from one core to the next")
    flow, races = Flow(model, faults, rules), Races(model, faults)
    step = next(steps, None)
    for command in execution_order(model.target, model.commands):
        if command.name == "SYNC":
            races.barrier()
        elif command.name == "INTR":
            races.interrupt(command)
            if not isinstance(step, Stop):
                flow.end(command)
                return
            flow.stop(command)
            step = next(steps, None)
        elif step and not isinstance(step, Stop) and step.offset == command.offset:
            if isinstance(step, DramCopy):
                raise UnsupportedError("copies within DRAM are not followed")
            races.start(command, flow.run(command, step))
            step = next(steps, None)


def _stopped(model: Model, error: Exception) -> Finding:
    if isinstance(error, UnsupportedError):
        message = "the flow of data is not checked, as the stream has features of unknown meaning"
        if len(model.schedule) > 1:
            message = "the flow of data from one core to the next is not checked"
        return Finding("note", message, model.id)
    return Finding("error", str(error).removeprefix(f"model {model.id}").lstrip(":, "), model.id)
