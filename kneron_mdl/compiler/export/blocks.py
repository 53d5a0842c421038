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
    blocks, shape = block_sums(writer, layer)
    limit = layer.limit[:, None, None]
    total = running_sum(writer, blocks, shape, -limit, limit)
    return write_finish(writer, own_finish(layer), total)


def block_sums(writer: Writer, layer: Conv) -> tuple[str, tuple[int, ...]]:
    """The sum of each block, stacked in the chip's order, and the shape of one."""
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
    return x, shape


def running_sum(
    writer: Writer, blocks: str, shape: tuple[int, ...], low: np.ndarray, high: np.ndarray
) -> str:
    """Add up stacked blocks, keeping the total within the limits after each."""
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
    zeros = writer.node("ConstantOfShape", int64s(*shape))
    return writer.node("Scan", zeros, blocks, body=body, num_scan_inputs=1)
