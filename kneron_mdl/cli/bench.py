"""`kneron-mdl bench`."""

import json
from pathlib import Path

import click

from kneron_mdl.analysis.benchmarking import measure
from kneron_mdl.cli._common import PATH, json_option, model_option, progress_display
from kneron_mdl.parser import load
from kneron_mdl.reports import benchmarks

LONGEST_SECONDS = 3600


@click.command("bench")
@click.argument("file", type=PATH)
@model_option
@click.option(
    "--engine",
    "engines",
    multiple=True,
    type=click.Choice(["native", "numpy", "reference"]),
    help="Time only this engine; may be repeated.",
)
@click.option("--threads", type=click.IntRange(min=1), help="Threads for the fast engines.")
@click.option(
    "--seconds", type=float, default=1.0, show_default=True, help="Time to spend on each engine."
)
@json_option
def command(
    file: Path,
    model_id: int | None,
    engines: tuple[str, ...],
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Time each engine and each layer of FILE, on seeded noise.

    Times and memory are this computer's. Multiply-accumulates (MACs) and DRAM traffic are the
    chip's, and show which layers are worth shrinking.
    """
    if not 0 <= seconds <= LONGEST_SECONDS:
        raise click.BadParameter(f"must be from 0 to {LONGEST_SECONDS}", param_hint="--seconds")
    model = load(file).model(model_id)
    with progress_display() as progress:
        figures = measure(model, engines, threads, seconds, progress)
    if as_json:
        click.echo(json.dumps(benchmarks.describe(model, threads, figures), indent=2))
    else:
        click.echo(benchmarks.text(model, figures))
