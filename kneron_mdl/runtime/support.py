"""Which operators of a model each device can run."""

from dataclasses import dataclass
from typing import Any

from kneron_mdl import cpu_ops, parser
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.cpu_ops.registry import is_custom
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.runtime.devices import CPU, check_device, is_board, simulated_chip
from kneron_mdl.runtime.opening import load_compiled
from kneron_mdl.runtime.plan import plan_of_compiled
from kneron_mdl.runtime.providers import DeviceInfo


@dataclass(frozen=True)
class Support:
    """One operator on one device. `reason` says why not, or how it runs."""

    name: str
    op_type: str
    supported: bool
    reason: str = ""


def supported_operators(
    source: Any,
    device: str | DeviceInfo = "sim",
    model_id: int | None = None,
    input_shapes: Any = None,
) -> list[Support]:
    """A verdict for each node of a source model, or each layer of a compiled one.

    No board is opened: it is taken to have the stock firmware.
    """
    name = check_device(device.name if isinstance(device, DeviceInfo) else device)
    compiled = load_compiled(source, model_id)
    chip = device.target if isinstance(device, DeviceInfo) else simulated_chip(name)
    if compiled is not None:
        return _of_compiled(compiled[1], name, chip)
    if name == CPU:
        return _on_cpu(source, input_shapes)
    from kneron_mdl import compiler
    from kneron_mdl.compiler.partitioning.build import BuildOptions, Device

    options = BuildOptions((Device(name, chip),))
    refusal = options.chip_refusal(options.devices[0])
    verdicts = []
    for verdict in compiler.check(source, input_shapes, target=options.target):
        problem = "it is a registered custom operator" if is_custom(verdict.op_type) else refusal
        supported = problem is None and verdict.place != "host"
        verdicts.append(
            Support(verdict.name, verdict.op_type, supported, problem or verdict.reason)
        )
    return verdicts


def _on_cpu(source: Any, input_shapes: Any) -> list[Support]:
    from kneron_mdl.compiler.importing import read_network
    from kneron_mdl.compiler.partitioning.host import HostRegion
    from kneron_mdl.graph import subgraph

    network = read_network(source, input_shapes, keep_on_host=lambda name, op_type: True)
    problems = {}
    for layer in network.graph.layers:
        try:
            HostRegion(subgraph(network.graph, [layer]), threads=1)
        except UnsupportedError as error:
            origin = network.origins.get(layer.name, layer)
            problems[origin.name] = str(error)
    return [
        Support(each.name, each.op_type, each.name not in problems, problems.get(each.name, ""))
        for each in network.verdicts
    ]


def _of_compiled(model: parser.Model, device: str, chip: str | None) -> list[Support]:
    """A command stream runs whole or not at all, so only knots have verdicts of their own."""
    problem = None
    if chip not in (None, model.target):
        problem = f"the model is for the {model.target}"
    elif not is_board(device):
        try:
            Simulator(model, "reference")
        except UnsupportedError as error:
            problem = str(error)
    knots = iter(model.cpu_knots)
    verdicts = []
    for placement in plan_of_compiled(model, device):
        reason = problem
        if placement.runs_as == "CPU knot" and is_board(device):
            reason = reason or cpu_ops.firmware_refusal(model.target, next(knots))
        verdicts.append(Support(placement.name, placement.op_type, not reason, reason or ""))
    return verdicts
