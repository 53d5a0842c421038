"""A model's commands as checked steps, and what they rely on."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.npu_sim.decoder import Program, Use
from kneron_mdl.npu_sim.isa import instruction_set
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.parser import Model, require_runnable

# For each chip that we simulate: its decoder, and how its results are known.
_CHIPS = {
    "KL520": ("kl520.decoder", "Kl520Decoder", "board"),
    "KL720": ("kl720.decoder", "Kl720Decoder", "spec"),
}
SIMULATED_CHIPS = tuple(_CHIPS)


@dataclass(frozen=True)
class Survey:
    """What a model's commands rely on. Each feature comes with the places that use it."""

    evidence: str  # for the chip, the features below aside: "board" or "spec"
    missing: Mapping[str, Sequence[Use]]  # of unknown meaning: the model cannot run
    unconfirmed: Mapping[str, Sequence[Use]]  # it runs, but no board result covers these


def check_readable(model: Model) -> None:
    """Raise unless the model's commands are in the clear and in a known instruction set."""
    instruction_set(model.target)
    require_runnable(model)


def _walk(model: Model, rules: Rules | None) -> Program:
    check_readable(model)
    module, name, _ = _CHIPS[model.target]
    decoder = getattr(importlib.import_module(f"kneron_mdl.npu_sim.{module}"), name)
    program: Program = decoder(model, rules or Rules()).decode()
    return program


def survey(model: Model) -> Survey:
    """Find every unknown or unconfirmed feature of a model, without running it."""
    program = _walk(model, None)
    evidence = _CHIPS[model.target][2]
    return Survey(evidence, program.missing, program.unconfirmed)


def decode(model: Model, rules: Rules | None = None) -> Program:
    """The steps of a model, or an error that lists every feature it would need."""
    program = _walk(model, rules)
    if program.missing:
        lines = (f"\n  {what}: {describe_uses(uses)}" for what, uses in program.missing.items())
        raise UnsupportedError(
            f"model {model.id} cannot be simulated, because what the {model.target} does for "
            f"these is unknown:{''.join(lines)}"
        )
    return program


def describe_uses(uses: Sequence[Use]) -> str:
    layers = ", ".join(str(use.layer) for use in uses)
    if len(uses) == 1:
        return f"layer {layers} (command at {uses[0].offset:#x})"
    return f"layers {layers} (first command at {uses[0].offset:#x})"
