"""Where each layer of a model runs, and why."""

from dataclasses import dataclass

from kneron_mdl import npu_sim
from kneron_mdl._support.text import table
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Layer, Operator
from kneron_mdl.parser.model import Model


@dataclass(frozen=True)
class Placement:
    """One layer's place. `reason` says why it is not on the first device of the order."""

    name: str
    op_type: str
    device: str
    region: int = 0
    runs_as: str = ""
    reason: str = ""


class Plan(tuple[Placement, ...]):
    """The placements in running order. Printed, it is a table."""

    @property
    def fallbacks(self) -> tuple[Placement, ...]:
        """The layers that are not on their first choice of device."""
        return tuple(placement for placement in self if placement.reason)

    def __str__(self) -> str:
        rows = [("Region", "Layer", "Operator", "Device", "Runs as", "Reason")]
        rows += [(str(p.region), p.name, p.op_type, p.device, p.runs_as, p.reason) for p in self]
        return table(rows)


def plan_of_compiled(model: Model, device: str) -> Plan:
    """A NEF's layers, or one row for all its commands if they cannot be lifted."""
    try:
        layers = npu_sim.lift(model).layers
    except UnsupportedError:
        return Plan([Placement(f"model {model.id}", "commands", device, 0, "NEF")])
    return Plan(
        Placement(layer.name, layer.kind, device, 0, _compiled_form(layer)) for layer in layers
    )


def _compiled_form(layer: Layer) -> str:
    return "CPU knot" if isinstance(layer, Operator) else "NEF"
