"""From traced operators to float layers, with no regard to what any chip can do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing import channel_rules, window_rules
from kneron_mdl.compiler.importing.layouts import channels_last
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.importing.repeats import Repeats
from kneron_mdl.compiler.importing.tracer import Node
from kneron_mdl.compiler.support import NotOnNpu, converts_input, lacking
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.graph import Graph, Layer, Operator

RULES = {**window_rules.RULES, **channel_rules.RULES}
BY_REQUEST = "it was placed on the host by request"


@dataclass(frozen=True)
class Lowered:
    """A graph that still has the layers that nothing reads. Operators are given by name."""

    graph: Graph
    operators: Mapping[Layer, str]  # for each layer, the operator that it was made for
    kept: Mapping[str, str]  # the operators that became no layer, and why


def lower(traced: Graph, origins: Mapping[str, Node], on_host: Mapping[str, str]) -> Lowered:
    """Turn every operator into layers that can be, but for those given with a reason."""
    state = Lowering(traced)
    repeats, last = Repeats(state), channels_last(traced)
    for name in traced.inputs:
        _view_input(state, name, name in last)
    integer_inputs = {name for name in traced.inputs if traced.values[name].dtype != "float32"}
    operators = dict.fromkeys(range(len(state.layers)), "")
    kept = {}
    for operator in traced.layers:
        assert isinstance(operator, Operator)
        first = len(state.layers)
        try:
            with np.errstate(all="ignore"):
                if reason := _lower_one(state, repeats, operator, on_host.get(operator.name)):
                    kept[operator.name] = reason
        except (InputError, IndexError, ValueError, TypeError) as error:
            raise FormatError(f"{origins[operator.name]}: {error}") from error
        if converts_input(operator) and operator.inputs[0] in integer_inputs:
            result = operator.outputs[0]
            _view_input(state, result, result in channels_last(replace(traced, inputs=(result,))))
            if result not in state.views:
                integer_inputs.add(result)
        operators.update(dict.fromkeys(range(first, len(state.layers)), operator.name))
    names = Names()
    layers = tuple(replace(layer, name=names.fresh(layer.name)) for layer in state.layers)
    graph = replace(traced, layers=layers, values=state.values, constants=state.constants)
    return Lowered(graph, dict(zip(layers, operators.values(), strict=True)), kept)


def _view_input(state: Lowering, name: str, last: bool) -> None:
    """Take an input that looks like a picture as one, so that every rule can start from it."""
    shape = state.shape(name)
    if state.values[name].dtype != "float32" or len(shape) not in (2, 3, 4) or shape[0] != 1:
        return
    image: tuple[int, ...]
    if len(shape) == 4:
        image = (1, shape[3], *shape[1:3]) if last else shape
    else:
        image = (1, 1, *shape[1:]) if len(shape) == 3 else (*shape, 1, 1)
    state.views[name] = state.arranged(name, image, last)


def _lower_one(
    state: Lowering, repeats: Repeats, operator: Operator, reason: str | None
) -> str | None:
    """Apply the operator's rule. Returns the reason if the operator stays as it is."""
    attempt = state.checkpoint()
    rule = None if operator.domain else RULES.get(operator.op_type)
    followed = reason != BY_REQUEST and repeats.follow(operator)
    if followed and (rule is None or operator.inputs[0] not in state.views):
        rule = repeats.lower
    try:
        if reason or rule is None:
            raise NotOnNpu(reason or lacking(operator.op_type))
        rule(state, operator)
    except NotOnNpu as refusal:
        state.roll_back(attempt, operator)
        state.keep(operator, str(refusal))
        return str(refusal)
    return None
