"""`kneron-mdl check`."""

import dataclasses
import json
from collections import Counter
from pathlib import Path

import click

from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import table
from kneron_mdl.cli._common import PATH, json_option
from kneron_mdl.cli._compiler_options import Shapes, input_shape_option
from kneron_mdl.core.errors import UnsupportedError


@click.command("check")
@click.argument("model", type=PATH)
@input_shape_option
@json_option
def command(model: Path, input_shapes: Shapes, as_json: bool) -> None:
    """Say for each operator of an ONNX or TFLite MODEL where it can run on the KL520, and why.

    npu is the accelerator, knot is a routine of the firmware, and host is your application.
    """
    from kneron_mdl.compiler.importing import read_for_chip
    from kneron_mdl.compiler.trimming import trim

    network = read_for_chip(model, input_shapes)
    try:
        cut, problem = [verdict.name for verdict in trim(network).cut], None
    except UnsupportedError as error:
        cut, problem = [], str(error).split(". `")[0]
    if as_json:
        nodes = [dataclasses.asdict(verdict) for verdict in network.verdicts]
        result = {
            "version": 1,
            "nodes": nodes,
            "compiles": not problem,
            "problem": problem,
            "cut": cut,
        }
        click.echo(json.dumps(result, indent=2))
        return
    rows = [(v.name, v.op_type, v.place, v.reason) for v in network.verdicts]
    click.echo(table([("Node", "Operator", "Runs on", "Why"), *rows]))
    counts = Counter(verdict.place for verdict in network.verdicts)
    click.echo(
        f"\n{counts['npu']} on the NPU, {counts['knot']} in the firmware, "
        f"{counts['host']} on the host."
    )
    if problem:
        click.echo(printable(f"The model does not compile as a whole: {problem}."))
    else:
        tail = f", without its host-only tail of {len(cut)} operator(s)" if cut else ""
        click.echo(f"The model compiles{tail}.")
