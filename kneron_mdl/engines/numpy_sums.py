"""The sums of convolutions and dense layers, by BLAS on floats that hold them exactly.

Tensors are (rows, columns, channels). Each class records the sums for a band of result rows into
`out`, which has the type that its `Arithmetic` names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from kneron_mdl.engines.numpy_stages import FloatStage, exact_float
from kneron_mdl.engines.numpy_tape import Tape, view
from kneron_mdl.engines.stages import AffineStage
from kneron_mdl.engines.sums import WeightedSums
from kneron_mdl.graph import Conv
from kneron_mdl.graph.arithmetic import signed_range

FLOAT32_TOTAL_BITS = 22  # a total must stay within one power of two


class Arithmetic:
    """What to multiply a layer's weights by, what to add to its sums, and how to go on from there.

    A single block takes the first stage's gain and bias. Several blocks are each scaled by their
    shift, and rounded by adding them to a total so large that its last bit is worth 1; a bias of
    half their smallest step turns that rounding's ties upwards.
    """

    def __init__(self, head: WeightedSums, first: AffineStage, columns: int) -> None:
        self.stage = FloatStage(first, columns)
        self.narrowed = head.narrowed
        self.folded = not head.narrowed and self.stage.foldable
        channels = len(head.weights)
        self.dtype = self.stage.dtype if self.folded else exact_float(2 * head.sum_bound + 1)
        if head.narrowed and head.width > FLOAT32_TOTAL_BITS:
            self.dtype = np.float64
        if self.folded:
            self.gain, self.bias = self.stage.gain, self.stage.bias
        elif head.narrowed:
            self.gain = np.ldexp(1.0, -head.sum_shift.astype(np.intc)).astype(self.dtype)
            self.bias = np.where(head.sum_shift > 0, self.gain / 2, 0).astype(self.dtype)
        else:
            self.gain, self.bias = np.ones(channels, self.dtype), np.zeros(channels, self.dtype)
        zero = 1.5 * 2 ** np.finfo(self.dtype).nmant
        self.zero, *self._limits = (
            np.array(zero + n, self.dtype) for n in (0, *signed_range(head.width))
        )

    def add_block(self, tape: Tape, total: np.ndarray, block: np.ndarray) -> None:
        tape.call(np.add, total, block, total)
        tape.call(total.clip, *self._limits, total)

    def finish(self, tape: Tape, sums: np.ndarray) -> None:
        """The layer's first stage, on (rows, columns * channels)."""
        if self.narrowed:
            tape.call(np.subtract, sums, self.zero, sums)
        (self.stage.record_rest if self.folded else self.stage.record)(tape, sums)


@contextmanager
def _band_input(
    tape: Tape, layer: Conv, x: np.ndarray, first_row: int, rows: int
) -> Iterator[np.ndarray]:
    """The padded input that `rows` result rows read."""
    top, left, _, right = layer.pads
    start = first_row * layer.strides[0] - top
    stop = start + (rows - 1) * layer.strides[0] + layer.weights.shape[2]
    if not left and not right and start >= 0 and stop <= len(x):
        yield x[start:stop]
    else:
        padded = tape.padded(x, (-start, left, stop - len(x), right))
        yield padded
        tape.give(padded)


class _Section(NamedTuple):
    """Blocks of one shape: a box of taps, and equal runs of each group's channels."""

    origin: tuple[int, int, int]  # kernel row, kernel column, channel
    shape: tuple[int, ...]  # rows, columns, channels
    weights: np.ndarray  # (blocks, groups, inputs + 1, outputs); the last row is the bias


class ConvSums:
    def __init__(self, layer: Conv, arithmetic: Arithmetic) -> None:
        self._layer, self._arithmetic = layer, arithmetic
        _, channels, *kernel = layer.weights.shape
        run = min(layer.block_channels or channels, channels)
        whole = channels - channels % run
        passes = np.zeros(kernel, np.intp) if layer.passes is None else layer.passes
        self._sections = [
            self._section(passes == number, first, stop, size)
            for number in sorted(set(passes.ravel().tolist()))
            for first, stop, size in ((0, whole, run), (whole, channels, channels - whole))
            if size
        ]
        self.inputs_a_pixel = layer.groups * max(s.weights[:, 0, :, 0].size for s in self._sections)

    def _section(self, taps: np.ndarray, first: int, stop: int, size: int) -> _Section:
        groups, arithmetic = self._layer.groups, self._arithmetic
        rows, columns = (slice(int(i.min()), int(i.max()) + 1) for i in np.nonzero(taps))
        box = self._layer.weights[:, first:stop, rows, columns]
        box = box if taps.all() else box * taps[rows, columns]
        box = box.reshape(groups, len(box) // groups, -1, size, *box.shape[2:])
        box = box.transpose(2, 0, 4, 5, 3, 1)
        flat = box.reshape(len(box), groups, -1, box.shape[-1])
        weights = np.empty((len(box), groups, flat.shape[2] + 1, flat.shape[3]), arithmetic.dtype)
        weights[:, :, :-1] = flat
        weights[:, :, :-1] *= arithmetic.gain.reshape(groups, 1, -1)
        weights[:, :, -1] = arithmetic.bias.reshape(groups, -1)
        return _Section((rows.start, columns.start, first), box.shape[2:5], weights)

    def record(self, tape: Tape, x: np.ndarray, first_row: int, out: np.ndarray) -> None:
        with _band_input(tape, self._layer, x, first_row, len(out)) as padded:
            self._record(tape, padded, out)

    def _record(self, tape: Tape, padded: np.ndarray, out: np.ndarray) -> None:
        arithmetic = self._arithmetic
        block = tape.take(out.shape, out.dtype) if arithmetic.narrowed else out
        total, by_group = (
            array.reshape(out.shape[0] * out.shape[1], self._layer.groups, -1).swapaxes(0, 1)
            for array in (out, block)
        )
        started = False
        for section in self._sections:
            patches = self._patches(tape, section, padded, out.shape[:2])
            for inputs, weights in zip(patches, section.weights, strict=True):
                tape.call(np.matmul, inputs, weights, by_group if started else total)
                if arithmetic.narrowed:
                    arithmetic.add_block(tape, out, block if started else arithmetic.zero)
                started = True
            tape.give(patches)
        if block is not out:
            tape.give(block)

    def _patches(
        self, tape: Tape, section: _Section, padded: np.ndarray, size: tuple[int, ...]
    ) -> np.ndarray:
        """(blocks, groups, pixels, inputs + 1), the last input being 1."""
        blocks, groups, inputs, _ = section.weights.shape
        down, across = self._layer.strides
        column = padded.shape[2]
        row = padded.shape[1] * column
        windows = view(
            padded,
            (blocks, groups, *size, *section.shape),
            (section.shape[2], column // groups, down * row, across * column, row, column, 1),
            section.origin,
        )
        patches = tape.take((blocks, groups, size[0] * size[1], inputs), section.weights.dtype)
        tape.copy(patches[..., -1], 1)
        target = patches[..., :-1].reshape(windows.shape)  # splitting axes never copies
        if target.dtype == windows.dtype and 1 < section.shape[2] < column:
            # A run of channels as one element saves a level of numpy's loops.
            run = f"V{section.shape[2] * target.itemsize}"
            target, windows = target.view(run), windows.view(run)
        tape.copy(target, windows)
        return patches


class DepthwiseSums:
    """One block, one output a channel. Weights are repeated along a row, for long inner loops."""

    def __init__(self, layer: Conv, arithmetic: Arithmetic, columns: int) -> None:
        self._layer = layer
        weights = layer.weights[:, 0].transpose(1, 2, 0) * arithmetic.gain
        self._weights, self._bias = np.tile(weights, columns), np.tile(arithmetic.bias, columns)
        self.inputs_a_pixel = len(layer.weights) * layer.strides[0] * layer.strides[1]

    def record(self, tape: Tape, x: np.ndarray, first_row: int, out: np.ndarray) -> None:
        with _band_input(tape, self._layer, x, first_row, len(out)) as padded:
            self._record(tape, padded, out)

    def _record(self, tape: Tape, padded: np.ndarray, out: np.ndarray) -> None:
        (rows, columns, channels), (height, width, length) = out.shape, self._weights.shape
        (down, across), row = self._layer.strides, padded.shape[1] * channels
        source, shifted = padded, channels
        if across > 1:  # gather the columns that each tap meets
            shape = (rows - 1) * down + height, width, columns, channels
            source = tape.take(shape)
            tape.copy(source, view(padded, shape, (row, channels, across * channels, 1)))
            row, shifted = width * length, length
        windows = view(source, (rows, *self._weights.shape), (down * row, row, shifted, 1))
        sums = out.reshape(rows, length)
        tape.call(np.einsum, "yijx,ijx->yx", windows, self._weights, out=sums)
        tape.call(np.add, sums, self._bias, sums)
        if source is not padded:
            tape.give(source)


class DenseSums:
    """Each result row is one part."""

    inputs_a_pixel = 0

    def __init__(self, head: WeightedSums, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._order = np.argsort(head.block_of, kind="stable")
        self._ends = np.searchsorted(head.block_of[self._order], range(head.blocks + 1)).tolist()
        self._weights = head.weights.T[self._order].astype(arithmetic.dtype, order="C")
        self._weights *= arithmetic.gain

    def record(self, tape: Tape, x: np.ndarray, first_row: int, out: np.ndarray) -> None:
        ends = self._ends[first_row : first_row + len(out) + 1]
        channel, pixel = np.divmod(self._order[ends[0] : ends[-1]], x.shape[0] * x.shape[1])
        inputs = np.empty(len(channel), x.dtype)
        tape.call(x.take, pixel * x.shape[2] + channel, out=inputs)
        for sums, start, stop in zip(out[:, 0], ends, ends[1:], strict=False):
            members = inputs[start - ends[0] : stop - ends[0]]
            tape.call(np.matmul, members, self._weights[start:stop], sums)
        tape.call(np.add, out, self._arithmetic.bias, out)
        if self._arithmetic.narrowed:
            self._arithmetic.add_block(tape, out, self._arithmetic.zero)


Sums = ConvSums | DepthwiseSums | DenseSums


def make_sums(head: WeightedSums, arithmetic: Arithmetic, columns: int) -> Sums:
    layer = head.layer
    if not isinstance(layer, Conv):
        return DenseSums(head, arithmetic)
    if layer.is_depthwise and not head.narrowed:
        return DepthwiseSums(layer, arithmetic, columns)
    return ConvSums(layer, arithmetic)
