"""What `bench` reports, as JSON values and as text."""

from typing import Any

from kneron_mdl._support.text import shape_text
from kneron_mdl.analysis.benchmarking import EngineFigures, Figures, LayerFigures
from kneron_mdl.engines import describe_engines
from kneron_mdl.parser import Model
from kneron_mdl.reports import estimates
from kneron_mdl.reports.tables import Table

FORMAT_VERSION = 1


def describe(model: Model, threads: int | None, figures: Figures) -> dict[str, Any]:
    """What `kneron-mdl bench --json` prints for a result of `measure`."""
    on_chip = estimates.if_possible(model)
    return {
        "version": FORMAT_VERSION,
        "target": model.target,
        "model": model.id,
        "threads": threads,
        "chip_milliseconds": on_chip and on_chip.milliseconds,
        "lift_seconds": figures.lift_seconds,
        "engines": [engine._asdict() for engine in figures.engines],
        "layers": [layer._asdict() for layer in figures.layers],
    }


def text(model: Model, figures: Figures) -> str:
    """What `kneron-mdl bench` prints for a result of `measure`."""
    lifted = f"; lifted in {figures.lift_seconds * 1e3:.0f} ms" if figures.lift_seconds else ""
    blocks = [f"{model.target} model {model.id}{lifted}; default {describe_engines()}"]
    if figures.layers:
        blocks.append(_layer_table(figures.layers).text())
    blocks.append(_engine_table(figures.engines).text())
    if on_chip := estimates.if_possible(model):
        blocks.append(f"On the {model.target} itself: {estimates.summary(on_chip)}")
    return "\n\n".join(blocks)


def _engine_table(engines: list[EngineFigures]) -> Table:
    rows = [
        (
            each.engine,
            f"{each.median_seconds * 1e3:.2f}",
            f"{each.best_seconds * 1e3:.2f}",
            f"{each.runs_per_second:.1f}",
            f"{each.peak_bytes / 1e6:.1f}",
            f"{each.open_seconds * 1e3:.0f}",
            str(each.runs),
        )
        for each in engines
    ]
    numbers = ">Latency ms", ">Best ms", ">Throughput /s", ">Memory MB", ">Opening ms", ">Runs"
    return Table("Engines", ("Engine", *numbers), rows)


def _layer_table(layers: list[LayerFigures]) -> Table:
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
    rows = [
        (
            layer.name,
            layer.kind,
            shape_text(layer.shape[1:]),
            f"{layer.multiply_accumulates:,}",
            f"{layer.multiply_accumulates / max(total.multiply_accumulates, 1):.0%}",
            *(f"{n:,}" for n in (layer.read_bytes, layer.written_bytes, layer.weight_bytes)),
            *(f"{time * 1e3:.3f}" if time else "fused" for time in layer.seconds.values()),
        )
        for layer in (*layers, total)
    ]
    counts = ">MACs", ">Share", ">DRAM read", ">written", ">weights"
    return Table("Layers", ("Layer", "Kind", "Result", *counts, *(f">{n} ms" for n in times)), rows)
