"""`kneron-mdl compare`: one input on two devices, or two saved results."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np

from firmware_bridge.comparison import compare_tensors, read_result
from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.running import infer, load_input
from kneron_mdl.cli._common import PATH, json_option, model_option
from kneron_mdl.cli._image_options import given_fields, image_options, size_option
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.inputs import Size
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.reports.agreement import describe_difference
from kneron_mdl.reports.run_results import without_nan
from kneron_mdl.runtime.session import Session


@click.command("compare")
@click.argument("first", metavar="FILE|RESULT", type=PATH)
@click.argument("rest", metavar="INPUT...|RESULT", type=PATH, nargs=-1, required=True)
@click.option("--device", "devices", multiple=True, help="Twice; or once, to compare with sim.")
@model_option
@image_options
@size_option
@click.option(
    "--tolerance", type=click.FloatRange(0), default=0.0, help="Differences up to this are equal."
)
@json_option
@sigterm_as_ctrl_c()
def command(
    first: Path,
    rest: tuple[Path, ...],
    devices: tuple[str, ...],
    model_id: int | None,
    preprocessing: Preprocessing,
    size: Size | None,
    tolerance: float,
    as_json: bool,
) -> None:
    """Find where two devices or two saved results differ. The exit status is 1 if they do.

    With --device, the model FILE runs the INPUT on both, and the stored integers are compared.
    Without, each RESULT is a .npy file or a folder from `run --out`.
    """
    if len(devices) > 2 or (not devices and len(rest) > 1) or np.isnan(tolerance):
        raise click.UsageError("give FILE INPUT with one or two --device, or two saved results")
    if devices:
        names = ("sim", *devices)[-2:]
        sides = [_run(first, model_id, name, rest, preprocessing, size) for name in names]
    else:
        names = (str(first), str(rest[0]))
        sides = [read_result(first), read_result(rest[0])]
    tensors = compare_tensors(sides[0], sides[1], tolerance)
    unequal = [tensor for tensor in tensors if not tensor.equal]
    if as_json:
        rows = list(map(asdict, tensors))
        click.echo(json.dumps(without_nan({"equal": not unequal, "sides": names, "tensors": rows})))
    else:
        click.echo("\n".join(f"{printable(t.name)}: {describe_difference(t)}" for t in tensors))
    if unequal:
        raise click.ClickException(
            printable(
                f"{names[0]} and {names[1]} differ in {len(unequal)} of {len(tensors)} tensor(s), "
                f"first in {unequal[0].name}"
            )
        )


def _run(
    file: Path,
    model_id: int | None,
    device: str,
    paths: Sequence[Path],
    preprocessing: Preprocessing,
    size: Size | None,
) -> dict[str, np.ndarray]:
    with Session(file, model_id, device) as session:
        if len(paths) != len(session.inputs):
            raise InputError(f"the model has {len(session.inputs)} inputs, but got {len(paths)}")
        preprocessing = replace(session.options.preprocessing, **given_fields(preprocessing))
        pairs = zip(paths, session.inputs, strict=True)
        inputs = [load_input(path, info, preprocessing, size) for path, info in pairs]
        outputs = infer(session, inputs, preprocessing)
    return {f"output_{index}": array for index, array in enumerate(outputs)}
