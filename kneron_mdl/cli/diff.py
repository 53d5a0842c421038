"""`kneron-mdl diff`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.differences import diff
from kneron_mdl.cli._common import PATH, json_option


@click.command("diff")
@click.argument("first", type=PATH)
@click.argument("second", type=PATH)
@click.option("--exit-code", is_flag=True, help="Exit with 1 if there are differences.")
@json_option
def command(first: Path, second: Path, exit_code: bool, as_json: bool) -> None:
    """Show how SECOND differs from FIRST: shapes, output order, quantisation, knots and weights.

    Addresses and checksums are not compared, so a model that was only moved is the same.
    """
    differences = diff(first, second)
    if as_json:
        click.echo(json.dumps({"differences": list(map(asdict, differences))}, indent=2))
    elif not differences:
        click.echo("No differences.")
    else:
        for each in differences:
            model = "" if each.model_id is None else f"model {each.model_id}"
            place = model if each.subject == "model" else f"{model}, {each.subject}".lstrip(", ")
            click.echo(printable(f"{place}: {each.change}"))
    if exit_code and differences:
        raise SystemExit(1)
