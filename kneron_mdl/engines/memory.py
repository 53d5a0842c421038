"""The buffers of a native plan: constant tables, and tensors that share space over time."""

import numpy as np

from kneron_mdl.engines.checks import check_memory
from kneron_mdl.native.plan import (
    ALIGNMENT,
    SLACK_BYTES,
    BufferTensor,
    aligned_bytes,
    aligned_copy,
)

CHANNEL_MULTIPLE = 16  # kernels store whole vectors, and no vector has more lanes


class Buffers:
    """Numbers the buffers. Tensors get their bytes only at the end, when all sizes are known."""

    def __init__(self) -> None:
        # Each is a constant, or the size of a tensor's space. Number 0 stands for none.
        self._buffers: list[np.ndarray | int] = [ALIGNMENT]
        self._free: list[int] = []

    def constant(self, array: np.ndarray, aligned: bool = False) -> int:
        """Keep an array. One that is read all the time should be `aligned` on a cache line."""
        self._buffers.append(aligned_copy(array) if aligned else np.ascontiguousarray(array))
        return len(self._buffers) - 1

    def pixels(
        self, shape: tuple[int, ...], element_bytes: int, tight: bool = False
    ) -> BufferTensor:
        """A tensor stored pixel by pixel. Only a copy may write to a `tight` one."""
        channels, rows, columns = shape[-3:]
        stored = channels if tight else -(-channels // CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE
        pitch = stored * element_bytes
        # The space that was freed last is the likeliest to be in the cache.
        buffer = self._free.pop() if self._free else self._new_space()
        pitches = columns * pitch, pitch, element_bytes
        tensor = BufferTensor(buffer, SLACK_BYTES, element_bytes, rows, columns, channels, *pitches)
        self._reserve(tensor, 2 * pitch + 2 * CHANNEL_MULTIPLE)  # views are read in whole vectors
        return tensor

    def planes(self, shape: tuple[int, ...], element_bytes: int) -> BufferTensor:
        """A tensor stored as (C, H, W) in a buffer of its own."""
        channels, rows, columns = shape[-3:]
        row = columns * element_bytes
        pitches = row, element_bytes, rows * row
        tensor = BufferTensor(
            self._new_space(), 0, element_bytes, rows, columns, channels, *pitches
        )
        self._reserve(tensor, 0)
        return tensor

    def _reserve(self, tensor: BufferTensor, extra_bytes: int) -> None:
        """Allow a kernel to touch `extra_bytes` after the tensor's end."""
        size = self._buffers[tensor.buffer]
        assert isinstance(size, int)
        self._buffers[tensor.buffer] = max(size, tensor.end + extra_bytes + SLACK_BYTES)

    def release(self, tensor: BufferTensor) -> None:
        self._free.append(tensor.buffer)

    def allocate(self) -> list[np.ndarray]:
        check_memory(sum(size for size in self._buffers if isinstance(size, int)))
        return [aligned_bytes(b) if isinstance(b, int) else b for b in self._buffers]

    def _new_space(self) -> int:
        self._buffers.append(0)
        return len(self._buffers) - 1
