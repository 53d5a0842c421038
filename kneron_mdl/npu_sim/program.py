"""A model's commands as checked steps, and what they rely on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from kneron_mdl._support.notices import warn
from kneron_mdl.core.chips import CHIPS, find_chip
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.npu_sim.decoder import DecodedStream, Decoder, LayerOutline, Use
from kneron_mdl.npu_sim.isa import instruction_set
from kneron_mdl.npu_sim.rules import CHOICES, Rules
from kneron_mdl.npu_sim.steps import Stop
from kneron_mdl.parser import Model, require_runnable
from kneron_mdl.parser.model import all_cores
from kneron_mdl.parser.relocation import with_separate_buffers

_LISTED_LAYERS = 20
SIMULATED_CHIPS = tuple(chip.name for chip in CHIPS if chip.simulator)


@dataclass(frozen=True)
class Survey:
    """What a model's commands rely on. Each feature comes with the places that use it."""

    evidence: str  # for the chip, the features below aside: "board" or "spec"
    missing: Mapping[str, Sequence[Use]]  # of unknown meaning: the model cannot run
    unconfirmed: Mapping[str, Sequence[Use]]  # it runs, but no board result covers these
    outline: Sequence[LayerOutline] = ()  # the layers, on chips whose commands alone show them


def check_readable(model: Model) -> None:
    """Raise unless the model's commands are in the clear and in a known instruction set."""
    instruction_set(model.target)
    require_runnable(model)


def chip_module(target: str, name: str) -> ModuleType | None:
    """The module `name` in the folder that the chip names as its simulator, if there is one."""
    folder = find_chip(target).simulator
    path = f"kneron_mdl.npu_sim.{folder}.{name}"
    return import_module(path) if folder and find_spec(path) else None


def decoder_class(target: str) -> type[Decoder]:
    """The decoder of a chip that is simulated."""
    module = chip_module(target, "decoder")
    if module is None:
        raise UnsupportedError(f"the {target} is not simulated")
    decoder: type[Decoder] = module.DECODER
    return decoder


def candidates(target: str) -> dict[str, tuple[str, ...]]:
    """The rules that bear on a chip, each with its choices, the simulator's own first."""
    open_rules = decoder_class(target).open_rules
    return {rule: choices for rule, choices in CHOICES.items() if rule in open_rules}


def _walk(model: Model, rules: Rules | None) -> DecodedStream:
    check_readable(model)
    model = with_separate_buffers(model)
    decoder, decoded = decoder_class(model.target), DecodedStream()
    for core in all_cores(model.schedule):
        if core.kind == "CPU" and not core.cores:
            decoded.steps += [Stop(0)] * len(core.knots)
        elif core.kind != "NPU" or core.cores:
            uses = decoded.missing.setdefault(f"a core of the kind {core.kind}", [])
            uses.append(Use(len(decoded.outline), 0))
        if core.kind == "NPU" or core.commands:
            own = replace(model, commands=core.commands, weights=core.weights, cpu_knots=core.knots)
            decoder(own, rules or Rules()).decode(decoded)
    return decoded


def survey(model: Model) -> Survey:
    """Find every unknown or unconfirmed feature of a model, without running it."""
    decoded = _walk(model, None)
    return Survey(
        decoder_class(model.target).evidence, decoded.missing, decoded.unconfirmed, decoded.outline
    )


def decode(model: Model, rules: Rules | None = None) -> DecodedStream:
    """The steps of a model, or an error that lists every feature it would need."""
    decoded = _walk(model, rules)
    if decoded.missing:
        lines = (f"\n  {what}: {describe_uses(uses)}" for what, uses in decoded.missing.items())
        raise UnsupportedError(
            f"model {model.id} cannot be simulated, because what the {model.target} does for "
            f"these is unknown:{''.join(lines)}"
        )
    if modes := [mode for mode in decoded.unconfirmed if mode in decoded.inferred]:
        warn(
            f"model {model.id} relies on what no real {model.target} file shows, so its results "
            f"are unverified: {'; '.join(modes)}"
        )
    return decoded


def describe_uses(uses: Sequence[Use]) -> str:
    """The layers that use a feature, in words."""
    numbers = sorted({use.layer for use in uses})
    layers = ", ".join(map(str, numbers[:_LISTED_LAYERS]))
    layers += f" and {len(numbers) - _LISTED_LAYERS} more" if numbers[_LISTED_LAYERS:] else ""
    if len(numbers) == 1:
        return f"layer {layers} (command at {uses[0].offset:#x})"
    return f"layers {layers} (first command at {uses[0].offset:#x})"
