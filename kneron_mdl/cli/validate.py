"""`kneron-mdl validate`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from kneron_mdl.analysis.validation import validate
from kneron_mdl.cli._common import PATH, json_option
from kneron_mdl.core.errors import Error, FormatError
from kneron_mdl.parser import Finding
from kneron_mdl.reports import validation


@click.command("validate")
@click.argument("file", type=PATH)
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--quick", is_flag=True, help="Leave the NPU commands unchecked.")
@json_option
def command(file: Path, strict: bool, quick: bool, as_json: bool) -> None:
    """Check FILE: checksums, bounds, commands, the fit in memory, and the firmware it needs.

    The exit status is 0 only for a sound file.
    """
    try:
        result = validate(file, commands=not quick)
    except Error as error:
        if as_json:
            finding = asdict(Finding("error", str(error)))
            click.echo(json.dumps({"sound": False, "findings": [finding]}, indent=2))
        raise
    fatal = ("error", "warning") if strict else ("error",)
    failures = [finding for finding in result.findings if finding.severity in fatal]
    if as_json:
        click.echo(json.dumps(validation.describe(result), indent=2))
    else:
        click.echo(validation.text(str(file), result))
    if failures:
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        raise FormatError(f"{file} did not pass: {validation.finding_text(failures[0])}{more}")
    if not as_json:
        warnings = sum(finding.severity == "warning" for finding in result.findings)
        click.echo(f"The file is sound, with {warnings} warning(s)." if warnings else "OK: sound.")
