"""`kneron-mdl quantize`."""

from pathlib import Path
from typing import Any

import click

from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH, output_option, progress_display
from kneron_mdl.cli._compiler_options import source_options
from kneron_mdl.compiler.quantization.options import HOST_MODES


@click.command("quantize")
@click.argument("model", type=PATH)
@output_option("output", "The ONNX file to write.", required=True)
@click.option(
    "--mode",
    type=click.Choice(HOST_MODES),
    default=HOST_MODES[0],
    show_default=True,
    help="wo stands for weights only, and needs no calibration.",
)
@click.option(
    "--calibration",
    "data",
    metavar="DATA",
    type=PATH,
    help="A folder of pictures or a .npy of stacked float inputs.",
)
@source_options
def command(model: Path, output: Path, mode: str, data: Path | None, **choices: Any) -> None:
    """Write an ONNX or TFLite MODEL as standard quantised ONNX, for running on the host.

    For the NPU, use compile.
    """
    from kneron_mdl.compiler import CompileOptions, quantize_onnx

    with progress_display() as progress:
        quantize_onnx(
            model, mode, data, CompileOptions(**choices), output=output, progress=progress
        )
    click.echo(printable(f"Wrote {output} ({mode}, {output.stat().st_size:,} bytes)."))
