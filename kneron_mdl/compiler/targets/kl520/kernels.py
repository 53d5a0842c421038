"""Convolutions, dense layers and pooling windows in the shapes that the KL520 has."""

from dataclasses import replace

import numpy as np

from kneron_mdl.compiler.targets.kernels import (
    REQUANTISE,
    UNIT_WEIGHT,
    check_passes,
    copy_finish,
    has_blocks,
    kernel_passes,
    padded_to_3x3,
    ungrouped,
    used_pads,
)
from kneron_mdl.compiler.targets.kl520 import support
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.graph import Conv, FixedFinish, MaxPool
from kneron_mdl.graph.layers import Pads
from kneron_mdl.npu_sim.steps import Shape

Window = tuple[int, int, Pads]  # of a square pool: size, stride, pads


def pointwise_copy(name: str, source: str, channels: int) -> Conv:
    weights = np.eye(channels, dtype=np.int8)[:, :, None, None] * np.int8(UNIT_WEIGHT)
    block = support.POINTWISE_BLOCK
    return Conv(name, (source,), (name,), weights, copy_finish(channels), block_channels=block)


def legal_conv(layer: Conv, finish: FixedFinish, shape: Shape, reads_picture: bool) -> Conv:
    """The same values from an ungrouped 1x1 kernel, or from one of at least 3x3."""
    check_passes(layer)
    size = layer.weights.shape[1]
    pointwise = support.is_pointwise(layer) and not reads_picture
    block: int | None = support.SPATIAL_BLOCK
    # One channel to one is both kinds, and then keeps the kind that its block size names.
    depthwise = layer.is_depthwise and (layer.groups > 1 or not layer.block_channels)
    if depthwise and not reads_picture:
        block = None
    elif pointwise and has_blocks(layer, support.POINTWISE_BLOCK):
        block = support.POINTWISE_BLOCK
    elif not has_blocks(layer, support.SPATIAL_BLOCK):
        raise UnsupportedError(
            f"it rounds its sums after every {min(layer.block_channels or size, size)} input "
            f"channels of a group, which the chip does not; {REQUANTISE}"
        )
    layer = replace(layer, finish=finish)
    if block:
        layer = ungrouped(layer)
    if block != support.POINTWISE_BLOCK:
        layer = padded_to_3x3(_without_blank_edges(layer))
    kernel = layer.weights.shape[2:]
    return replace(
        layer,
        pads=used_pads(layer.pads, kernel, layer.strides, shape),
        block_channels=None if reads_picture else block,
        passes=kernel_passes(kernel),
    )


def _without_blank_edges(layer: Conv) -> Conv:
    """Drop the last rows and columns of a large kernel where they are zeros that lie on padding."""
    weights, (top, left, bottom, right) = layer.weights, layer.pads
    while bottom > 0 and weights.shape[2] > 3 and not weights[:, :, -1].any():
        weights, bottom = weights[:, :, :-1], bottom - 1
    while right > 0 and weights.shape[3] > 3 and not weights[..., -1].any():
        weights, right = weights[..., :-1], right - 1
    return replace(layer, weights=weights, pads=(top, left, bottom, right))


def pool_windows(layer: MaxPool, shape: Shape) -> list[Window]:
    """Windows of at most 3x3 and steps of at most 2 which, one after another, give the same maxima.

    A window of size 1 only picks every second row and column.
    """
    size, stride = layer.kernel[0], layer.strides[0]
    pads = used_pads(layer.pads, layer.kernel, layer.strides, shape)
    if layer.kernel == shape[1:] and not any(pads):
        # Any stride gives the one window; this one halves to the end.
        stride = 1 << size.bit_length() - 1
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
