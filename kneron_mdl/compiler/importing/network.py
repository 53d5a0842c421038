"""An imported model on a target, with a verdict for each node of the source."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kneron_mdl.compiler.fusion import fused
from kneron_mdl.compiler.importing.cut import decodes_by_bins, joined_for_decoding, tail_of
from kneron_mdl.compiler.importing.layouts import channels_last
from kneron_mdl.compiler.importing.lowering import REARRANGES_ON_HOST
from kneron_mdl.compiler.importing.rules import BY_REQUEST, lower
from kneron_mdl.compiler.importing.tracer import Node, Tracer
from kneron_mdl.compiler.rewrites import Fitting, Rewrite
from kneron_mdl.compiler.support import OBSTACLE, HostOperator, Verdict, only_rearranges
from kneron_mdl.compiler.targets import Target
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.graph import Graph, Operator

KeepOnHost = Callable[[str, str], bool]

_PLACES = ("npu", "knot", "host")
_TAKEN_APART = "the host takes it apart again, and as outputs the parts get their own scales"
_NO_WORK = "needs no work: the layers around it take it into account"


@dataclass(frozen=True)
class Network:
    """An imported model: layers that the target has, and operators for the host."""

    graph: Graph
    target: Target
    verdicts: tuple[Verdict, ...]  # for the nodes of the source, constant ones left out
    origins: Mapping[str, Node]  # by the name of a layer
    channels_last: frozenset[str]  # the inputs and outputs that are NHWC
    pixel_scaling: tuple[float, float] | None = None  # the input is (pixel - mean) / std
    approximations: tuple[Verdict, ...] = ()  # but for the curves, which the quantiser builds
    files: tuple[Path, ...] = ()
    tail_problem: str | None = None  # why the graph ends before the source's outputs


def place(
    tracer: Tracer,
    outputs: Iterable[str],
    target: Target,
    rewrites: Sequence[Rewrite],
    keep_on_host: KeepOnHost | None = None,
) -> Network:
    """Lower a traced model, and rewrite it for a target.

    The host gets the source's own operators, so the model is lowered again without those that
    have led to a layer that no rewrite saves.
    """
    traced, origins = pruned(tracer.graph(outputs)), tracer.origins
    tail = tail_of(traced)
    # A tail that could not be traced may hold such a decoder. Other models keep their Concats on
    # the chip, since users' programs rely on those outputs.
    splits = decodes_by_bins(traced) or bool(tracer.untraced)
    on_host = dict.fromkeys(joined_for_decoding(traced, tail) if splits else (), _TAKEN_APART)
    for operator in traced.layers if keep_on_host else ():
        node = origins[operator.name]
        if keep_on_host and any(keep_on_host(node.name, x) for x in (node.op_type, operator.kind)):
            on_host[operator.name] = BY_REQUEST
    while True:
        lowered = lower(traced, origins, on_host, tail)
        last = {layer for layer, operator in lowered.operators.items() if operator in tail}
        fitting = Fitting(lowered.graph, target, rewrites, last)
        graph = fitting.run()
        outcomes = {operator.name: ("npu", _NO_WORK) for operator in traced.layers}
        refused: dict[str, str] = {}
        for layer, verdict in fitting.verdicts.items():
            if not isinstance(layer, Operator):
                name = lowered.operators[layer]
                if _PLACES.index(verdict.place) >= _PLACES.index(outcomes[name][0]):
                    outcomes[name] = verdict.place, verdict.reason
                if verdict.place == "host":
                    refused.setdefault(name, verdict.reason)
        if not refused:
            break
        on_host.update(refused)
    graph = fused(graph, target)
    outcomes.update({name: ("host", reason) for name, reason in lowered.kept.items()})
    made_for = {name: lowered.operators[x] for name, x in fitting.origins.items()}
    working = {made_for.get(layer.name, layer.name) for layer in graph.layers}
    approximations = []
    for layer, how in fitting.approximations.items():
        node = origins[lowered.operators[layer]]
        approximations.append(Verdict(node.name, node.op_type, fitting.verdicts[layer].place, how))
    return Network(
        graph,
        target,
        _verdicts(traced, graph, outcomes, origins, working),
        {**{name: origins[operator] for name, operator in made_for.items()}, **origins},
        channels_last(traced, tracer.is_channels_last),
        tracer.pixel_scaling,
        tuple(approximations),
    )


def place_graph(graph: Graph, target: Target, rewrites: Sequence[Rewrite]) -> Network:
    """A graph that is made of layers already, with a verdict for each of them."""
    fitting = Fitting(graph, target, rewrites)
    fitted = fitting.run()
    changed = not set(graph.layers).issuperset(fitted.layers)
    verdicts = tuple(fitting.verdicts.values())
    return Network(
        fused(fitted, target) if changed else graph, target, verdicts, {}, channels_last(graph)
    )


def _verdicts(
    traced: Graph,
    graph: Graph,
    outcomes: Mapping[str, tuple[str, str]],
    origins: Mapping[str, Node],
    working: Container[str],
) -> tuple[Verdict, ...]:
    """For each source node, the worst outcome among the operators that do its work.

    `working` has the operators of which anything is left in the graph.
    """
    rearranged = _rearranged_between_layers(graph)
    obstacles = {x.name for x in traced.layers if not rearranged.isdisjoint(x.outputs)}
    found: dict[Node, list[Verdict]] = {}
    for name, (place, reason) in outcomes.items():
        if name in obstacles and (place == "npu" or reason == REARRANGES_ON_HOST):
            place, reason = "host", OBSTACLE
        elif place != "npu" and name not in working:
            place, reason = "npu", _NO_WORK
        node = origins[name]
        found.setdefault(node, []).append(Verdict(node.name, node.op_type, place, reason))
    return tuple(max(verdicts, key=_weight) for verdicts in found.values())


def _weight(verdict: Verdict) -> tuple[bool, int]:
    return verdict.reason not in (_NO_WORK, REARRANGES_ON_HOST), _PLACES.index(verdict.place)


def _rearranged_between_layers(graph: Graph) -> set[str]:
    """The host's tensors that stand between layers with nothing but layout changes around them."""
    from_layer: set[str] = set()
    for layer in graph.layers:
        passes_on = only_rearranges(layer) and layer.inputs[0] in from_layer
        if passes_on or not isinstance(layer, HostOperator):
            from_layer.update(layer.outputs)
    to_layer: set[str] = set()
    names = set()
    for layer in reversed(graph.layers):
        if not isinstance(layer, HostOperator):
            to_layer.update(layer.inputs)
        elif only_rearranges(layer) and layer.outputs[0] in to_layer:
            to_layer.add(layer.inputs[0])
            if layer.inputs[0] in from_layer:
                names.add(layer.outputs[0])
    return names
