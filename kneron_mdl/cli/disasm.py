"""`kneron-mdl disasm`."""

from pathlib import Path

import click

from kneron_mdl._support.files import write_atomically
from kneron_mdl.cli._common import PATH, chip_option, model_option, output_option
from kneron_mdl.npu_sim import disassemble
from kneron_mdl.npu_sim.program import check_readable
from kneron_mdl.parser import load


@click.command("disasm")
@click.argument("file", type=PATH)
@model_option
@chip_option("target", "FILE is a bare command.bin for this chip, such as KL520.")
@output_option("output", "Write the listing here instead of printing it.")
def command(file: Path, model_id: int | None, target: str | None, output: Path | None) -> None:
    """List a model's NPU commands. `asm` turns the listing back into the same bytes."""
    if target:
        listing = disassemble(target, file.read_bytes())
    else:
        model = load(file).model(model_id)
        check_readable(model)
        listing = disassemble(model.target, model.commands)
    if output:
        write_atomically(output, listing.encode(), [file])
    else:
        click.echo(listing, nl=False)
