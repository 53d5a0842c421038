"""A list of numpy calls on arrays that are laid out once, so that a run is only the calls."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kneron_mdl.engines.checks import check_memory
from kneron_mdl.graph.layers import Pads


class Tape:
    """Arrays are taken and given back while recording, in the order in which the run uses them."""

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []
        self._free: list[np.ndarray] = []
        self._bytes = 0

    def call(self, function: Callable[..., object], *arguments: Any, **named: Any) -> None:
        self.calls.append(partial(function, *arguments, **named))

    def copy(self, target: np.ndarray, source: np.ndarray | int) -> None:
        if target.size:
            self.call(target.__setitem__, ..., source)

    def take(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        # The space that was given back last is the likeliest to be in the cache.
        fitting = [i for i, space in enumerate(self._free) if size <= space.size <= 16 * size]
        if fitting:
            space = self._free.pop(fitting[-1])
        else:
            self._bytes += size
            check_memory(self._bytes)
            space = np.empty(size, np.uint8)
        return space[:size].view(dtype).reshape(shape)

    def give(self, array: np.ndarray) -> None:
        assert isinstance(array.base, np.ndarray)
        self._free.append(array.base)

    def padded(self, x: np.ndarray, pads: Pads, fill: int = 0) -> np.ndarray:
        """A padded or cropped copy of (rows, columns, channels)."""
        top, left, bottom, right = pads
        rows, columns, channels = x.shape
        result = self.take((top + rows + bottom, left + columns + right, channels))
        y0, y1 = _overlap(top, rows, result.shape[0])
        x0, x1 = _overlap(left, columns, result.shape[1])
        for border in (result[:y0], result[y1:], result[y0:y1, :x0], result[y0:y1, x1:]):
            self.copy(border, fill)
        self.copy(result[y0:y1, x0:x1], x[y0 - top : y1 - top, x0 - left : x1 - left])
        return result


def _overlap(start: int, size: int, limit: int) -> tuple[int, int]:
    return min(max(start, 0), limit), min(max(start + size, 0), limit)


def view(
    x: np.ndarray, shape: tuple[int, ...], steps: tuple[int, ...], at: tuple[int, ...] = ()
) -> np.ndarray:
    """Any strided view of a contiguous array, from the index `at`; `steps` count elements."""
    offset = sum(index * stride for index, stride in zip(at, x.strides, strict=False))
    return np.ndarray(shape, x.dtype, x.data, offset, [step * x.itemsize for step in steps])
