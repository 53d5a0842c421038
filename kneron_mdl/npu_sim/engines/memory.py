"""The buffers of a native plan: constant tables, and tensors that share space over time."""

import numpy as np

from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.native.plan import SLACK_BYTES, Tensor, aligned_zeros

CHANNEL_MULTIPLE = 16  # kernels store whole vectors, and no vector has more lanes
MAX_BYTES = 1 << 31


class Memory:
    """Numbers the buffers. Tensors get their bytes only at the end, when all sizes are known."""

    def __init__(self) -> None:
        self._buffers: list[np.ndarray | int] = []  # a constant, or the size of a tensor's space
        self._free: list[int] = []

    def constant(self, array: np.ndarray) -> int:
        buffer = aligned_zeros(array.nbytes)
        buffer.view(array.dtype).reshape(array.shape)[...] = array
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def pixels(self, shape: tuple[int, ...], element_bytes: int, tight: bool = False) -> Tensor:
        """A tensor stored pixel by pixel. Only a copy may write to a `tight` one."""
        channels, rows, columns = shape[-3:]
        stored = channels if tight else -(-channels // CHANNEL_MULTIPLE) * CHANNEL_MULTIPLE
        pitch = stored * element_bytes
        # The space that was freed last is the likeliest to be in the cache.
        buffer = self._free.pop() if self._free else self._new_space()
        tensor = Tensor(
            buffer, 0, element_bytes, rows, columns, channels, columns * pitch, pitch, element_bytes
        )
        self.reserve(tensor, pitch)
        return tensor

    def planes(self, shape: tuple[int, ...], element_bytes: int) -> Tensor:
        """A tensor stored as (C, H, W) in a buffer of its own."""
        channels, rows, columns = shape[-3:]
        row = columns * element_bytes
        pitches = row, element_bytes, rows * row
        tensor = Tensor(self._new_space(), 0, element_bytes, rows, columns, channels, *pitches)
        self.reserve(tensor, 0)
        return tensor

    def reserve(self, tensor: Tensor, extra_bytes: int) -> None:
        """Allow a kernel to touch `extra_bytes` after the tensor's end."""
        size = self._buffers[tensor.buffer]
        assert isinstance(size, int)
        self._buffers[tensor.buffer] = max(size, tensor.end + extra_bytes + SLACK_BYTES)

    def release(self, tensor: Tensor) -> None:
        self._free.append(tensor.buffer)

    def allocate(self) -> list[np.ndarray]:
        needed = sum(size for size in self._buffers if isinstance(size, int))
        if needed >= MAX_BYTES:
            raise UnsupportedError(f"the tensors need {needed} bytes; the limit is {MAX_BYTES}")
        return [aligned_zeros(b) if isinstance(b, int) else b for b in self._buffers]

    def _new_space(self) -> int:
        self._buffers.append(0)
        return len(self._buffers) - 1
