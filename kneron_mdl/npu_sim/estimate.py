"""A model's time on its chip, from its command stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Graph, Layer, Operator
from kneron_mdl.npu_sim.lifting import Traffic, lift_steps
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.npu_sim.steps import Compute, Step, Transfer
from kneron_mdl.npu_sim.timing import Timing, find_timing
from kneron_mdl.parser import Model


@dataclass(frozen=True)
class LayerEstimate:
    """One layer's share. `bound` is "arithmetic" or "DRAM", or None if the NPU has no work."""

    name: str
    kind: str
    shape: tuple[int, ...]
    milliseconds: float
    arithmetic_milliseconds: float
    dram_milliseconds: float  # in which the multipliers wait for tensors or weights
    bound: str | None


@dataclass(frozen=True)
class Estimate:
    """One inference on the NPU, without pre-processing, CPU knots and the link to the host."""

    id: int
    target: str
    milliseconds: float
    frames_per_second: float
    arithmetic_milliseconds: float
    dram_milliseconds: float
    dram_bytes: int
    cpu_knots: int
    layers: tuple[LayerEstimate, ...]  # none if they were not asked for, or do not lift


def estimate_model(model: Model, layers: bool = True, timing: Timing | None = None) -> Estimate:
    """The time of a compiled model. `timing` takes the place of its chip's constants."""
    timing = timing or find_timing(model.target)
    steps = decode(model).steps
    whole = total_traffic(steps)
    arithmetic, dram = (1000 * part for part in timing.seconds(whole))
    shares: tuple[LayerEstimate, ...] = ()
    if layers:
        try:
            graph, traffic = lift_steps(model, steps)
            shares = tuple(_share(x, graph, traffic[x.name], timing) for x in graph.layers)
        except UnsupportedError as error:
            warn(f"{error}; so only its total time is given")
    return Estimate(
        id=model.id,
        target=model.target,
        milliseconds=arithmetic + dram,
        frames_per_second=1000 / (arithmetic + dram) if arithmetic + dram else 0.0,
        arithmetic_milliseconds=arithmetic,
        dram_milliseconds=dram,
        dram_bytes=whole.read + whole.written + whole.weights,
        cpu_knots=len(model.cpu_knots),
        layers=shares,
    )


def total_traffic(steps: Sequence[Step]) -> Traffic:
    """The work of a whole stream."""
    computed = [step for step in steps if isinstance(step, Compute)]
    transfers = [step for step in steps if isinstance(step, Transfer)]
    return Traffic(
        read=sum(each.size for each in transfers if not each.to_dram),
        written=sum(each.size for each in transfers if each.to_dram),
        weights=sum(step.weight_bytes for step in computed),
        steps=computed,
    )


def _share(layer: Layer, graph: Graph, traffic: Traffic, timing: Timing) -> LayerEstimate:
    arithmetic, dram = (1000 * part for part in timing.seconds(traffic))
    moving = 1000 * timing.dram_seconds(traffic.read + traffic.written + traffic.weights)
    return LayerEstimate(
        name=layer.name,
        kind=f"{layer.kind} (CPU)" if isinstance(layer, Operator) else layer.kind,
        shape=graph.values[layer.outputs[0]].shape,
        milliseconds=arithmetic + dram,
        arithmetic_milliseconds=arithmetic,
        dram_milliseconds=dram,
        bound="DRAM" if moving > arithmetic else "arithmetic" if arithmetic else None,
    )
