"""`kneron-mdl bench`."""

import json
from collections.abc import Iterator
from pathlib import Path

import click

from kneron_mdl._support.text import table
from kneron_mdl.analysis.benchmarking import EngineFigures, Figures, LayerFigures, measure
from kneron_mdl.cli._common import PATH, json_option, model_option, progress_display
from kneron_mdl.engines import describe_engines
from kneron_mdl.parser import load

FORMAT_VERSION = 1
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
        report = {
            "version": FORMAT_VERSION,
            "target": model.target,
            "model": model.id,
            "threads": threads,
            "lift_seconds": figures.lift_seconds,
            "engines": [engine._asdict() for engine in figures.engines],
            "layers": [layer._asdict() for layer in figures.layers],
        }
        click.echo(json.dumps(report, indent=2))
        return
    lifted = f"; lifted in {figures.lift_seconds * 1e3:.0f} ms" if figures.lift_seconds else ""
    click.echo(f"{model.target} model {model.id}{lifted}; default {describe_engines()}")
    if figures.layers:
        click.echo(f"\n{table(list(_layer_rows(figures)))}")
    titles = "Engine", "Latency ms", "Best ms", "Throughput /s", "Memory MB", "Opening ms", "Runs"
    click.echo(f"\n{table([titles, *map(_engine_row, figures.engines)])}")


def _engine_row(figures: EngineFigures) -> list[str]:
    return [
        figures.engine,
        f"{figures.median_seconds * 1e3:10.2f}",
        f"{figures.best_seconds * 1e3:7.2f}",
        f"{figures.runs_per_second:13.1f}",
        f"{figures.peak_bytes / 1e6:9.1f}",
        f"{figures.open_seconds * 1e3:10.0f}",
        f"{figures.runs:4}",
    ]


def _layer_rows(figures: Figures) -> Iterator[list[str]]:
    layers = figures.layers
    times = {name: sum(layer.seconds[name] for layer in layers) for name in layers[0].seconds}
    total = LayerFigures(
        "Total",
        "",
        (),
        sum(layer.multiply_accumulates for layer in layers),
        sum(layer.read_bytes for layer in layers),
        sum(layer.written_bytes for layer in layers),
        sum(layer.weight_bytes for layer in layers),
        times,
    )
    titles = f"{'MACs':>13}", "Share", "DRAM read", "  written", "  weights"
    yield ["Layer", "Kind", "Result", *titles, *(f"{name:>6} ms" for name in times)]
    for layer in (*layers, total):
        traffic = layer.read_bytes, layer.written_bytes, layer.weight_bytes
        yield [
            layer.name,
            layer.kind,
            "x".join(map(str, layer.shape[1:])),
            f"{layer.multiply_accumulates:13,}",
            f"{layer.multiply_accumulates / max(total.multiply_accumulates, 1):5.0%}",
            *(f"{count:9,}" for count in traffic),
            *(f"{time * 1e3:9.3f}" if time else f"{'fused':>9}" for time in layer.seconds.values()),
        ]
