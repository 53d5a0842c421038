"""From traced operators to float layers, with no regard to what any chip can do."""

import contextlib
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler.importing import (
    channel_rules,
    element_rules,
    norm_rules,
    pool_rules,
    window_rules,
)
from kneron_mdl.compiler.importing.curves import continues_curve, try_curve
from kneron_mdl.compiler.importing.layouts import is_read_channels_last
from kneron_mdl.compiler.importing.lowering import Lowering, image_shape
from kneron_mdl.compiler.importing.moves import continues_moves, follow, only_followed, try_moves
from kneron_mdl.compiler.importing.tracer import Node, is_contributed_qdq
from kneron_mdl.compiler.support import MOVES, NotOnNpu, converts_input, lacking
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.graph import Graph, Layer, Operator

RULES = {
    op_type: rule
    for module in (window_rules, pool_rules, element_rules, norm_rules, channel_rules)
    for op_type, rule in module.RULES.items()
}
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
    for name in traced.inputs:
        _view_input(state, traced, name)
    integer_inputs = {name for name in traced.inputs if traced.values[name].dtype != "float32"}
    kept = {}
    for operator in traced.layers:
        assert isinstance(operator, Operator)
        try:
            with np.errstate(all="ignore"):
                if reason := _lower_one(state, operator, on_host.get(operator.name)):
                    kept[operator.name] = reason
        except (InputError, IndexError, ValueError, TypeError) as error:
            raise FormatError(f"{origins[operator.name]}: {error}") from error
        converts = converts_input(operator) and operator.inputs[0] in integer_inputs
        if converts and operator.name not in tail:
            result = operator.outputs[0]
            _view_input(state, traced, result)
            if result not in state.views:
                integer_inputs.add(result)
    names = Names()
    layers = tuple(replace(layer, name=names.fresh(layer.name)) for layer in state.layers)
    graph = replace(traced, layers=layers, values=state.values, constants=state.constants)
    operators = {new: old.name for new, old in zip(layers, state.layers, strict=True)}
    return Lowered(pruned(graph), operators, kept)


def _view_input(state: Lowering, traced: Graph, name: str) -> None:
    """Take an input that looks like a picture as one, so that every rule can start from it."""
    shape, last = state.shape(name), is_read_channels_last(traced, name)
    if state.values[name].dtype != "float32" or not state.is_image(name):
        return
    image = (1, 1, *shape[1:]) if len(shape) == 3 else image_shape(shape, last)
    state.views[name] = state.arranged(name, image, last)


def _lower_one(state: Lowering, node: Operator, reason: str | None) -> str | None:
    """Make layers of an operator. Returns the reason if it stays as it is."""
    state.node, attempt = node, state.checkpoint()
    rule = None if node.domain and not is_contributed_qdq(node) else RULES.get(node.op_type)
    if reason != BY_REQUEST and continues_moves(state, node):
        follow(state, node)
    try:
        if reason or rule is None:
            raise NotOnNpu(reason or lacking(node.op_type))
        if not (continues_curve(state, node) and _tried(state, node, try_curve)):
            rule(state, node)
    except NotOnNpu as refusal:
        state.roll_back(attempt, node)
        if reason and reason != BY_REQUEST and node.name not in state.tail:
            follow(state, node)  # a longer chain may still do
        if reason or not _tried(state, node, try_moves):
            state.keep(node, str(refusal))
            return str(refusal)
    if node.op_type == "Identity" and node.inputs[0] in state.curves:
        state.curves.add(node.outputs[0])
    return None


def _tried(state: Lowering, node: Operator, rule: Callable[[Lowering, Operator], bool]) -> bool:
    attempt = state.checkpoint()
    with contextlib.suppress(NotOnNpu):
        if rule(state, node):
            return True
    state.roll_back(attempt, node)
    return False
