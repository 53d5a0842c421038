"""What `validate` reports, as JSON values and as text."""

from dataclasses import asdict

from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.validation import Validation
from kneron_mdl.parser import Finding


def describe(result: Validation) -> dict[str, object]:
    """What `kneron-mdl validate --json` prints."""
    return {
        "sound": result.sound,
        "target": result.nef.target,
        "firmware": result.firmware,
        "checksums": result.checksums,
        "findings": [asdict(finding) for finding in result.findings],
    }


def text(name: str, result: Validation) -> str:
    """The file's facts, and a line for each finding."""
    nef = result.nef
    ids = ", ".join(str(model.id) for model in nef.models)
    lines = [
        f"{printable(name)}: {nef.kind} for the {nef.target}, model ids {ids}",
        f"Generation: {result.firmware}",
        f"Checksums tested: {result.checksums}",
        *(f"{finding.severity}: {finding_text(finding)}" for finding in result.findings),
    ]
    return "\n".join(lines)


def finding_text(finding: Finding) -> str:
    place = "" if finding.model_id is None else f"model {finding.model_id}: "
    return printable(place + finding.message)
