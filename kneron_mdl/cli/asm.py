"""`kneron-mdl asm`."""

import codecs
from pathlib import Path

import click

from kneron_mdl._support.files import write_atomically
from kneron_mdl.cli._common import PATH
from kneron_mdl.npu_sim import assemble


@click.command("asm")
@click.argument("listing", type=PATH)
@click.option("--target", "--chip", help="The chip, if the listing has no .target line.")
@click.option("-o", "--output", type=PATH, required=True, help="The command.bin to write.")
def command(listing: Path, target: str | None, output: Path) -> None:
    """Assemble a listing, as `disasm` prints it, into NPU commands."""
    data = listing.read_bytes()
    # Windows PowerShell redirects `disasm` into UTF-16.
    encoding = "utf-16" if data.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig"
    stream = assemble(data.decode(encoding, errors="replace"), target)
    write_atomically(output, stream, [listing])
    click.echo(f"Wrote {len(stream)} bytes of commands.")
