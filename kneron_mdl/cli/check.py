"""`kneron-mdl check`."""

import json
from pathlib import Path

import click

from kneron_mdl.cli._common import PATH, chip_option, json_option
from kneron_mdl.cli._compiler_options import (
    Shapes,
    end_at_option,
    inferred_modes_option,
    input_shape_option,
)
from kneron_mdl.compiler.targets import DEFAULT_TARGET, find_target


@click.command("check")
@click.argument("model", type=PATH)
@chip_option("target", "The chip to check for.", default=DEFAULT_TARGET, show_default=True)
@inferred_modes_option
@input_shape_option
@end_at_option
@json_option
def command(
    model: Path,
    target: str,
    inferred_modes: bool,
    input_shapes: Shapes,
    end_at: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say for each operator of an ONNX or TFLite MODEL where it can run on the chip, and why.

    npu is the accelerator, knot is a routine of the firmware, and host is your application.
    """
    from kneron_mdl.compiler import CompileOptions, check_model
    from kneron_mdl.reports.compilation import check_text, describe_check

    chip = find_target(target, inferred_modes=inferred_modes)
    result = check_model(model, CompileOptions(input_shapes, end_at), target=chip)
    click.echo(json.dumps(describe_check(result), indent=2) if as_json else check_text(result))
