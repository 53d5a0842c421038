"""`model_fx_report`: our page of a model, and its speed under the keys that scripts look up."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from kneron_mdl import parser
from kneron_mdl._support.files import write_atomically
from kneron_mdl.analysis.inspection import describe
from kneron_mdl.npu_sim.estimate import Estimate, estimate_model
from kneron_mdl.reports import estimates
from kneron_mdl.reports.inspection.page import render_page

_STEM = "model_fx_report"
_OLD_SPEED_KEYS = "estimate FPS float", "output_fps"  # for the KL720 and for the KL520


def write_report(folder: Path, nef: parser.Nef, bie: Path | None = None) -> None:
    """Write the HTML and the JSON file for a NEF of one model."""
    model = nef.model()
    page = render_page(f"Model {model.id}", nef, describe(nef, True))
    write_atomically(folder / f"{_STEM}.html", page.encode())
    facts = _facts(model, estimate_model(model, layers=False))
    if bie:
        facts[f"{vendors_chip_name(model.target)}/bie"] = bie.name
    text = json.dumps({"comments": estimates.CAVEAT, **facts}, indent=2)
    write_atomically(folder / f"{_STEM}.json", f"{text}\n".encode())


def evaluation_text(model: parser.Model) -> str:
    """The text of `estimate`, then the lines that newer and older scripts search for."""
    timing = estimate_model(model)
    lines = [f"{key}: {value}" for key, value in _facts(model, timing).items()]
    old_lines = [f"{key} = {_decimal(timing.frames_per_second)}" for key in _OLD_SPEED_KEYS]
    return "\n".join([estimates.text([timing]), "", *lines, "[Evaluation Result]", *old_lines])


def vendors_chip_name(chip: str) -> str:
    """As in "kdp720"."""
    return f"kdp{chip.removeprefix('KL')}"


def _facts(model: parser.Model, timing: Estimate) -> dict[str, str]:
    knots = defaultdict(list)
    for knot in model.cpu_knots:
        knots[knot.operator].append(knot.name)
    cpu_nodes = ", ".join(f"{kind}: {', '.join(names)}" for kind, names in knots.items()) or "N/A"
    facts = {
        **{f"{part} bitwidth": "int8" for part in ("input", "output", "datapath", "weight")},
        "ip_eval/fps": _decimal(timing.frames_per_second),
        "ip_eval/ITC(ms)": f"{_decimal(timing.milliseconds)} ms",
        "ip_eval/cpu_node": cpu_nodes,
        "cpu_node": cpu_nodes,  # its key in toolchain 0.23
    }
    return {f"{vendors_chip_name(model.target)}/{key}": value for key, value in facts.items()}


def _decimal(number: float) -> str:
    """Without an exponent, which scripts' patterns do not expect."""
    return np.format_float_positional(number, 6, fractional=False, trim="-")
