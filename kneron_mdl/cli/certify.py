"""`kneron-mdl certify`: a board's arithmetic against the simulator's."""

import json
from pathlib import Path

import click
from click.core import ParameterSource

from firmware_bridge.board_test import FormsCertificate, certify_compiler
from firmware_bridge.certification import STYLES, Certificate, certify, certify_saved
from firmware_bridge.rule_search import RULING_OUT
from kneron_mdl._support.files import atomic_writer
from kneron_mdl._support.notices import printable
from kneron_mdl._support.progress import Progress
from kneron_mdl.cli._common import (
    NUMBER,
    PATH,
    chip_option,
    json_option,
    output_option,
    progress_display,
)
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.reports.agreement import describe_certificate, describe_forms

_FOR_BOARDS = ("device", "runs", "seed")
_FAILURES = {
    "other-rules": "the board follows other rules than the simulator; please send us the report",
    "unexplained": "the board differs from the simulator, and no rules that were tried explain it",
    "unstable": "the board gave two different results for one input; check its power and cable",
}


@click.command("certify")
@click.argument("file", type=PATH, required=False)
@click.option("--device", default="usb", show_default=True, help="The board.")
@chip_option("target", "Without a FILE: the board's chip, unless USB tells it.")
@click.option(
    "--saved",
    type=(PATH, PATH),
    multiple=True,
    metavar="INPUT OUTPUT",
    help="In place of a board: an input, and the raw output that a board gave for it. "
    "Repeat it for more.",
)
@click.option("--model", "model_id", type=NUMBER, help="Use only this model.")
@output_option("out", "The report.", default="certify.json", show_default=True)
@click.option(
    "--runs",
    type=click.IntRange(1, 1000),
    default=len(STYLES),
    show_default=True,
    help="Inputs for each model.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
@click.option(
    "--tries",
    type=click.IntRange(0),
    default=500,
    show_default=True,
    help="Simulations to spend on finding other rules; 0 only compares.",
)
@json_option
@sigterm_as_ctrl_c()
def command(
    file: Path | None,
    device: str,
    target: str | None,
    saved: tuple[tuple[Path, Path], ...],
    model_id: int | None,
    out: Path,
    runs: int,
    seed: int,
    tries: int,
    as_json: bool,
) -> None:
    """Compare a board's arithmetic with the simulator's. The exit status is 1 if they differ.

    Without a FILE it compiles small models of its own, and says which generated forms hold.
    The report holds none of a FILE's weights and outputs.
    """
    given = click.get_current_context().get_parameter_source
    if saved and any(given(name) is ParameterSource.COMMANDLINE for name in _FOR_BOARDS):
        raise click.UsageError("--saved takes the place of --device, --runs and --seed")
    if saved and file is None:
        raise click.UsageError("--saved needs the FILE that the board ran")
    if file and target:
        raise click.UsageError("a FILE names its chip, so it takes no --target")
    inputs = [*filter(None, [file]), *(path for pair in saved for path in pair)]
    result: Certificate | FormsCertificate
    with atomic_writer(out, inputs) as report, progress_display() as display:
        progress = _explaining(display)
        if file is None:
            result = certify_compiler(
                device, target, model_id, runs=runs, seed=seed, tries=tries, progress=progress
            )
        elif saved:
            result = certify_saved(file, saved, model_id, tries=tries, progress=progress)
        else:
            result = certify(
                file, device, model_id, runs=runs, seed=seed, tries=tries, progress=progress
            )
        text = json.dumps(result.to_json(), indent=2)
        report.write(text.encode() + b"\n")
    shown = (
        describe_certificate(result) if isinstance(result, Certificate) else describe_forms(result)
    )
    click.echo(text if as_json else f"{shown}\nReport: {printable(out)}")
    if result.verdict in _FAILURES:
        raise click.ClickException(_FAILURES[result.verdict])


def _explaining(progress: Progress) -> Progress:
    """The last stage takes most of the time, so say why before it starts."""

    def report(stage: str, done: int, total: int) -> None:
        if stage == RULING_OUT and not done:
            click.echo(
                f"Found rules that give every value of the board. Checking whether {total} other "
                "choices do too takes minutes on a large model; --tries 0 only compares.",
                err=True,
            )
        progress(stage, done, total)

    return report
