"""`kneron-mdl extract`."""

from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH, output_option
from kneron_mdl.data.description import IN_FOLDER, read_descriptions, write_description


@click.command("extract")
@click.argument("file", type=PATH)
@output_option("folder", "The folder to write.", required=True)
@click.option("--force", is_flag=True, help="Replace files there that have other contents.")
def command(file: Path, folder: Path, force: bool) -> None:
    """Take FILE apart: fw_info.bin, all_models.bin, and each model's commands, weights and setup.

    `pack` puts the folder together again, with any edits. The description in FILE.json goes along.
    """
    for path in parser.extract(file, folder, overwrite=force):
        click.echo(printable(path))
    if descriptions := read_descriptions(file):
        write_description(folder / IN_FOLDER, file.read_bytes(), descriptions)
