"""From traced operators to a float `Graph`, with a verdict for each node of the source."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.fusion import fused
from kneron_mdl.compiler.importing import channel_rules, window_rules
from kneron_mdl.compiler.importing.lowering import REARRANGES_ON_HOST, Lowering, NotOnNpu
from kneron_mdl.compiler.importing.repeats import Repeats
from kneron_mdl.compiler.importing.tracer import Node, Tracer
from kneron_mdl.compiler.support import (
    OBSTACLE,
    HostOperator,
    Verdict,
    converts_input,
    lacking,
    method,
)
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.graph import Graph, Operator

KeepOnHost = Callable[[str, str], bool]

RULES = {**window_rules.RULES, **channel_rules.RULES}
_PLACES = ("npu", "knot", "host")
_NO_WORK = "needs no work: the layers around it take it into account"


@dataclass(frozen=True)
class Network:
    """An imported model."""

    graph: Graph
    verdicts: tuple[Verdict, ...]  # for the nodes of the source, constant ones left out
    origins: Mapping[str, Node]  # by the name of a layer
    pixel_scaling: tuple[float, float] | None = None  # the input is (pixel - mean) / std
    files: tuple[Path, ...] = ()


def lower(tracer: Tracer, outputs: Iterable[str], keep_on_host: KeepOnHost | None) -> Network:
    source = pruned(tracer.graph(outputs))
    state = Lowering(source, tracer.opsets[""])
    repeats = Repeats(state)
    for name in source.inputs:
        _view_input(state, source, name)
    outcomes: dict[str, tuple[str, str]] = {}
    integer_inputs = {name for name in source.inputs if source.values[name].dtype != "float32"}
    for operator in source.layers:
        assert isinstance(operator, Operator)
        origin = tracer.origins[operator.name]
        types = (origin.op_type, operator.op_type)
        forced = keep_on_host is not None and any(keep_on_host(origin.name, t) for t in types)
        try:
            with np.errstate(all="ignore"):
                outcomes[operator.name] = _lower_one(state, repeats, operator, forced)
        except (InputError, IndexError, ValueError, TypeError) as error:
            raise FormatError(f"{origin}: {error}") from error
        if converts_input(operator) and operator.inputs[0] in integer_inputs:
            _view_input(state, source, operator.outputs[0])
            if operator.outputs[0] not in state.views:
                integer_inputs.add(operator.outputs[0])
    names = Names()
    layers = tuple(replace(layer, name=names.fresh(layer.name)) for layer in state.layers)
    graph = fused(Graph(source.inputs, source.outputs, layers, state.values, state.constants))
    verdicts = _verdicts(graph, outcomes, tracer.origins)
    return Network(graph, verdicts, tracer.origins, tracer.pixel_scaling)


def _view_input(state: Lowering, source: Graph, name: str) -> None:
    """Take an input that looks like a picture as one, so that every rule can start from it."""
    value = source.values[name]
    shape = value.shape
    if value.dtype != "float32" or len(shape) not in (2, 3, 4) or shape[0] != 1:
        return
    if len(shape) == 4:
        last = _is_channels_last(source, name)
        state.views[name] = state.arranged(
            name, (1, shape[3], *shape[1:3]) if last else shape, last
        )
    else:
        image = (1, 1, *shape[1:]) if len(shape) == 3 else (*shape, 1, 1)
        state.views[name] = state.arranged(name, image, False)


def _is_channels_last(source: Graph, name: str) -> bool:
    """Follow the input to the first operator that tells; failing that, go by its sizes."""
    reached = {name}
    for layer in source.layers:
        if isinstance(layer, Operator) and reached.intersection(layer.inputs):
            if layer.op_type == "Transpose":
                return list(layer.attributes.get("perm", ())) == [0, 3, 1, 2]
            if layer.op_type.endswith(("Conv", "Pool", "BatchNormalization")):
                return False
            if layer.op_type in ("Reshape", "Flatten"):
                break
            reached.update(filter(None, layer.outputs))
    shape = source.values[name].shape
    return shape[3] <= 4 < shape[1]


def _lower_one(
    state: Lowering, repeats: Repeats, operator: Operator, forced: bool
) -> tuple[str, str]:
    first, attempt = len(state.layers), state.checkpoint()
    rule = None if operator.domain else RULES.get(operator.op_type)
    followed = not forced and repeats.follow(operator)
    if followed and (rule is None or operator.inputs[0] not in state.views):
        rule = repeats.lower
    try:
        if forced:
            raise NotOnNpu("it was placed on the host by request")
        if rule is None:
            raise NotOnNpu(lacking(operator.op_type))
        rule(state, operator)
    except NotOnNpu as reason:
        state.roll_back(attempt, operator)
        state.keep(operator, str(reason))
        return "host", str(reason)
    made = [layer for layer in state.layers[first:] if not isinstance(layer, HostOperator)]
    return method(made[-1]) if made else ("npu", _NO_WORK)


def _verdicts(
    graph: Graph, outcomes: Mapping[str, tuple[str, str]], origins: Mapping[str, Node]
) -> tuple[Verdict, ...]:
    """For each source node, the worst outcome among the operators that do its work."""
    kept = {layer.name for layer in graph.layers}
    obstacles = _rearranged_between_layers(graph)
    found: dict[Node, list[tuple[int, str, str]]] = {}
    for name, (place, reason) in outcomes.items():
        if name in obstacles and (place == "npu" or reason == REARRANGES_ON_HOST):
            place, reason = "host", OBSTACLE
        elif place != "npu" and name not in kept:
            place, reason = "npu", _NO_WORK
        works = reason not in (_NO_WORK, REARRANGES_ON_HOST)
        found.setdefault(origins[name], []).append(
            (3 * works + _PLACES.index(place), place, reason)
        )
    return tuple(
        Verdict(node.name, node.op_type, *max(results, key=lambda result: result[0])[1:])
        for node, results in found.items()
    )


def _rearranged_between_layers(graph: Graph) -> set[str]:
    """The host operators that stand between layers with nothing but layout changes around them."""
    from_layer: set[str] = set()
    for layer in graph.layers:
        if not isinstance(layer, HostOperator) or (
            layer.only_rearranges and layer.inputs[0] in from_layer
        ):
            from_layer.update(layer.outputs)
    to_layer: set[str] = set()
    names = set()
    for layer in reversed(graph.layers):
        if not isinstance(layer, HostOperator):
            to_layer.update(layer.inputs)
        elif layer.only_rearranges and layer.outputs[0] in to_layer:
            to_layer.add(layer.inputs[0])
            if layer.inputs[0] in from_layer:
                names.add(layer.name)
    return names
