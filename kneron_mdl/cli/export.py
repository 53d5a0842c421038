"""`kneron-mdl export`."""

from pathlib import Path

import click

from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH, model_option, output_option
from kneron_mdl.parser import load


@click.command("export")
@click.argument("file", type=PATH)
@output_option("output", "The ONNX file to write.", required=True)
@model_option
@click.option("--exact", is_flag=True, help="Reproduce the chip's arithmetic, bit for bit.")
@click.option("--plain", is_flag=True, help="Drop the saturations, leaving ordinary layers.")
def command(file: Path, output: Path, model_id: int | None, exact: bool, plain: bool) -> None:
    """Turn a compiled model back into ONNX, with float NCHW inputs and outputs.

    The default is a float graph with the chip's saturations. The model's licence still applies.
    """
    if exact and plain:
        raise click.UsageError("--exact and --plain exclude each other")
    model = load(file).model(model_id)
    from kneron_mdl.compiler.export import export_onnx

    mode = "exact" if exact else "plain" if plain else "float"
    exported = export_onnx(model, mode)
    write_atomically(output, exported.SerializeToString())
    click.echo(
        f"Wrote {printable(output)}: model {model.id}, {mode}, {len(exported.graph.node)} nodes."
    )
