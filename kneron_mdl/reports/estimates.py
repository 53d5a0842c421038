"""What `estimate` reports, as JSON values and as text."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kneron_mdl._support.text import shape_text
from kneron_mdl.core.errors import Error
from kneron_mdl.npu_sim.estimate import Estimate, estimate_model
from kneron_mdl.parser import Model
from kneron_mdl.reports.tables import Table

FORMAT_VERSION = 1
CAVEAT = "This is a model of the NPU alone, fitted to the vendor's estimates; no board was timed."


def describe(estimates: Sequence[Estimate]) -> dict[str, Any]:
    """What `kneron-mdl estimate --json` prints."""
    return {"version": FORMAT_VERSION, "models": [asdict(each) for each in estimates]}


def text(estimates: Sequence[Estimate]) -> str:
    """What `kneron-mdl estimate` prints."""
    blocks = []
    for each in estimates:
        if each.layers:
            blocks.append(_layer_table(each).text())
        blocks.append(
            f"Model {each.id} on the {each.target}: {summary(each)}\n"
            f"  arithmetic {each.arithmetic_milliseconds:.3f} ms; waiting for DRAM "
            f"{each.dram_milliseconds:.3f} ms, with {each.dram_bytes / 1e6:.2f} MB moved"
        )
    return "\n\n".join([*blocks, CAVEAT])


def if_possible(model: Model, layers: bool = False) -> Estimate | None:
    """For views that show the time beside other things, and do without it otherwise."""
    try:
        return estimate_model(model, layers)
    except Error:
        return None


def summary(estimate: Estimate) -> str:
    """The speed, and the knots that it leaves out."""
    knots = f", plus {estimate.cpu_knots} CPU knot(s)" if estimate.cpu_knots else ""
    return speed(estimate.milliseconds) + knots


def speed(milliseconds: float) -> str:
    """A time and its frame rate."""
    rate = 1000 / milliseconds if milliseconds else 0
    frames = f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
    decimals = 1 if milliseconds >= 10 else 2 if milliseconds >= 0.1 else 3
    return f"about {milliseconds:,.{decimals}f} ms ({frames} frames a second)"


def _layer_table(estimate: Estimate) -> Table:
    rows = [
        (
            layer.name,
            layer.kind,
            shape_text(layer.shape[1:]),
            f"{layer.milliseconds:.3f}",
            f"{layer.milliseconds / (estimate.milliseconds or 1):.1%}",
            layer.bound or "",
        )
        for layer in estimate.layers
    ]
    return Table("Time on the chip", ("Layer", "Kind", "Result", ">ms", ">Share", "Bound by"), rows)
