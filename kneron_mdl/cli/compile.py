"""`kneron-mdl compile`."""

import json
from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.guard import note_output
from kneron_mdl.cli._common import (
    NUMBER,
    OUTPUT,
    PATH,
    chip_option,
    json_option,
    output_option,
    progress_display,
)
from kneron_mdl.cli._compiler_options import inferred_modes_option, is_given, source_options
from kneron_mdl.cli._image_options import given_fields
from kneron_mdl.compiler.quantization.options import METHODS, Quantization
from kneron_mdl.compiler.targets import DEFAULT_TARGET, PREFERENCES, find_target
from kneron_mdl.reports import compilation


@click.command("compile")
@click.argument("files", metavar="MODEL...", nargs=-1, required=True, type=PATH)
@click.option(
    "--calibration",
    "data",
    metavar="DATA",
    type=PATH,
    multiple=True,
    required=True,
    help="A folder of pictures or a .npy of stacked float inputs; once, or once a model.",
)
@output_option("output", "The NEF to write.", required=True)
@click.option(
    "--tail",
    "tails",
    metavar="T.onnx",
    type=OUTPUT,
    multiple=True,
    help="Write what is cut off: from the NEF's outputs to the model's own. Once a model.",
)
@chip_option("target", "The chip to compile for.", default=DEFAULT_TARGET, show_default=True)
@inferred_modes_option
@click.option(
    "--model-id",
    "ids",
    type=NUMBER,
    multiple=True,
    help="Once a model.  [default: those of a NEF; otherwise 32768, 32769, ...]",
)
@source_options
@click.option(
    "--method",
    type=click.Choice(METHODS),
    default=Quantization.method,
    show_default=True,
    help="How ranges are calibrated; mse is the least error.",
)
@click.option(
    "--percentile",
    type=click.FloatRange(90, 100),
    default=Quantization.percentile,
    show_default=True,
    help="For --method percentile.",
)
@click.option(
    "--equalize/--no-equalize", default=True, help="Give each inner channel its own scale."
)
@click.option(
    "--bias-correction/--no-bias-correction",
    default=True,
    help="Cancel the mean error of rounded weights.",
)
@click.option(
    "--ramp-snr",
    metavar="DB",
    type=click.FloatRange(0, 60),
    help="How closely ramps follow curves and products; less is faster.  [default: 23 to 36]",
)
@click.option(
    "--preference",
    type=click.Choice(PREFERENCES),
    default=PREFERENCES[0],
    show_default=True,
    help="Least time on the chip, least memory there, or quickest planning.",
)
@click.option("--layers", is_flag=True, help="List the signal-to-noise ratio of every layer.")
@json_option
def command(
    files: tuple[Path, ...],
    data: tuple[Path, ...],
    output: Path,
    tails: tuple[Path, ...],
    target: str,
    inferred_modes: bool,
    ids: tuple[int, ...],
    preference: str,
    layers: bool,
    as_json: bool,
    **choices: Any,
) -> None:
    """Compile ONNX or TFLite models to a NEF, or move the models of a NEF to another chip.

    A host-only tail, such as a softmax, is cut off and reported.
    """
    from kneron_mdl.compiler import compiling
    from kneron_mdl.compiler.moving import CompiledSource, compiled_sources
    from kneron_mdl.data.description import description_path

    chip = find_target(target, inferred_modes=inferred_modes)
    models: list[CompiledSource | Path] = []
    for file in files:
        models += [*compiled_sources(file)] or [file]
    ids = ids or tuple(
        each.model.id if isinstance(each, CompiledSource) else number
        for number, each in enumerate(models, compiling.DEFAULT_MODEL_ID)
    )
    if len(set(ids)) != len(models) or len(ids) != len(models):
        raise click.UsageError(f"give {len(models)} different --model-id, or none")
    if len(data) not in (1, len(models)):
        raise click.UsageError("give --calibration once, or once for each model")
    if len(tails) not in (0, len(models)):
        raise click.UsageError("give --tail once for each model, or not at all")
    note_output(description_path(output))
    options = compiling.CompileOptions(**_fields(choices), split_outputs=bool(tails))
    sources = zip(ids, models, data * (len(models) // len(data)), strict=True)
    jobs = {key: (model, samples, options) for key, model, samples in sources}
    with progress_display() as progress:
        result = compiling.compile_models(
            jobs, target=chip, preference=preference, progress=progress
        )
    contents = [result.models[key].tail() for key in ids] if tails else []
    result.save(output)
    for path, content in zip(tails, contents, strict=True):
        write_atomically(path, content)
    report = compilation.describe(result, output)
    click.echo(json.dumps(report, indent=2) if as_json else compilation.text(report, layers))


def _fields(choices: dict[str, Any]) -> dict[str, Any]:
    if is_given("percentile") and not is_given("method"):
        choices["method"] = "percentile"
    if not given_fields(choices["preprocessing"]):
        choices["preprocessing"] = None
    names = ("method", "percentile", "equalize", "bias_correction", "ramp_snr")
    quantization = Quantization(**{name: choices.pop(name) for name in names})
    return {**choices, "quantization": quantization}
