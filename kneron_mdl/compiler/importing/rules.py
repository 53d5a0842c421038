"""From traced operators to float layers, with no regard to what any chip can do."""

import contextlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing import channel_rules, element_rules, window_rules
from kneron_mdl.compiler.importing.curves import continues_curve, try_curve
from kneron_mdl.compiler.importing.layouts import channels_last
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.importing.moves import MOVES, Moves, only_followed
from kneron_mdl.compiler.importing.tracer import Node, is_contributed_qdq
from kneron_mdl.compiler.support import NotOnNpu, converts_input, lacking
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.graph import Graph, Layer, Operator

RULES = {**window_rules.RULES, **element_rules.RULES, **channel_rules.RULES}
RULES.update({op_type: only_followed for op_type in MOVES if op_type not in RULES})
BY_REQUEST = "it was placed on the host by request"


@dataclass(frozen=True)
class Lowered:
    """A graph of layers and host operators. The source's operators are given by name."""

    graph: Graph
    operators: Mapping[Layer, str]  # for each layer, the operator that it was made for
    kept: Mapping[str, str]  # the operators that became no layer, and why


def lower(
    traced: Graph, origins: Mapping[str, Node], on_host: Mapping[str, str], tail: Container[str]
) -> Lowered:
    """Turn every operator into layers that can be, but for those given with a reason."""
    state = Lowering(traced, on_host, tail)
    moves, last = Moves(state), channels_last(traced)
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
                if reason := _lower_one(state, moves, operator, on_host.get(operator.name)):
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
    return Lowered(pruned(graph), dict(zip(layers, operators.values(), strict=True)), kept)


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


def _lower_one(state: Lowering, moves: Moves, node: Operator, reason: str | None) -> str | None:
    """Make layers of an operator. Returns the reason if it stays as it is."""
    attempt = state.checkpoint()
    rule = None if node.domain and not is_contributed_qdq(node) else RULES.get(node.op_type)
    followed = reason != BY_REQUEST and moves.continues(node) and moves.follow(node)
    try:
        if reason or rule is None:
            raise NotOnNpu(reason or lacking(node.op_type))
        if not (continues_curve(state, node) and _tried(state, node, partial(try_curve, state))):
            rule(state, node)
    except NotOnNpu as refusal:
        state.roll_back(attempt, node)
        followed = followed or (reason != BY_REQUEST and moves.follow(node))
        if reason or not followed or not _tried(state, node, moves.lower):
            state.keep(node, str(refusal))
            return str(refusal)
    if node.op_type == "Identity" and node.inputs[0] in state.curves:
        state.curves.add(node.outputs[0])
    return None


def _tried(state: Lowering, node: Operator, rule: Callable[[Operator], bool]) -> bool:
    attempt = state.checkpoint()
    with contextlib.suppress(NotOnNpu):
        if rule(node):
            return True
    state.roll_back(attempt, node)
    return False
