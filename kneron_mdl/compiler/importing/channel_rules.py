"""Rules for the operators that move channels, rows and columns about."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl.compiler.float_layers import PickChannels, depthwise
from kneron_mdl.compiler.importing.lowering import (
    REARRANGES,
    REARRANGES_ON_HOST,
    Lowering,
    TensorView,
)
from kneron_mdl.compiler.importing.window_rules import resampled, space_to_depth
from kneron_mdl.compiler.support import LAYOUT_OPERATORS, NotOnNpu
from kneron_mdl.graph import Concat, Layer, Operator, Resample, Slice


def rearrange(state: Lowering, node: Operator) -> None:
    """Layout operators cost nothing while the NPU's value can stand for their result."""
    name = node.inputs[0]
    if name not in state.views:
        raise NotOnNpu(REARRANGES_ON_HOST)
    view = state.views[name]
    if node.op_type == "Cast" and state.values[node.outputs[0]].dtype != "float32":
        raise NotOnNpu("the NPU has no other types to convert to")
    if node.op_type == "Dropout" and state.constant(node, 2, False):
        raise NotOnNpu("it was exported for training; export the model in evaluation mode")
    if node.op_type == "Transpose":
        shape = state.shape(name)
        order = [a for a in node.attributes.get("perm", range(len(shape))[::-1]) if shape[a] > 1]
        if order != sorted(order):
            if not _moves_channel_axis(state, view, shape, order):
                return _shuffle(state, node, view, order)
            view = TensorView(view.value, not view.channels_last)
    state.keep(node, REARRANGES)
    state.views[node.outputs[0]] = view


def _moves_channel_axis(
    state: Lowering, view: TensorView, shape: tuple[int, ...], order: list[int]
) -> bool:
    """Whether a transpose of the axes longer than 1 only takes the channels to the other end."""
    axes = sorted(order)
    if view.channels_last:
        channel_axis, moved = axes[-1], [axes[-1], *axes[:-1]]
    else:
        channel_axis, moved = axes[0], [*axes[1:], axes[0]]
    return order == moved and shape[channel_axis] == state.shape(view.value)[1]


def _shuffle(state: Lowering, node: Operator, view: TensorView, order: list[int]) -> None:
    """A transpose of two axes that the channels were split into."""
    axes, shape = sorted(order), state.shape(node.inputs[0])
    at = len(axes) - 2 if view.channels_last else 0
    groups, each = (shape[axis] for axis in axes[at : at + 2])
    axes[at : at + 2] = axes[at : at + 2][::-1]
    if order != axes or groups * each != state.shape(view.value)[1]:
        raise NotOnNpu("the NPU cannot exchange rows, columns and channels in this way")
    picks = np.arange(groups * each).reshape(groups, each).T.ravel()
    state.put(node, _pick_channels(view.value, picks), view.channels_last)


def _pick_channels(x: str, picks: np.ndarray) -> Layer:
    if not len(picks):
        raise NotOnNpu("it leaves no channels")
    return PickChannels("", (x,), (), picks)


def concat(state: Lowering, node: Operator) -> None:
    axis = node.attributes["axis"]
    like = next((name for name in node.inputs if name in state.views), node.inputs[0])
    last, size = state.channel_order(like, axis), state.shape(state.view(like).value)[2:]
    for name in node.inputs:
        state.require_float(name)
    parts = (state.arranged(x, (1, state.shape(x)[axis], *size), last) for x in node.inputs)
    values = tuple(part.value for part in parts)
    joined = None if node.name in state.tail else _focus(state, node, values)
    state.finish(node, joined or state.emit(node, Concat("", values, ())), last)


def _focus(state: Lowering, node: Operator, values: tuple[str, ...]) -> str | None:
    """YOLO's Focus joins every second pixel from four corners, which is a space-to-depth."""
    parts = [state.slices[value] for value in values if value in state.slices]
    if len(parts) != len(values) or len({part.inputs for part in parts}) > 1:
        return None
    _, channels, rows, columns = state.shape(x := parts[0].inputs[0])
    picks = [pair for part in parts for pair in ((part.rows, rows), (part.columns, columns))]
    if not all(
        size % 2 == 0 and np.array_equal(p, np.arange(p[0] % 2, size, 2)) for p, size in picks
    ):
        return None
    corners = [(c, part.rows[0], part.columns[0]) for part in parts for c in range(channels)]
    return space_to_depth(state, node, x, tuple(np.transpose(corners)), (2, 2))


def split(state: Lowering, node: Operator) -> None:
    axis = node.attributes.get("axis", 0)
    last, x = state.channel_order(node.inputs[0], axis), state.view(node.inputs[0]).value
    start = 0
    for index, name in enumerate(node.outputs):
        state.require_float(name)
        stop = start + state.shape(name)[axis]
        state.finish(node, state.emit(node, Slice("", (x,), (), start, stop)), last, index)
        start = stop


def gather(state: Lowering, node: Operator) -> None:
    axis = node.attributes.get("axis", 0)
    last, x = state.channel_order(node.inputs[0], axis), state.view(node.inputs[0]).value
    picks = np.arange(state.shape(x)[1])[state.constant(node, 1).ravel()]
    state.put(node, _pick_channels(x, picks), last)


def slice_(state: Lowering, node: Operator) -> None:
    name = node.inputs[0]
    view, shape = state.view(name), state.shape(name)
    starts, stops = state.constant(node, 1), state.constant(node, 2)
    axes, steps = (
        state.constant(node, 3, range(len(starts))),
        state.constant(node, 4, [1] * len(starts)),
    )
    x, last = view.value, view.channels_last
    for axis, *bounds in zip(axes, starts, stops, steps, strict=True):
        picks = range(shape[axis])[slice(*map(int, bounds))]
        if picks == range(shape[axis]):
            continue
        if not picks:
            raise NotOnNpu("it leaves nothing")
        if len(shape) == 4 and axis % 4 in state.image_axes(name)[1][1:]:
            view, (_, row_axis, _) = state.image_axes(name)
            x, last = _sliced(state, node, x, picks, axis % 4 == row_axis), view.channels_last
        else:
            last = state.channel_order(name, axis)
            x = state.emit(node, _pick_channels(x, np.array(picks)))
    state.finish(node, x, last)
    if x in state.slices:  # `finish` may have renamed it
        state.slices[state.views[node.outputs[0]].value] = state.slices[x]


def _sliced(state: Lowering, node: Operator, x: str, picks: range, of_rows: bool) -> str:
    """Some rows or columns of a value. A slice of a slice is taken from the first one's input."""
    rows, columns = map(np.arange, state.shape(x)[2:])
    whole = state.slices.get(x) or Resample("", (x,), (), rows, columns)
    rows, columns = (
        (whole.rows[picks], whole.columns) if of_rows else (whole.rows, whole.columns[picks])
    )
    layer = Resample("", whole.inputs, (), rows, columns)
    result = state.emit(node, layer)
    state.slices[result] = layer
    return result


def pad(state: Lowering, node: Operator) -> None:
    name = node.inputs[0]
    mode = node.attributes.get("mode", "constant")
    if mode == "constant" and state.constant(node, 2, 0) != 0:
        raise NotOnNpu("the NPU pads with no other constant than zero")
    view, (channel_axis, row_axis, column_axis) = state.image_axes(name)
    amounts = np.zeros((2, len(state.shape(name))), np.int64)
    amounts[:, state.constant(node, 3, slice(None))] = state.constant(node, 1).reshape(2, -1)
    if amounts[:, 0].any() or min(state.shape(node.outputs[0])) < 1:
        raise NotOnNpu("the NPU does not pad the batch, nor crop everything")
    x, (_, *sizes) = view.value, state.shape(view.value)
    ends = [
        (0, 0) if a is None else amounts[:, a].tolist()
        for a in (channel_axis, row_axis, column_axis)
    ]
    channels, rows, columns = (_padded(*axis, mode) for axis in zip(sizes, ends, strict=True))
    (top, bottom), (left, right) = ends[1:]
    if mode != "constant" or amounts.min() < 0:
        state.refuse_in_tail(node)
        x = resampled(state, node, x, rows, columns)
    elif top or left or bottom or right:  # in this form it joins the layer that follows
        pads = (top, left, bottom, right)
        x = state.emit(node, depthwise(np.ones((1, 1)), sizes[0], x, pads=pads))
    if any(ends[0]):
        x = state.emit(node, _pick_channels(x, channels))
    state.finish(node, x, view.channels_last)


def _padded(size: int, ends: Sequence[int], mode: Any) -> np.ndarray:
    """The picks of a Pad along one axis, where a negative amount crops."""
    kept, added = np.arange(size)[max(-ends[0], 0) : size + min(ends[1], 0)], np.maximum(ends, 0)
    if mode == "constant":
        return np.pad(kept, added, constant_values=-1)
    return np.pad(kept, added, mode)


RULES = {
    **dict.fromkeys((*LAYOUT_OPERATORS, "Cast"), rearrange),
    "Concat": concat,
    "Split": split,
    "Gather": gather,
    "Slice": slice_,
    "Pad": pad,
}
