"""A fixed-point graph as ONNX nodes that give the chip's very integers.

The integers travel as float32, which holds a block's sum of at most 144 products exactly. Products
of two 16-bit numbers and global sums do not fit it, so they go through int64.
"""

import math

import numpy as np

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.export.blocks import block_counts, block_sums, running_sum
from kneron_mdl.compiler.export.float_graph import FLOAT_NODES, Writer
from kneron_mdl.compiler.targets.restating import fixed_finish
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    FixedFinish,
    Layer,
    MaxPool,
    Multiplier,
    Operator,
    Pass,
    Resample,
    Slice,
)
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import widening

EXACT_NODES: LayerTable[str] = LayerTable("the exact ONNX exporter")

_EXACT_BELOW = 1 << 23  # leaves float32 a bit for the half that rounding adds


def _each(per_channel: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """A constant that broadcasts over the channels: one number where all are the same."""
    same = (per_channel == per_channel[0]).all()
    return np.asarray(per_channel[0] if same else per_channel[:, None, None], dtype)


@EXACT_NODES.register(Concat, Slice, Resample, Operator)
def _as_in_float(layer: Layer, writer: Writer) -> str:
    return FLOAT_NODES(layer, writer)


@EXACT_NODES.register(MaxPool)
def _max_pool(layer: MaxPool, writer: Writer) -> str:
    x, limits = FLOAT_NODES(layer, writer), np.iinfo(writer.graph.values[layer.inputs[0]].dtype)
    # A window may be all padding, which gives minus infinity in float.
    return x if layer.zero_padding else _limited(writer, x, limits.min, limits.max)


@EXACT_NODES.register(Conv)
def _conv(layer: Conv, writer: Writer) -> str:
    finish = fixed_finish(layer)
    blocks, shape = block_sums(writer, layer)
    blocks = _shifted(writer, blocks, finish.sum_shift)
    if block_counts(layer) == (1, 1):
        return _finish(writer, finish, _limited(writer, blocks))
    low, high = np.array(INT16_MIN, np.float32), np.array(INT16_MAX, np.float32)
    return _finish(writer, finish, running_sum(writer, blocks, shape, low, high))


@EXACT_NODES.register(Dense)
def _dense(layer: Dense, writer: Writer) -> str:
    return _one_block(writer, fixed_finish(layer), _dense_parts(writer, layer), 0)


@EXACT_NODES.register(Add, Pass)
def _add_or_pass(layer: Add | Pass, writer: Writer) -> str:
    x = layer.inputs[0]
    left_shift = int(math.log2(widening(writer.graph.values[x].dtype)))
    if isinstance(layer, Add):
        x = writer.node("Add", *layer.inputs)
        x = _limited(writer, x, -128, 127) if layer.saturate else x
    return _one_block(writer, fixed_finish(layer), x, left_shift)


def _one_block(writer: Writer, finish: FixedFinish, sums: str, left_shift: int) -> str:
    sums = _shifted(writer, sums, finish.sum_shift - left_shift)
    return _finish(writer, finish, _limited(writer, sums))


def _limited(writer: Writer, x: str, low: int = INT16_MIN, high: int = INT16_MAX) -> str:
    return writer.node("Clip", x, np.array(low, np.float32), np.array(high, np.float32))


def _shifted(writer: Writer, x: str, shift: np.ndarray) -> str:
    if shift.any():
        x = writer.node("Mul", x, _each(2.0**-shift))
    if shift.max() > 0:
        x = writer.node("Floor", writer.node("Add", x, _each(0.5 * (shift > 0))))
    return x


def _dense_parts(writer: Writer, layer: Dense) -> str:
    """The sum of each part, as (1, out, parts, 1)."""
    count, size = layer.part_count, layer.weights.shape[1]
    parts = np.zeros(size, int) if layer.parts is None else layer.parts
    # Each part gets a row of its inputs, filled up with inputs whose weight is 0.
    order, sizes = np.argsort(parts, kind="stable"), np.bincount(parts, minlength=count)
    present = np.arange(sizes.max()) < sizes[:, None]
    members = np.zeros(present.shape, np.int64)
    members[present] = order
    weights = layer.weights[:, members] * present
    if int(np.abs(weights.astype(np.int32)).sum(axis=-1).max()) * 128 >= _EXACT_BELOW:
        raise UnsupportedError(f"layer {layer.name}: its sums are too large for an exact export")
    flat = writer.node("Reshape", layer.inputs[0], np.array([-1], np.int64))
    x = writer.node("Gather", flat, members[:, :, None])
    sums = writer.node("MatMul", weights.swapaxes(0, 1).astype(np.float32), x)
    by_channel = writer.node("Transpose", sums, perm=(1, 0, 2))
    return writer.node("Reshape", by_channel, np.array([1, -1, count, 1], np.int64))


def _finish(writer: Writer, finish: FixedFinish, v: str) -> str:
    if finish.sum_gain.any():
        v = _limited(writer, _shifted(writer, v, -finish.sum_gain))
    if finish.bias.any() or finish.bias_shift.any():
        v = _limited(
            writer, _shifted(writer, writer.node("Add", v, _each(finish.bias)), finish.bias_shift)
        )
    if finish.scale:
        v = _multiplied(writer, _whole(writer, v), finish.scale)
    if finish.slope:
        negative = writer.node("Less", v, np.zeros((), np.float32))
        v = writer.node("Where", negative, _multiplied(writer, _whole(writer, v), finish.slope), v)
    for op_type, limit in (("Max", finish.low), ("Min", finish.high)):
        if limit is not None:
            v = writer.node(op_type, v, _each(limit))
    if finish.gain is not None and finish.gain.any():
        v = _limited(writer, _shifted(writer, v, -finish.gain))
    if finish.global_sum:
        total = writer.node("ReduceSum", _whole(writer, v), np.array([2, 3], np.int64))
        total = _shifted_whole(writer, total, finish.global_sum.shift)
        v = _multiplied(writer, total, finish.global_sum.multiplier)
    return (
        v if finish.bits == 16 else _limited(writer, _shifted(writer, v, np.array([8])), -128, 127)
    )


def _whole(writer: Writer, x: str) -> str:
    return writer.node("Cast", x, to=onnx.TensorProto.INT64)


def _multiplied(writer: Writer, whole: str, by: Multiplier) -> str:
    product = _shifted_whole(
        writer, writer.node("Mul", whole, _each(by.factor, np.int64)), by.shift
    )
    return _limited(writer, writer.node("Cast", product, to=onnx.TensorProto.FLOAT))


def _shifted_whole(writer: Writer, x: str, shift: np.ndarray) -> str:
    if shift.min() < 0:
        x = writer.node("Mul", x, _each(1 << (-shift).clip(0).astype(np.int64), np.int64))
    if shift.max() <= 0:
        return x
    divisor = _each(1 << shift.clip(0).astype(np.int64), np.int64)
    x = writer.node("Add", x, np.asarray(divisor >> 1))
    # Div rounds towards zero, so the remainder goes first.
    return writer.node("Div", writer.node("Sub", x, writer.node("Mod", x, divisor)), divisor)
