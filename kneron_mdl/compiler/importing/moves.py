"""Chains of operators that only move elements: shuffles, repeats, depth-to-space and back.

Exporters spell these in many ways. So the chain is run on the elements' own numbers, until the
outcome is something that layers can do.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.float_layers import PickChannels
from kneron_mdl.compiler.importing.lowering import Lowering, Moved
from kneron_mdl.compiler.importing.rearranging import direct_chain, weight_count
from kneron_mdl.compiler.importing.tracer import is_static
from kneron_mdl.compiler.support import LAYOUT_OPERATORS, MOVES, REPEATS, NotOnNpu
from kneron_mdl.graph import Layer, Operator, Resample

_MOST_ELEMENTS = 1 << 26
_PICKS = ("Slice", "Gather", "Transpose")


def continues_moves(state: Lowering, node: Operator) -> bool:
    """Whether a node reads the outcome of a chain that is being followed.

    The tail has chains of its own: those from a repeat on, which may spell an upsampling.
    """
    if node.name not in state.tail:
        return not state.moved.keys().isdisjoint(node.inputs)
    if node.op_type not in (*LAYOUT_OPERATORS, *REPEATS) or node.inputs[0] not in state.moved:
        return False
    return state.makers[node.inputs[0]].name in state.tail


def try_moves(state: Lowering, node: Operator) -> bool:
    """Follow a node that no other rule takes, and replace it by layers if few of them do."""
    if node.name in state.tail:
        return _try_in_tail(state, node)
    if node.outputs[0] not in state.moved and not follow(state, node):
        return False
    # Only what is made of a Concat later can be a picture.
    return node.op_type != "Concat" and lower_moves(state, node)


def _try_in_tail(state: Lowering, node: Operator) -> bool:
    """After the last weights, the chip takes a pick that one node does alone, or an upsampling.

    Taking more would change the shapes of the NEF's outputs, which users' programs rely on.
    """
    name, result = node.inputs[0], node.outputs[0]
    if node.op_type in _PICKS and name in state.views:
        _require_simple_pick(state, node)
        outcome = _outcome(state, node, state.viewed)
        return bool(outcome) and _lower_output(state, node, 0, outcome[0], (PickChannels, Resample))
    if node.op_type in REPEATS and result not in state.moved and name in state.views:
        state.moved.update(zip(node.outputs, _outcome(state, node, state.viewed), strict=False))
    if result not in state.moved or len(state.shape(result)) != 4:
        return False
    return _lower_output(state, node, 0, state.moved[result], (Resample,))


def _require_simple_pick(state: Lowering, node: Operator) -> None:
    """Give up on a Gather of anything but channels, and on a Slice that crops."""
    name = node.inputs[0]
    before, after = state.shape(name), state.shape(node.outputs[0])
    if node.op_type == "Gather":
        state.channel_order(name, node.attributes.get("axis", 0))
    elif node.op_type == "Slice" and len(before) == 4:
        _, (_, *spatial) = state.image_axes(name)
        sizes = ((before[axis], after[axis]) for axis in spatial if axis is not None)
        if any(new not in (old, old // 2, (old + 1) // 2) for old, new in sizes):
            state.refuse_in_tail(node)


def follow(state: Lowering, node: Operator) -> bool:
    """Note where each element of a node's results comes from. False unless it only moves them."""
    outcome = _outcome(state, node, state.origin)
    state.moved.update(zip(node.outputs, outcome, strict=False))
    return bool(outcome)


def _outcome(state: Lowering, node: Operator, origin_of: Callable[[str], Moved]) -> list[Moved]:
    """One for each result; none unless the node only moves elements."""
    count = len(node.inputs) if node.op_type == "Concat" else 1
    tensors, others = node.inputs[:count], node.inputs[count:]
    results = [state.values[name] for name in node.outputs if name]
    if (
        node.domain
        or node.op_type not in MOVES
        or not all(name in state.views or name in state.moved for name in tensors)
        or not all(name in state.constants for name in others if name)
        or not all(is_static(x) and 0 < math.prod(x.shape) <= _MOST_ELEMENTS for x in results)
        or (node.op_type == "Dropout" and (len(results) > 1 or state.constant(node, 2, False)))
    ):
        return []
    origins = list(map(origin_of, tensors))
    values = tuple(dict.fromkeys(value for origin in origins for value in origin.values))
    if len({state.shape(value)[2:] for value in values}) > 1:
        return []
    operands = [_renumbered(state, origin, values) for origin in origins]
    moved = cpu_ops.run_operator(node, [*operands, *map(state.constants.get, others)])
    return [Moved(values, numbers) for numbers in moved]


def _renumbered(state: Lowering, origin: Moved, values: tuple[str, ...]) -> np.ndarray:
    """The elements' places in the concatenation of more values."""
    if origin.values == values:
        return origin.numbers
    ends = np.cumsum([0, *(math.prod(state.shape(value)) for value in values)])
    spans = (np.arange(ends[i], ends[i + 1]) for i in map(values.index, origin.values))
    return np.concatenate(list(spans), dtype=np.int32)[origin.numbers]


def lower_moves(state: Lowering, node: Operator) -> bool:
    """Replace a node that has been followed by layers, if few of them do the same."""
    origins = (state.moved[name] for name in node.outputs)
    return all(_lower_output(state, node, *each) for each in enumerate(origins))


def _lower_output(
    state: Lowering,
    node: Operator,
    index: int,
    origin: Moved,
    kinds_in_tail: tuple[type[Layer], ...] = (),
) -> bool:
    x = state.joined(origin.values)
    source = state.shape(x)[1:]
    ways = [
        (chain, last)
        for image, last in _as_images(origin.numbers, *source[1:])
        if (chain := direct_chain(source, image)) is not None
    ]
    if not ways:
        return False
    chain, last = min(ways, key=lambda way: weight_count(source, way[0]))
    if not all(isinstance(layer, kinds_in_tail) for layer in chain):
        state.refuse_in_tail(node)
    state.finish(node, state.emit_chain(x, chain), last, index)
    return True


def only_followed(state: Lowering, node: Operator) -> None:
    """Any chain of moves that picks along each axis, or is a space-to-depth or its inverse."""
    raise NotOnNpu("the NPU repeats and moves whole channels, rows, columns or blocks only")


def _as_images(numbers: np.ndarray, rows: int, columns: int) -> Iterator[tuple[np.ndarray, bool]]:
    """The ways to read a tensor as (C, H, W), and whether each has the channels last."""
    if numbers.size % (rows * columns) == 0:
        yield numbers.reshape(-1, rows, columns), False
        yield numbers.reshape(rows, columns, -1).transpose(2, 0, 1), True
    if numbers.ndim == 4 and len(numbers) == 1:
        yield numbers[0], False
        yield numbers[0].transpose(2, 0, 1), True
    if numbers.ndim == 3 and len(numbers) == rows == 1:
        yield numbers.transpose(1, 0, 2), False
        yield numbers.transpose(2, 0, 1), True
    if numbers.size == max(numbers.shape, default=1):
        yield numbers.reshape(-1, 1, 1), False
