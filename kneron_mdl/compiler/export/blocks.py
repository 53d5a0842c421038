"""Convolutions whose running sum saturates after each block, as one Conv and one Scan."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.export.float_graph import FLOAT_NODES, Writer, int64s, write_finish
from kneron_mdl.compiler.weights import own_finish
from kneron_mdl.graph import Conv, FloatFinish, Value, infer_value


@dataclass(frozen=True, eq=False)
class SaturatingConv(Conv):
    """A float convolution that keeps its running sum within plus and minus `limit`."""

    limit: np.ndarray = field(kw_only=True)


def block_counts(layer: Conv) -> tuple[int, int]:
    """The passes of a convolution, and the blocks of channels in each."""
    inputs = layer.weights.shape[1]
    passes = 1 if layer.passes is None else int(layer.passes.max()) + 1
    return passes, -(-inputs // (layer.block_channels or inputs))


@FLOAT_NODES.register(SaturatingConv)
def _saturating_conv(layer: SaturatingConv, writer: Writer) -> str:
    limit, total = layer.limit[:, None, None], None
    for part in narrow_passes(layer):
        total = running_sum(writer, *block_sums(writer, part), -limit, limit, total)
    return write_finish(writer, own_finish(layer), total or "")


def narrow_passes(layer: Conv) -> list[Conv]:
    """The layer itself; or, if a pass is at most a row of three taps, a layer for each pass.

    Stacked in one Conv, each of the 49 passes of a 7x7 kernel would get a whole kernel.
    """
    if layer.passes is None or layer.passes.size > 3 * block_counts(layer)[0]:
        return [layer]
    parts, (top, left, bottom, right), (height, width) = [], layer.pads, layer.kernel
    for number in np.unique(layer.passes):
        is_own = layer.passes == number
        (y, x), (y_end, x_end) = (
            np.argwhere(is_own).min(axis=0),
            np.argwhere(is_own).max(axis=0) + 1,
        )
        pads = top - int(y), left - int(x), bottom - int(height - y_end), right - int(width - x_end)
        weights = (layer.weights * is_own)[:, :, y:y_end, x:x_end]
        parts.append(replace(layer, weights=weights, pads=pads, passes=None))
    return parts


def block_sums(writer: Writer, layer: Conv) -> tuple[str, tuple[int, ...]]:
    """The sum of each block, stacked in the chip's order, and their (blocks, C, H, W)."""
    (passes, count), (outputs, inputs, *kernel) = block_counts(layer), layer.weights.shape
    groups, size = layer.groups, min(layer.block_channels or inputs, inputs)
    x = layer.inputs[0]
    source = Value(writer.graph.values[x].shape)
    shape = infer_value(replace(layer, finish=FloatFinish()), [source]).shape
    if count * size > inputs:  # the last block is filled up with channels of weight 0
        channels = np.arange(groups)[:, None] * inputs + np.arange(count * size) % inputs
        x = writer.node("Gather", x, channels.ravel().astype(np.int64), axis=1)
    weights = np.pad(layer.weights, ((0, 0), (0, count * size - inputs), (0, 0), (0, 0)))
    weights = weights.reshape(groups, -1, count, 1, size, *kernel).transpose(0, 2, 3, 1, 4, 5, 6)
    if layer.passes is not None:
        weights = weights * (layer.passes == np.arange(passes).reshape(-1, 1, 1, 1, 1))
    weights = weights.reshape(-1, size, *kernel).astype(np.float32)
    whole = Conv("", (x,), (), weights, FloatFinish(), layer.strides, layer.pads, groups * count)
    x = FLOAT_NODES(whole, writer)
    if sum(n > 1 for n in (groups, count, passes)) > 1:
        x = writer.node("Reshape", x, int64s(groups, count, passes, math.prod(shape) // groups))
        x = writer.node("Transpose", x, perm=(2, 1, 0, 3))
    if passes * count > 1:
        x = writer.node("Reshape", x, int64s(passes * count, 1, outputs, *shape[2:]))
    return x, (passes * count, *shape[1:])


def running_sum(
    writer: Writer,
    blocks: str,
    shape: tuple[int, ...],
    low: np.ndarray,
    high: np.ndarray,
    start: str | None = None,
) -> str:
    """Add stacked blocks to `start`, keeping the total within the limits after each."""
    if shape[0] == 1:
        total = writer.node("Add", start, blocks) if start else blocks
        return writer.node("Min", writer.node("Max", total, low), high)
    shape = (1, *shape[1:])
    helper = onnx.helper
    before, block, added, raised, after = (
        f"{blocks}/{role}" for role in ("sum", "block", "added", "raised", "limited")
    )
    nodes = [
        helper.make_node("Add", [before, block], [added]),
        helper.make_node("Max", [added, writer.constant(low)], [raised]),
        helper.make_node("Min", [raised, writer.constant(high)], [after]),
    ]
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name in (before, block, after)
    ]
    body = helper.make_graph(nodes, "add and saturate", ports[:2], ports[2:])
    start = start or writer.node("ConstantOfShape", int64s(*shape))
    return writer.node("Scan", start, blocks, body=body, num_scan_inputs=1)
