"""`kneron-mdl extract`."""

from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH


@click.command("extract")
@click.argument("file", type=PATH)
@click.option("-o", "--out", "folder", type=PATH, required=True, help="The folder to write.")
@click.option("--force", is_flag=True, help="Replace files there that have other contents.")
def command(file: Path, folder: Path, force: bool) -> None:
    """Take FILE apart: fw_info.bin, all_models.bin, and each model's commands, weights and setup.

    `pack` puts the folder together again, with any edits.
    """
    for path in parser.extract(file, folder, overwrite=force):
        click.echo(printable(path))
