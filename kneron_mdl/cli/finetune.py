"""`kneron-mdl finetune`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kneron_mdl._support.guard import note_output
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import (
    OUTPUT,
    PATH,
    chip_option,
    model_option,
    output_option,
    progress_display,
)
from kneron_mdl.cli._compiler_options import pixel_options
from kneron_mdl.cli._image_options import given_fields, image_options
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.compiler.training.options import LOSSES, OPTIMIZERS, REDUCTIONS, TrainingOptions
from kneron_mdl.dram_formats import Preprocessing

if TYPE_CHECKING:
    from kneron_mdl.compiler import Epoch

_BAR_WIDTH = 30


def _layers(ctx: click.Context, param: click.Parameter, value: str) -> int | str:
    if value != "all" and not value.isdecimal():
        raise click.BadParameter('a number, or "all"')
    return value if value == "all" else int(value)


def _setting(name: str, kind: Any, help: str) -> Any:
    default = getattr(TrainingOptions, name.replace("-", "_"))
    return click.option(f"--{name}", type=kind, default=default, show_default=True, help=help)


@click.command("finetune")
@click.argument("file", type=PATH)
@click.argument("pictures", type=PATH)
@output_option("output", "The NEF to write.", required=True)
@model_option
@chip_option("target", "A source network: the chip to compile it for.  [default: KL520]")
@click.option("--epochs", type=click.IntRange(1), default=10, show_default=True)
@click.option(
    "--layers",
    default="1",
    show_default=True,
    callback=_layers,
    metavar="N|all",
    help="How many of the last layers with weights learn; 1 is the new head alone.",
)
@click.option(
    "--validation",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.2,
    show_default=True,
    help="The share of each class that is kept out of training, to measure with.",
)
@_setting("learning-rate", float, "Lower it when the loss grows.")
@_setting("batch-size", click.IntRange(1), "Pictures for each update.")
@_setting("optimizer", click.Choice(OPTIMIZERS), "How the weights are updated.")
@_setting("loss", click.Choice(LOSSES), "What training makes small.")
@_setting("reduction", click.Choice(REDUCTIONS), "Of the loss over a batch.")
@_setting("seed", click.IntRange(0), "For the new head, the split and the order of pictures.")
@click.option(
    "--checkpoint", type=OUTPUT, help="Keep the state here, and go on from it if it exists."
)
@click.option("--onnx", type=OUTPUT, help="Also export the result to this ONNX file.")
@pixel_options
@image_options
@sigterm_as_ctrl_c()
def command(
    file: Path,
    pictures: Path,
    output: Path,
    model_id: int | None,
    target: str | None,
    epochs: int,
    validation: float,
    checkpoint: Path | None,
    onnx: Path | None,
    preprocessing: Preprocessing,
    **settings: Any,
) -> None:
    """Teach a classifier new classes. PICTURES has one subfolder for each."""
    pixels = {name: settings.pop(name) for name in ("mean", "std", "bgr")}
    options = TrainingOptions(**settings)
    from kneron_mdl.compiler.training.finetuning import finetune, labels_path

    note_output(labels_path(output))
    with progress_display() as progress:
        result = finetune(
            file,
            pictures,
            options,
            epochs=epochs,
            validation=validation,
            preprocessing=preprocessing if given_fields(preprocessing) else None,
            model_id=model_id,
            checkpoint=checkpoint,
            progress=progress,
            **pixels,
            target=target,
        )
    _show_curve(result.history)
    labels = result.save(output)
    click.echo(f"Learnt {len(result.labels)} classes from {result.pictures} pictures.")
    click.echo(f"Wrote {printable(output)} and {printable(labels)}.")
    if onnx:
        result.trainer.export_onnx(onnx)
        click.echo(f"Wrote {printable(onnx)}.")


def _show_curve(history: Sequence["Epoch"]) -> None:
    largest = max(epoch.loss for epoch in history) or 1
    click.echo(f"epoch      loss  {'':{_BAR_WIDTH}}  validation loss  accuracy")
    for epoch in history:
        bar = "#" * round(_BAR_WIDTH * epoch.loss / largest)
        line = f"{epoch.number:5}  {epoch.loss:8.4f}  {bar:{_BAR_WIDTH}}"
        if epoch.validation_loss is not None:
            line += f"  {epoch.validation_loss:15.4f}  {epoch.validation_accuracy:8.1%}"
        click.echo(line.rstrip())
