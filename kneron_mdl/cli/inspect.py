"""`kneron-mdl inspect`."""

import json
from pathlib import Path

import click

from kneron_mdl import parser
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.inspection import describe, stored_fields
from kneron_mdl.cli._common import NUMBER, OUTPUT, PATH, json_option
from kneron_mdl.reports.c_header import c_header
from kneron_mdl.reports.inspection import terminal


@click.command("inspect")
@click.argument("file", type=PATH)
@click.option("--model", "model_id", type=NUMBER, help="Show only the model with this id.")
@click.option("--layers", is_flag=True, help="Add the network's layers.")
@click.option("--html", "page", type=OUTPUT, help="Write a self-contained page with everything.")
@click.option(
    "--header", type=OUTPUT, help="Write a C header with ids, shapes, scales and addresses."
)
@click.option("--fields", is_flag=True, help="Print only the raw stored fields, as JSON.")
@click.option("--ignore-checksums", is_flag=True, help="Show a damaged file as far as it parses.")
@json_option
def command(
    file: Path,
    model_id: int | None,
    layers: bool,
    page: Path | None,
    header: Path | None,
    fields: bool,
    ignore_checksums: bool,
    as_json: bool,
) -> None:
    """Show what FILE holds: a NEF, a KNE, a setup.bin, or fw_info.bin and all_models.bin."""
    if fields and (layers or page or header or model_id is not None):
        raise click.UsageError("--fields does not go with --layers, --html, --header or --model")
    nef = parser.load(file, verify=not ignore_checksums)
    if fields:
        click.echo(json.dumps(stored_fields(nef), indent=2))
        return
    description = describe(nef, layers or page is not None, model_id)
    if page:
        from kneron_mdl.reports.inspection.page import render_page

        inputs = [file, file.parent] if nef.kind == "folder" else [file]
        write_atomically(page, render_page(file.name, nef, description).encode(), inputs)
        click.echo(f"Wrote {printable(page)}", err=as_json)
    if header:
        write_atomically(header, c_header(header.stem, nef, model_id).encode())
        click.echo(f"Wrote {printable(header)}", err=as_json)
    if as_json:
        click.echo(json.dumps(description, indent=2))
    elif layers or not (page or header):
        click.echo(terminal.text(str(file), description))
