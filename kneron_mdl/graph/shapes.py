"""Descriptions of tensors, and the geometry of padding and windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

Pads = tuple[int, int, int, int]  # top, left, bottom, right; a negative one crops


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor that flows between layers."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    # Fixed point, where known (a NEF records it only at the edges): real = q / (scale * 2**radix),
    # with one entry, or one for each channel.
    scale: tuple[float, ...] = ()
    radix: tuple[int, ...] = ()


def window_count(size: int, kernel: int, stride: int, before: int, after: int) -> int:
    """How many windows fit along one axis."""
    return (size + before + after - kernel) // stride + 1


def window_counts(
    size: Sequence[int], kernel: Sequence[int], strides: Sequence[int], pads: Pads
) -> tuple[int, ...]:
    """How many windows fit down and across an input of `size` rows and columns."""
    return tuple(map(window_count, size, kernel, strides, pads[:2], pads[2:]))


def pad(x: np.ndarray, pads: Pads, fill: float = 0) -> np.ndarray:
    """Pad the last two axes, or crop them where a pad is negative."""
    top, left, bottom, right = (max(amount, 0) for amount in pads)
    rows, columns = x.shape[-2:]
    padded = np.full((*x.shape[:-2], top + rows + bottom, left + columns + right), fill, x.dtype)
    padded[..., top : top + rows, left : left + columns] = x
    top, left, bottom, right = (max(-amount, 0) for amount in pads)
    return padded[..., top : padded.shape[-2] - bottom, left : padded.shape[-1] - right]


def windows(x: np.ndarray, kernel: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """A view with the two axes of each window added at the end."""
    every = sliding_window_view(x, tuple(kernel), axis=(-2, -1))  # type: ignore[call-overload]
    return every[..., :: strides[0], :: strides[1], :, :]
