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
    image_shape,
)
from kneron_mdl.compiler.importing.moves import lower_moves
from kneron_mdl.compiler.rewrites.resampling import within
from kneron_mdl.compiler.support import LAYOUT_OPERATORS, NotOnNpu
from kneron_mdl.graph import Add, Concat, FloatFinish, Operator, Slice


def rearrange(state: Lowering, node: Operator) -> None:
    """Free while the channels stay whole; otherwise like any other move, if the tensor is small."""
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
                raise NotOnNpu("the NPU cannot exchange rows, columns and channels in this way")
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


def concat(state: Lowering, node: Operator) -> None:
    """Along the channels. Along rows or columns, as the sum of the parts padded with zeros."""
    for name in node.inputs:
        state.require_float(name)
    if _joins_pixels_of_one_value(state, node) and lower_moves(state, node):
        return
    axis = node.attributes["axis"] % len(state.shape(node.outputs[0]))
    like = next((name for name in node.inputs if name in state.views), node.inputs[0])
    try:
        last, size = state.channel_order(like, axis), state.shape(state.view(like).value)[2:]
    except NotOnNpu:
        if node.name in state.tail or state.own_order(like) is None or axis == 0:
            raise
        _concat_in_space(state, node, like, axis)
    else:
        parts = (state.arranged(x, (1, state.shape(x)[axis], *size), last) for x in node.inputs)
        state.put(node, Concat("", tuple(part.value for part in parts), ()), last)
    state.moved.pop(node.outputs[0], None)  # later moves start from the joined value


def _joins_pixels_of_one_value(state: Lowering, node: Operator) -> bool:
    """As YOLO's Focus does, which is a space-to-depth, or a padding that is made of slices."""
    name = node.outputs[0]
    origin = state.moved.get(name)
    if origin is None or len(origin.values) > 1 or not state.is_image(name):
        return False
    sizes = [image_shape(state.shape(name), last)[2:] for last in (False, True)]
    return state.shape(origin.values[0])[2:] not in sizes and node.name not in state.tail


def _concat_in_space(state: Lowering, node: Operator, like: str, axis: int) -> None:
    view, axes = state.image_axes(like)
    last, total, start = view.channels_last, "", 0
    parts = [state.arranged(x, image_shape(state.shape(x), last), last).value for x in node.inputs]
    along, length = axes.index(axis) - 1, state.shape(node.outputs[0])[axis]
    for x in parts:
        picks = [np.arange(size) for size in state.shape(x)[2:]]
        size = len(picks[along])
        picks[along] = within(np.arange(length) - start, size)
        x, start = state.resampled(x, *picks), start + size
        total = state.emit(Add("", (total, x), (), FloatFinish())) if total else x
    state.finish(node, total, last)


def split(state: Lowering, node: Operator) -> None:
    """Along the channels, or like any other move."""
    axis = node.attributes.get("axis", 0)
    last, x = state.channel_order(node.inputs[0], axis), state.view(node.inputs[0]).value
    start = 0
    for index, name in enumerate(node.outputs):
        state.require_float(name)
        stop = start + state.shape(name)[axis]
        state.finish(node, state.emit(Slice("", (x,), (), start, stop)), last, index)
        start = stop


def pad(state: Lowering, node: Operator) -> None:
    """With zeros, or with a mirrored, repeated or wrapped border. A negative amount crops."""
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
        x = state.resampled(x, rows, columns)
    elif top or left or bottom or right:  # in this form it joins the layer that follows
        pads = (top, left, bottom, right)
        x = state.emit(depthwise(np.ones((1, 1)), sizes[0], x, pads=pads))
    if any(ends[0]):
        x = state.emit(PickChannels("", (x,), (), channels))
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
    "Pad": pad,
}
