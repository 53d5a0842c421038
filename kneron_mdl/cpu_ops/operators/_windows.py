"""The geometry of windows that slide over the axes after batch and channel."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.cpu_ops.operators._common import Array, Ints, check_size, choose, ints

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
MAX_TAPS = 1 << 18


@dataclass(frozen=True)
class Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0
    count: int = 0  # of windows

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def tap(self, index: int) -> slice:
        """Where one tap of every window lies on the padded axis."""
        start = index * self.dilation
        return slice(start, start + (self.count - 1) * self.stride + 1, self.stride)


def given_axes(x: Array, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints) -> list[Axis]:
    """The axes as the attributes state them, with no windows counted yet."""
    rank = x.ndim - 2
    steps = (ints(kernel), ints(strides) or [1] * rank, ints(dilations) or [1] * rank)
    amounts = ints(pads) or [0] * 2 * rank
    if len(amounts) != 2 * rank or any(len(s) != rank or min(s) < 1 for s in steps):
        raise InputError(f"kernel, strides and dilations {steps} or pads {amounts} are not valid")
    if math.prod(steps[0]) > MAX_TAPS:
        raise UnsupportedError(f"a kernel of {steps[0]} exceeds {MAX_TAPS} elements")
    columns = zip(x.shape[2:], *steps, amounts[:rank], amounts[rank:], strict=True)
    return [Axis(*column) for column in columns]


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def count_windows(axes: list[Axis], auto_pad: str, ceil_mode: int = 0) -> list[Axis]:
    choose("auto_pad", auto_pad, AUTO_PADS)
    return [_count(axis, auto_pad, ceil_mode) for axis in axes]


def _count(axis: Axis, auto_pad: str, ceil_mode: int) -> Axis:
    before, after = (axis.before, axis.after) if auto_pad == "NOTSET" else (0, 0)
    if auto_pad.startswith("SAME"):
        last_start = (axis.size - 1) // axis.stride * axis.stride
        before, after = split_padding(max(last_start + axis.reach - axis.size, 0), auto_pad)
    room = axis.size + before + after - axis.reach
    count = room // axis.stride + 1
    # The extra window of ceil_mode must not start in the padding.
    if ceil_mode and room % axis.stride and count * axis.stride < axis.size + before:
        count += 1
    if count < 1:
        raise InputError(f"a window of {axis.reach} does not fit into an axis of {axis.size}")
    return Axis(axis.size, axis.kernel, axis.stride, axis.dilation, before, after, count)


def taps(axes: list[Axis]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each position in the kernel, with the index that picks it from every window."""
    for position in itertools.product(*(range(axis.kernel) for axis in axes)):
        yield position, (..., *(axis.tap(k) for axis, k in zip(axes, position, strict=True)))


def padded(x: Array, axes: list[Axis], fill: Any) -> Array:
    """`x` with enough padding for every window."""
    widths = [(0, 0), (0, 0)]
    for axis in axes:
        needed = (axis.count - 1) * axis.stride + axis.reach
        widths.append((axis.before, max(needed - axis.before - axis.size, 0)))
    check_size(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    return np.pad(x, widths, constant_values=fill)
