"""A fixed-point graph as ONNX nodes that give the chip's very integers.

The integers travel as float32, which holds a block's sum of at most 144 products exactly.
 Products of two 16-bit numbers
and global sums do not fit it, so they go through int64.
"""

import numpy as np

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.export.blocks import BlockWriter, block_counts
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, Layer, MaxPool, Multiplier, Pass
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN

_EXACT_BELOW = 1 << 23  # leaves float32 a bit for the half that rounding adds


def _each(per_channel: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """A constant that broadcasts over the channels: one number where all are the same."""
    same = (per_channel == per_channel[0]).all()
    return np.asarray(per_channel[0] if same else per_channel[:, None, None], dtype)


class ExactWriter(BlockWriter):
    """Writes fixed-point layers. Their inputs and results are whole numbers in float32."""

    def _result(self, layer: Layer) -> str:
        if isinstance(layer, MaxPool) and not layer.zero_padding:  # a window may be all padding
            limits = np.iinfo(self.graph.values[layer.inputs[0]].dtype)
            return self.limited(super()._result(layer), limits.min, limits.max)
        if not isinstance(layer, Conv | Dense | Add | Pass) or not isinstance(
            layer.finish, FixedFinish
        ):
            return super()._result(layer)
        shift = layer.finish.sum_shift
        if not isinstance(layer, Conv):
            return self._finish(layer.finish, self.limited(self._one_block(layer, shift)))
        blocks, shape = self.block_sums(layer)
        blocks = self._shifted(blocks, shift)
        if block_counts(layer) == (1, 1):
            return self._finish(layer.finish, self.limited(blocks))
        low, high = np.array(INT16_MIN, np.float32), np.array(INT16_MAX, np.float32)
        return self._finish(layer.finish, self.running_sum(blocks, shape, low, high))

    def limited(self, x: str, low: int = INT16_MIN, high: int = INT16_MAX) -> str:
        return self.node("Clip", x, np.array(low, np.float32), np.array(high, np.float32))

    def _shifted(self, x: str, shift: np.ndarray) -> str:
        if shift.any():
            x = self.node("Mul", x, _each(2.0**-shift))
        if shift.max() > 0:
            x = self.node("Floor", self.node("Add", x, _each(0.5 * (shift > 0))))
        return x

    def _one_block(self, layer: Dense | Add | Pass, shift: np.ndarray) -> str:
        if isinstance(layer, Dense):
            return self._shifted(self._dense_parts(layer), shift)
        x = layer.inputs[0]
        step = 8 if self.graph.values[x].dtype == "int8" else 0
        if isinstance(layer, Add):
            x = self.node("Add", *layer.inputs)
            x = self.limited(x, -128, 127) if layer.saturate else x
        return self._shifted(x, shift - step)

    def _dense_parts(self, layer: Dense) -> str:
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
            raise UnsupportedError(
                f"layer {layer.name}: its sums are too large for an exact export"
            )
        flat = self.node("Reshape", layer.inputs[0], np.array([-1], np.int64))
        x = self.node("Gather", flat, members[:, :, None])
        sums = self.node("MatMul", weights.swapaxes(0, 1).astype(np.float32), x)
        by_channel = self.node("Transpose", sums, perm=(1, 0, 2))
        return self.node("Reshape", by_channel, np.array([1, -1, count, 1], np.int64))

    def _finish(self, finish: FixedFinish, v: str) -> str:
        if finish.sum_gain.any():
            v = self.limited(self._shifted(v, -finish.sum_gain))
        if finish.bias.any() or finish.bias_shift.any():
            v = self.limited(
                self._shifted(self.node("Add", v, _each(finish.bias)), finish.bias_shift)
            )
        if finish.scale:
            v = self._multiplied(self._whole(v), finish.scale)
        if finish.slope:
            negative = self.node("Less", v, np.zeros((), np.float32))
            v = self.node("Where", negative, self._multiplied(self._whole(v), finish.slope), v)
        for op_type, limit in (("Max", finish.low), ("Min", finish.high)):
            if limit is not None:
                v = self.node(op_type, v, _each(limit))
        if finish.gain is not None and finish.gain.any():
            v = self.limited(self._shifted(v, -finish.gain))
        if finish.global_sum:
            total = self.node("ReduceSum", self._whole(v), np.array([2, 3], np.int64))
            total = self._shifted_whole(total, finish.global_sum.shift)
            v = self._multiplied(total, finish.global_sum.multiplier)
        return v if finish.bits == 16 else self.limited(self._shifted(v, np.array([8])), -128, 127)

    def _whole(self, x: str) -> str:
        return self.node("Cast", x, to=onnx.TensorProto.INT64)

    def _multiplied(self, whole: str, by: Multiplier) -> str:
        product = self._shifted_whole(self.node("Mul", whole, _each(by.factor, np.int64)), by.shift)
        return self.limited(self.node("Cast", product, to=onnx.TensorProto.FLOAT))

    def _shifted_whole(self, x: str, shift: np.ndarray) -> str:
        if shift.min() < 0:
            x = self.node("Mul", x, _each(1 << (-shift).clip(0).astype(np.int64), np.int64))
        if shift.max() <= 0:
            return x
        divisor = _each(1 << shift.clip(0).astype(np.int64), np.int64)
        x = self.node("Add", x, np.asarray(divisor >> 1))
        # Div rounds towards zero, so the remainder goes first.
        return self.node("Div", self.node("Sub", x, self.node("Mod", x, divisor)), divisor)
