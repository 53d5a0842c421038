"""Checking that a model file is sound, and that it will work on its chip."""

from collections.abc import Iterator
from dataclasses import dataclass

from kneron_mdl import cpu_ops, npu_sim, parser
from kneron_mdl.core.errors import Error, FormatError
from kneron_mdl.npu_sim.lint import lint
from kneron_mdl.npu_sim.program import describe_uses
from kneron_mdl.parser import Finding, Model, Nef
from kneron_mdl.parser.checks import firmware_needed
from kneron_mdl.parser.checksums import checksums
from kneron_mdl.parser.reader import Source


@dataclass(frozen=True)
class Validation:
    nef: Nef
    firmware: str  # the file's generation, and the firmware that it needs
    checksums: int  # how many the file has
    findings: tuple[Finding, ...]

    @property
    def sound(self) -> bool:
        return not any(finding.severity == "error" for finding in self.findings)


def validate(source: Source, commands: bool = True) -> Validation:
    """Check a file, with or without its command streams. Raises if it cannot be parsed at all."""
    nef = parser.load(source, verify=False)
    findings = parser.check(nef)
    for model in nef.models:
        findings += _knot_findings(model)
        if commands and _can_be_decoded(model):
            findings += _command_findings(model)
    return Validation(nef, firmware_needed(nef), len(checksums(nef)), tuple(findings))


def _can_be_decoded(model: Model) -> bool:
    try:
        parser.require_runnable(model)
    except Error:
        return False  # `parser.check` has given the reason
    return True


def _knot_findings(model: Model) -> Iterator[Finding]:
    for index, knot in enumerate(model.cpu_knots):
        label = f"knot {index} ({knot.operator})"
        if refusal := cpu_ops.firmware_refusal(model.target, knot):
            yield Finding("warning", f"{label} cannot run on stock firmware: {refusal}", model.id)
        elif cpu_ops.firmware_supports(model.target, knot) is None:
            message = f"{label}: which operators the {model.target} firmware has is not known"
            yield Finding("note", message, model.id)


def _command_findings(model: Model) -> Iterator[Finding]:
    if model.target not in npu_sim.SIMULATED_CHIPS:
        message = f"its commands are not checked: those of the {model.target} are not public"
        yield Finding("note", message, model.id)
        return
    if not any(model.commands):
        yield Finding("warning", "its command stream is blank, so it cannot run", model.id)
        return
    findings = lint(model)
    yield from findings
    if findings:  # only then can there be unknown features, and decoding again takes time
        yield from _unknown_features(model)


def _unknown_features(model: Model) -> Iterator[Finding]:
    try:
        missing = npu_sim.survey(model).missing
    except FormatError:
        return  # the linter has reported it
    except Error as error:
        yield Finding("warning", str(error), model.id)
        return
    for what, uses in missing.items():
        message = f"the simulator cannot check or run {what}: {describe_uses(uses)}"
        yield Finding("warning", message, model.id)
