"""What must hold for everything that the KL720's code generator emits."""

import warnings

from kneron_mdl import npu_sim, parser
from kneron_mdl.compiler.targets import find_target
from kneron_mdl.npu_sim.isa import execution_order
from kneron_mdl.npu_sim.lint import lint
from kneron_mdl.npu_sim.simulator import Simulator
from tests.compiler.targets.kl520.checks import assert_same_arrays, plain_outputs
from tests.graphs import random_inputs


def compile_graph(graph, preference="performance", inferred_modes=False):
    compiled = find_target("KL720", inferred_modes=inferred_modes).generate({1: graph}, preference)
    return parser.load(compiled.nef).model(1), compiled.reports[0]


def traffic(commands):
    """Bytes read, written and fetched, from the registers alone. A refetch reads no DRAM."""
    moved = {"RDMA": 0, "WDMA": 0, "GETW": 0}
    for command in execution_order("KL720", commands):
        if command.name == "GETW":
            moved["GETW"] += 0 if command.arguments["refetch"] else command["GETW1.len"]
        elif command.name in moved:
            unit = f"{command.name}{command.arguments['bank']}"
            length = command[f"{unit}_{'SRC' if command.name == 'RDMA' else 'DST'}3.len"]
            moved[command.name] += (
                length * command[f"{unit}_BLK0.ch"] * command[f"{unit}_BLK1.line"]
            )
    return tuple(moved.values())


def forms(report):
    return {use.form for use in report.inferred}


def checked(graph, preference="performance", inferred_modes=False):
    """The stream computes the graph, in real modes only, passes the linter and lifts back."""
    model, report = compile_graph(graph, preference, inferred_modes)
    inputs = random_inputs(graph)
    expected = plain_outputs(graph, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if inferred_modes else "error")
        assert_same_arrays(Simulator(model, "reference").run(inputs), expected)
        assert_same_arrays(plain_outputs(npu_sim.lift(model), inputs), expected)
        waived = {"rule P1": inferred_modes, "rule C4": "a stride of 3" in forms(report)}
        allowed = [rule for rule in waived if waived[rule]]
        findings = [x for x in lint(model) if not any(rule in x.message for rule in allowed)]
    assert findings == []
    assert traffic(model.commands) == (
        report.read_bytes,
        report.written_bytes,
        report.weight_traffic_bytes,
    )
    return report
