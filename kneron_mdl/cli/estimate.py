"""`kneron-mdl estimate`."""

import json
from pathlib import Path
from typing import Any

import click

from kneron_mdl.analysis import estimate
from kneron_mdl.cli._common import NUMBER, PATH, chip_option, json_option, progress_display
from kneron_mdl.cli._compiler_options import end_at_option, input_shape_option, pixel_options
from kneron_mdl.reports import estimates


@click.command("estimate")
@click.argument("file", type=PATH)
@click.option("--model", "model_id", type=NUMBER, help="Only the model with this id.")
@chip_option("target", "A source network: the chip to compile it for.  [default: KL520]")
@click.option(
    "--calibration",
    "data",
    type=PATH,
    metavar="DATA",
    help="A source network: calibrate on this, not on noise. It decides how many ramps curves get.",
)
@input_shape_option
@end_at_option
@pixel_options
@json_option
def command(
    file: Path,
    model_id: int | None,
    target: str | None,
    data: Path | None,
    as_json: bool,
    **source_choices: Any,
) -> None:
    """Say how fast FILE, a NEF or an ONNX or TFLite network, will run on the chip.

    Each layer gets its time, and whether arithmetic or DRAM bounds it. Pre-processing, CPU knots
    and the link to the host are not counted.
    """
    options = None
    if any(source_choices.values()):
        from kneron_mdl.compiler import CompileOptions

        options = CompileOptions(**source_choices)
    with progress_display() as progress:
        found = estimate(
            file, model_id, target=target, calibration=data, options=options, progress=progress
        )
    click.echo(
        json.dumps(estimates.describe(found), indent=2) if as_json else estimates.text(found)
    )
