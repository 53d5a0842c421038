"""Convolutions in the shapes that chips with 3x3 multipliers have, and ones that only copy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.finishes import every
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, FixedFinish, MaxPool
from kneron_mdl.graph.shapes import Pads, window_count, window_counts
from kneron_mdl.npu_sim.steps import Shape, ceil_div

# A weight of 16 and a left shift by 4 turn x into 256 * x, which is stored as x.
UNIT_WEIGHT, UNIT_SHIFT = 16, -4
REQUANTISE = "quantise the layer that `Target.fit` returns"


def copy_finish(channels: int) -> FixedFinish:
    """The finish with which a weight of `UNIT_WEIGHT` copies."""
    return replace(FixedFinish.neutral(channels), sum_shift=every(channels, UNIT_SHIFT))


def depthwise_copy(
    channels: int, finish: FixedFinish | None = None, tap: int = UNIT_WEIGHT
) -> Conv:
    """A 1x1 depthwise layer, without names, that hands `256 * x` to its finish."""
    weights = np.full((channels, 1, 1, 1), tap, np.int8)
    finish = (
        replace(finish, sum_shift=every(channels, UNIT_SHIFT)) if finish else copy_finish(channels)
    )
    return Conv("", (), (), weights, finish, groups=channels)


def used_pads(pads: Pads, kernel: Sequence[int], strides: Sequence[int], shape: Shape) -> Pads:
    """The pads without the bottom rows and right columns that no window reaches."""
    after = []
    for axis, size in enumerate(shape[1:]):
        count = window_count(size, kernel[axis], strides[axis], pads[axis], pads[axis + 2])
        after.append(max((count - 1) * strides[axis] + kernel[axis] - pads[axis] - size, 0))
    return pads[0], pads[1], after[0], after[1]


def padded_to_3x3(layer: Conv) -> Conv:
    """Surround a small kernel with zeros, on the sides where that keeps the padding least."""
    pads = list(layer.pads)
    zeros = [(0, 0), (0, 0)]
    for axis, size in enumerate(layer.weights.shape[2:]):
        given = pads[axis], pads[axis + 2]
        for _ in range(3 - size):
            pads[axis if pads[axis] <= pads[axis + 2] else axis + 2] += 1
        zeros.append((pads[axis] - given[0], pads[axis + 2] - given[1]))
    weights = np.pad(layer.weights, zeros) if np.any(zeros) else layer.weights
    return replace(layer, weights=weights, pads=(pads[0], pads[1], pads[2], pads[3]))


def has_blocks(layer: Conv, block: int) -> bool:
    """Whether the layer rounds its sums where a chip with blocks of this many channels does."""
    size = layer.weights.shape[1]
    return min(layer.block_channels or size, size) == min(block, size) and groups_align(
        layer, block
    )


def check_passes(layer: Conv) -> None:
    """Raise unless the layer's passes are those of `kernel_passes`."""
    one_pass = np.zeros(layer.weights.shape[2:], np.int32)
    expected = kernel_passes(one_pass.shape)
    given = one_pass if layer.passes is None else layer.passes
    if not np.array_equal(given, one_pass if expected is None else expected):
        raise UnsupportedError(f"its passes are not the chip's 3x3 squares; {REQUANTISE}")


def pass_count(kernel: int) -> int:
    """The 3x3 passes that cover a kernel along one axis."""
    return ceil_div(kernel, 3)


def kernel_passes(kernel: Sequence[int]) -> np.ndarray | None:
    """Each tap's pass: the 3x3 squares from the top left, row by row."""
    if max(kernel) <= 3:
        return None
    rows, columns = (np.arange(size, dtype=np.int32) // 3 for size in kernel)
    return rows[:, None] * pass_count(kernel[1]) + columns


def groups_align(layer: Conv, block: int) -> bool:
    """Whether blocks counted from channel 0 cut every group as blocks counted within it do."""
    size = layer.weights.shape[1]
    return layer.groups == 1 or size * layer.groups <= block or not (size % block and block % size)


def ungrouped(layer: Conv) -> Conv:
    """The same products as an ordinary convolution, with zeros between the groups."""
    if layer.groups == 1:
        return layer
    outputs, size, *kernel = layer.weights.shape
    each = np.arange(layer.groups)
    weights = np.zeros(
        (len(each), outputs // len(each), len(each), size, *kernel), layer.weights.dtype
    )
    weights[each, :, each] = layer.weights.reshape(len(each), -1, size, *kernel)
    return replace(layer, weights=weights.reshape(outputs, -1, *kernel), groups=1)


def crops(layer: Conv | MaxPool, shape: Shape) -> bool:
    """Whether a negative pad takes away a window."""
    top, left, bottom, right = layer.pads
    whole = replace(layer, pads=(top, left, max(bottom, 0), max(right, 0)))
    return min(top, left) < 0 or result_size(whole, shape) != result_size(layer, shape)


def result_size(layer: Conv | MaxPool, shape: Shape) -> tuple[int, int]:
    """The rows and columns that a layer makes of an input of this shape."""
    rows, columns = window_counts(shape[1:], layer.kernel, layer.strides, layer.pads)
    return rows, columns


def exact_pads(layer: Conv | MaxPool, counts: Sequence[int], size: Sequence[int]) -> Pads:
    """The pads with which the last window ends at the edge. A negative one crops."""
    bottom, right = (
        (counts[axis] - 1) * layer.strides[axis]
        + layer.kernel[axis]
        - layer.pads[axis]
        - size[axis]
        for axis in (0, 1)
    )
    return layer.pads[0], layer.pads[1], bottom, right
