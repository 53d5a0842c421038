"""`kneron-mdl pack`."""

from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH, output_option
from kneron_mdl.data.description import read_extracted, write_described


@click.command("pack")
@click.argument("folder", type=PATH)
@output_option("out", "The file to write.", required=True)
def command(folder: Path, out: Path) -> None:
    """Rebuild a file from a FOLDER that `extract` wrote, or from fw_info.bin and all_models.bin.

    With nothing changed, the result has the bytes of the original, and its description.
    """
    data = parser.pack(folder)
    if descriptions := read_extracted(folder, data):
        write_described(out, data, descriptions)
    else:
        write_atomically(out, data)
    click.echo(f"Wrote {printable(out)}: {len(data)} bytes")
