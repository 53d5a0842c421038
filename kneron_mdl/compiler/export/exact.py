"""A fixed-point graph as ONNX nodes that give the chip's very integers.

The integers travel as float32, which holds 24 bits exactly. Products of two 16-bit numbers, global
sums and the largest sums of products do not fit it, so they go through int64.
"""

import math
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.export.blocks import block_counts, block_sums, narrow_passes, running_sum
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
    PadChannels,
    Pass,
    Rearrange,
    Resample,
    Slice,
)
from kneron_mdl.graph.arithmetic import signed_range
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.layers import widening

EXACT_NODES: LayerTable[str] = LayerTable("the exact ONNX exporter")

_EXACT_BELOW = 1 << 23  # leaves float32 a bit for the half that rounding adds


def _each(per_channel: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """A constant that broadcasts over the channels: one number where all are the same."""
    same = (per_channel == per_channel[0]).all()
    return np.asarray(per_channel[0] if same else per_channel[:, None, None], dtype)


@EXACT_NODES.register(Concat, Slice, PadChannels, Rearrange, Resample, Operator)
def _as_in_float(layer: Layer, writer: Writer) -> str:
    return FLOAT_NODES(layer, writer)


@EXACT_NODES.register(MaxPool)
def _max_pool(layer: MaxPool, writer: Writer) -> str:
    x, limits = FLOAT_NODES(layer, writer), np.iinfo(writer.graph.values[layer.inputs[0]].dtype)
    # A window may be all padding, which gives minus infinity in float.
    return x if layer.zero_padding else _limited(writer, x, limits.min, limits.max)


@EXACT_NODES.register(Conv)
def _conv(layer: Conv, writer: Writer) -> str:
    finish, total = fixed_finish(layer), None
    if block_counts(layer) == (1, 1):
        return _finish(writer, finish, _saturated(writer, _shifted_sums(writer, layer)[0], finish))
    low, high = (np.array(limit, np.float32) for limit in signed_range(finish.width))
    for part in narrow_passes(layer):
        total = running_sum(writer, *_shifted_sums(writer, part), low, high, total)
    return _finish(writer, finish, total or "")


def _shifted_sums(writer: Writer, layer: Conv) -> tuple[str, tuple[int, ...]]:
    """As `block_sums`, after their shift. Blocks too large for float32 are summed in parts."""
    shift, (outputs, inputs, *kernel) = fixed_finish(layer).sum_shift, layer.weights.shape
    largest = 128 * np.abs(layer.weights.astype(np.int32)).reshape(outputs, -1).sum(axis=1).max()
    if largest < _EXACT_BELOW or layer.block_channels or layer.passes is not None:
        blocks, shape = block_sums(writer, layer)
        return _shifted(writer, blocks, shift), shape
    channels = min(inputs, max(_EXACT_BELOW // (128 * 128 * math.prod(kernel)) - 1, 1))
    parts, shape = block_sums(writer, replace(layer, block_channels=channels))
    total = _whole(writer, parts)
    if shape[0] > 1:
        total = writer.node("ReduceSum", total, np.array([0], np.int64), keepdims=0)
    return _real(writer, _shifted_whole(writer, total, shift)), (1, *shape[1:])


@EXACT_NODES.register(Dense)
def _dense(layer: Dense, writer: Writer) -> str:
    return _one_block(writer, fixed_finish(layer), _dense_parts(writer, layer), 0)


@EXACT_NODES.register(Add, Pass)
def _add_or_pass(layer: Add | Pass, writer: Writer) -> str:
    x = layer.inputs[0]
    left_shift = int(math.log2(widening(writer.graph.values[x].dtype)))
    if isinstance(layer, Add) and layer.factors is not None:
        terms = (
            writer.node("Mul", *pair)
            for pair in zip(layer.inputs, map(_each, layer.factors), strict=True)
        )
        x, left_shift = writer.node("Add", *terms), 0
    elif isinstance(layer, Add):
        x = writer.node("Add", *layer.inputs)
        x = _limited(writer, x, -128, 127) if layer.saturate else x
    return _one_block(writer, fixed_finish(layer), x, left_shift)


def _one_block(writer: Writer, finish: FixedFinish, sums: str, left_shift: int) -> str:
    sums = _shifted(writer, sums, finish.sum_shift - left_shift)
    return _finish(writer, finish, _saturated(writer, sums, finish))


def _limited(writer: Writer, x: str, low: int, high: int) -> str:
    return writer.node("Clip", x, np.array(low, np.float32), np.array(high, np.float32))


def _saturated(writer: Writer, x: str, finish: FixedFinish) -> str:
    return _limited(writer, x, *signed_range(finish.width))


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
        v = _saturated(writer, _shifted(writer, v, -finish.sum_gain), finish)
    if finish.bias.any() or finish.bias_shift.any():
        v = writer.node("Add", v, _each(finish.bias))
        if finish.bias_shift.max() > 0 and 1 << finish.width > _EXACT_BELOW:
            v = _real(writer, _shifted_whole(writer, _whole(writer, v), finish.bias_shift))
        else:
            v = _shifted(writer, v, finish.bias_shift)
        v = _saturated(writer, v, finish)
    if finish.scale:
        v = _multiplied(writer, _whole(writer, v), finish.scale, finish)
    if finish.slope:
        negative = writer.node("Less", v, np.zeros((), np.float32))
        bent = _multiplied(writer, _whole(writer, v), finish.slope, finish)
        v = writer.node("Where", negative, bent, v)
    for op_type, limit in (("Max", finish.low), ("Min", finish.high)):
        if limit is not None:
            v = writer.node(op_type, v, _each(limit))
    if finish.gain is not None and finish.gain.any():
        v = _saturated(writer, _shifted(writer, v, -finish.gain), finish)
    if finish.global_sum:
        total = writer.node("ReduceSum", _whole(writer, v), np.array([2, 3], np.int64))
        total = _shifted_whole(writer, total, finish.global_sum.shift)
        v = _multiplied(writer, total, finish.global_sum.multiplier, finish)
    if finish.dropped_bits or finish.stored_bits < finish.width:
        v = _shifted(writer, v, np.array([finish.dropped_bits]))
        v = _limited(writer, v, *signed_range(finish.stored_bits))
    return without_bit_0(writer, v) if finish.bits == 15 else v


def without_bit_0(writer: Writer, x: str) -> str:
    """Integers rounded down to even ones."""
    halves = writer.node("Floor", writer.node("Mul", x, np.array(0.5)))
    return writer.node("Mul", halves, np.array(2.0))


def _whole(writer: Writer, x: str) -> str:
    return writer.node("Cast", x, to=onnx.TensorProto.INT64)


def _real(writer: Writer, whole: str) -> str:
    return writer.node("Cast", whole, to=onnx.TensorProto.FLOAT)


def _multiplied(writer: Writer, whole: str, by: Multiplier, finish: FixedFinish) -> str:
    product = writer.node("Mul", whole, _each(by.factor, np.int64))
    return _saturated(writer, _real(writer, _shifted_whole(writer, product, by.shift)), finish)


def _shifted_whole(writer: Writer, x: str, shift: np.ndarray) -> str:
    if shift.min() < 0:
        x = writer.node("Mul", x, _each(1 << (-shift).clip(0).astype(np.int64), np.int64))
    if shift.max() <= 0:
        return x
    divisor = _each(1 << shift.clip(0).astype(np.int64), np.int64)
    x = writer.node("Add", x, np.asarray(divisor >> 1))
    # Div rounds towards zero, so the remainder goes first.
    return writer.node("Div", writer.node("Sub", x, writer.node("Mod", x, divisor)), divisor)
