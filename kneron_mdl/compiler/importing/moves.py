"""Chains of operators that only move elements: shuffles, repeats, depth-to-space and back.

Exporters spell these in many ways. So the chain is run on the elements' own numbers, until the
outcome is something that layers can do.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.float_layers import PickChannels
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.importing.tracer import is_static
from kneron_mdl.compiler.importing.window_rules import resampled, space_to_depth, transposed
from kneron_mdl.compiler.support import LAYOUT_OPERATORS, NotOnNpu
from kneron_mdl.graph import Concat, Conv, FloatFinish, Operator

_REPEATS = ("Tile", "Expand")
_BLOCKS = ("DepthToSpace", "SpaceToDepth")
MOVES = (*LAYOUT_OPERATORS, *_REPEATS, *_BLOCKS, "Gather", "Slice", "Split", "Concat")
_MOST_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class _Origin:
    values: tuple[str, ...]  # layers' results of one size
    numbers: np.ndarray  # for each element of a tensor, its place in their concatenation


class Moves:
    """Follows each element of layers' results, from the first operator that has no other rule."""

    def __init__(self, state: Lowering) -> None:
        self.state = state
        self._origins: dict[str, _Origin] = {}

    def continues(self, node: Operator) -> bool:
        """Whether a node reads the outcome of a chain that is being followed."""
        return not self._origins.keys().isdisjoint(node.inputs)

    def follow(self, node: Operator) -> bool:
        """Follow a node if it only moves elements, and say whether it does."""
        state = self.state
        count = len(node.inputs) if node.op_type == "Concat" else 1
        tensors, others = node.inputs[:count], node.inputs[count:]
        results = [state.values[name] for name in node.outputs if name]
        starts_in_tail = node.name in state.tail and not self.continues(node)
        if (
            node.domain
            or node.op_type not in MOVES
            or (starts_in_tail and node.op_type not in _REPEATS)
            or not all(name in state.views or name in self._origins for name in tensors)
            or not all(name in state.constants for name in others if name)
            or not all(is_static(x) and 0 < math.prod(x.shape) <= _MOST_ELEMENTS for x in results)
            or (node.op_type == "Dropout" and (len(results) > 1 or state.constant(node, 2, False)))
        ):
            return False
        origins = [self._origin(name) for name in tensors]
        values = tuple(value for origin in origins for value in origin.values)
        if len({state.shape(value)[2:] for value in values}) > 1:
            return False
        operands, start = [], 0
        for origin in origins:
            operands.append(origin.numbers + start)
            start += sum(math.prod(state.shape(value)) for value in origin.values)
        moved = cpu_ops.run_operator(node, [*operands, *map(state.constants.get, others)])
        self._origins.update(zip(node.outputs, (_Origin(values, x) for x in moved), strict=True))
        return True

    def lower(self, node: Operator) -> bool:
        """Replace a node that has been followed by layers, if any do the same."""
        joins = node.op_type == "Concat"  # only what is made of it later can be a picture
        return not joins and all(
            self._lower_output(node, index) for index in range(len(node.outputs))
        )

    def _lower_output(self, node: Operator, index: int) -> bool:
        state, origin = self.state, self._origins[node.outputs[index]]
        x = origin.values[0]
        if len(origin.values) > 1:
            x = state.emit(node, Concat("", origin.values, ()))
        for image, last in _as_images(origin.numbers, *state.shape(x)[2:]):
            for form in (_picked, _space_to_depth, _depth_to_space):
                if value := form(state, node, x, image):
                    state.finish(node, value, last, index)
                    return True
        return False

    def _origin(self, name: str) -> _Origin:
        if name in self._origins:
            return self._origins[name]
        view = self.state.views[name]
        shape = self.state.shape(view.value)
        numbers = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        numbers = numbers.transpose(0, 2, 3, 1) if view.channels_last else numbers
        return _Origin((view.value,), numbers.reshape(self.state.shape(name)))


def only_followed(state: Lowering, node: Operator) -> None:
    """Only as part of a chain of moves that layers can do as a whole."""
    raise NotOnNpu("the NPU repeats and moves whole channels, rows, columns or blocks only")


def _as_images(numbers: np.ndarray, rows: int, columns: int) -> Iterator[tuple[np.ndarray, bool]]:
    """The ways to read a tensor as (C, H, W), and whether each has the channels last."""
    if numbers.size % (rows * columns) == 0:
        yield numbers.reshape(-1, rows, columns), False
        yield numbers.reshape(rows, columns, -1).transpose(2, 0, 1), True
    if numbers.ndim == 4 and len(numbers) == 1:
        yield numbers[0], False
        yield numbers[0].transpose(2, 0, 1), True


def _edges(image: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Along the edges at one corner: the source of each channel, each row and each column."""
    lines = (image[:, 0, 0], image[0, :, 0], image[0, 0])
    return tuple(np.unravel_index(line, shape[1:])[axis] for axis, line in enumerate(lines))


def _picked(state: Lowering, node: Operator, x: str, image: np.ndarray) -> str | None:
    shape = state.shape(x)
    channels, rows, columns = _edges(image, shape)
    if not np.array_equal(image, np.ravel_multi_index(np.ix_(channels, rows, columns), shape[1:])):
        return None
    if not np.array_equal(channels, np.arange(shape[1])):
        state.refuse_in_tail(node)
        x = state.emit(node, PickChannels("", (x,), (), channels))
    return resampled(state, node, x, rows, columns)


def _space_to_depth(state: Lowering, node: Operator, x: str, image: np.ndarray) -> str | None:
    _, _, rows, columns = shape = state.shape(x)
    down, across = rows // image.shape[1], columns // image.shape[2]
    corners = np.unravel_index(image[:, 0, 0], shape[1:])
    steps = np.add.outer(
        np.arange(image.shape[1]) * down * columns, np.arange(image.shape[2]) * across
    )
    inside = corners[1].max() < down and corners[2].max() < across
    whole = (down * image.shape[1], across * image.shape[2]) == (rows, columns)
    if not (inside and whole and np.array_equal(image, image[:, :1, :1] + steps)):
        return None
    state.refuse_in_tail(node)
    return space_to_depth(state, node, x, corners, (down, across))


def _depth_to_space(state: Lowering, node: Operator, x: str, image: np.ndarray) -> str | None:
    _, channels, rows, columns = state.shape(x)
    down, across = image.shape[1] // rows, image.shape[2] // columns
    if (down * rows, across * columns) != image.shape[1:]:
        return None
    blocks = image.reshape(-1, rows, down, columns, across).transpose(0, 2, 4, 1, 3)
    sources = blocks[..., 0, 0] // (rows * columns)  # (C, down, across)
    plane = np.arange(rows * columns).reshape(rows, columns)
    if not np.array_equal(blocks, sources[..., None, None] * rows * columns + plane):
        return None
    state.refuse_in_tail(node)
    state.require_room(len(image) * channels * down * across)
    taps = sources[:, None] == np.arange(channels)[:, None, None]
    layer = Conv("", (x,), (), taps.astype(np.float32), FloatFinish(), (down, across))
    return state.emit(node, transposed(state, node, layer, (0, 0), image.shape[1:]))
