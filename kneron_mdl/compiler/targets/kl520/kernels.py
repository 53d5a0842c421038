"""Convolutions, dense layers and pooling windows in the shapes that the KL520 has."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.kl520 import support
from kneron_mdl.compiler.targets.kl520.finishes import every
from kneron_mdl.compiler.targets.kl520.geometry import Shape
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, Dense, FixedFinish, MaxPool
from kneron_mdl.graph.layers import Pads
from kneron_mdl.graph.shapes import window_count

# A weight of 16 and a left shift by 4 turn x into 256 * x, which is stored as x.
UNIT_WEIGHT, UNIT_SHIFT = 16, -4
_REQUANTISE = "quantise the layer that `fit_layer` returns"

Window = tuple[int, int, Pads]  # of a square pool: size, stride, pads


def copy_finish(channels: int) -> FixedFinish:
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


def pointwise_copy(name: str, source: str, channels: int) -> Conv:
    weights = np.eye(channels, dtype=np.int8)[:, :, None, None] * np.int8(UNIT_WEIGHT)
    block = support.POINTWISE_BLOCK
    return Conv(name, (source,), (name,), weights, copy_finish(channels), block_channels=block)


def legal_conv(layer: Conv, finish: FixedFinish, shape: Shape, reads_picture: bool) -> Conv:
    """The same values from an ungrouped 1x1 kernel, or from one of at least 3x3."""
    _check_passes(layer)
    size = layer.weights.shape[1]
    given = min(layer.block_channels or size, size)
    pointwise = support.is_pointwise(layer) and not reads_picture
    block: int | None = support.SPATIAL_BLOCK
    # One channel to one is both kinds, and then keeps the kind that its block size names.
    depthwise = support.is_depthwise(layer) and (layer.groups > 1 or not layer.block_channels)
    if depthwise and not reads_picture:
        block = None
    elif pointwise and _has_blocks(layer, given, support.POINTWISE_BLOCK):
        block = support.POINTWISE_BLOCK
    elif not _has_blocks(layer, given, support.SPATIAL_BLOCK):
        raise UnsupportedError(
            f"it rounds its sums after every {given} input channels of a group, "
            f"which the chip does not; {_REQUANTISE}"
        )
    layer = replace(layer, finish=finish)
    if block:
        layer = support.ungrouped(layer)
    if block != support.POINTWISE_BLOCK:
        layer = padded_to_3x3(_without_blank_edges(layer))
    kernel = layer.weights.shape[2:]
    return replace(
        layer,
        pads=used_pads(layer.pads, kernel, layer.strides, shape),
        block_channels=None if reads_picture else block,
        passes=support.kernel_passes(kernel),
    )


def _has_blocks(layer: Conv, given: int, block: int) -> bool:
    return given == min(block, layer.weights.shape[1]) and support.groups_align(layer, block)


def _check_passes(layer: Conv) -> None:
    one_pass = np.zeros(layer.weights.shape[2:], np.int32)
    expected = support.kernel_passes(one_pass.shape)
    given = one_pass if layer.passes is None else layer.passes
    if not np.array_equal(given, one_pass if expected is None else expected):
        raise UnsupportedError(f"its passes are not the chip's 3x3 squares; {_REQUANTISE}")


def _without_blank_edges(layer: Conv) -> Conv:
    """Drop the last rows and columns of a large kernel where they are zeros that lie on padding."""
    weights, (top, left, bottom, right) = layer.weights, layer.pads
    while bottom > 0 and weights.shape[2] > 3 and not weights[:, :, -1].any():
        weights, bottom = weights[:, :, :-1], bottom - 1
    while right > 0 and weights.shape[3] > 3 and not weights[..., -1].any():
        weights, right = weights[..., :-1], right - 1
    return replace(layer, weights=weights, pads=(top, left, bottom, right))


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


def used_pads(pads: Pads, kernel: Sequence[int], strides: Sequence[int], shape: Shape) -> Pads:
    """The pads without the bottom rows and right columns that no window reaches."""
    after = []
    for axis, size in enumerate(shape[1:]):
        count = window_count(size, kernel[axis], strides[axis], pads[axis], pads[axis + 2])
        after.append(max((count - 1) * strides[axis] + kernel[axis] - pads[axis] - size, 0))
    return pads[0], pads[1], after[0], after[1]


def legal_dense(layer: Dense, finish: FixedFinish, shape: Shape) -> Dense:
    """The layer with its parts numbered as the chip meets them, which changes no value."""
    parts, count = support.dense_parts(shape)
    given = np.zeros_like(parts) if layer.parts is None else layer.parts
    pairs = np.unique(given.astype(np.int64) * count + parts)
    same_groups = len(pairs) == len(np.unique(given)) == len(np.unique(parts))
    if layer.part_count != count or not same_groups:
        raise UnsupportedError(f"its parts are not the chip's {count} entries; {_REQUANTISE}")
    if finish.scale or finish.gain is not None or not finish.global_sum:
        raise UnsupportedError(
            "a dense layer on the chip ends in a global sum and has no scale or activation; "
            "store 16 bits and give those to a following Pass"
        )
    return replace(layer, finish=finish, parts=parts)


def pool_windows(layer: MaxPool, shape: Shape) -> list[Window]:
    """Windows of at most 3x3 and steps of at most 2 which, one after another, give the same maxima.

    A window of size 1 only picks every second row and column.
    """
    size, stride = layer.kernel[0], layer.strides[0]
    pads = used_pads(layer.pads, layer.kernel, layer.strides, shape)
    if layer.kernel == shape[1:] and not any(pads):
        stride = (
            1 << size.bit_length() - 1
        )  # any stride gives the one window; this halves to the end
    windows: list[Window] = []
    while size > 1 or stride > 1:
        if size <= 3:
            step = min(stride, 2)
            windows.append((size, step, pads))
            size, stride, pads = 1, stride // step, (0, 0, 0, 0)
        elif stride > 1 and not any(pads):
            first = 2 + size % 2
            windows.append((first, 2, pads))
            size, stride = (size - first) // 2 + 1, stride // 2
        else:
            top, left, bottom, right = (min(pad, 1) for pad in pads)
            windows.append((3, 1, (top, left, bottom, right)))
            size, pads = (
                size - 2,
                (pads[0] - top, pads[1] - left, pads[2] - bottom, pads[3] - right),
            )
    return windows
