"""`kneron-mdl asm`."""

from pathlib import Path

import click

from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.text import decode_text
from kneron_mdl.cli._common import PATH, chip_option, output_option
from kneron_mdl.npu_sim import assemble


@click.command("asm")
@click.argument("listing", type=PATH)
@chip_option("target", "The chip, if the listing has no .target line.")
@output_option("output", "The command.bin to write.", required=True)
def command(listing: Path, target: str | None, output: Path) -> None:
    """Assemble a listing, as `disasm` prints it, into NPU commands."""
    stream = assemble(decode_text(listing.read_bytes(), errors="replace"), target)
    write_atomically(output, stream, [listing])
    click.echo(f"Wrote {len(stream)} bytes of commands.")
