"""The part of the board's memory that a model may read and write."""

import numpy as np

from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.npu_sim.steps import ENTRY, ceil_div
from kneron_mdl.parser.model import Model, Tensor

MAX_BYTES = 512 << 20  # the largest board has 128 MiB


def buffer_range(model: Model) -> range:
    """The addresses from the start of the model's first buffer to the end of its last."""
    segments = [model.segments.get(name) for name in ("input", "output", "work", "cpu")]
    buffers = [segment for segment in segments if segment and segment.size]
    if not buffers or not (len(model.commands) or model.cores):
        raise FormatError(f"model {model.id} has no commands or no buffers, so it cannot run")
    start = min(segment.address for segment in buffers) // ENTRY * ENTRY
    end = max(segment.address + segment.size for segment in buffers)
    work = model.segments.get("work")
    if work and model.spare_bytes:  # old models use memory after it without saying so
        end = max(end, work.address + work.size + model.spare_bytes)
    if end - start > MAX_BYTES:
        raise UnsupportedError(
            f"model {model.id}: its buffers span {end - start} bytes; the limit is {MAX_BYTES}"
        )
    return range(start, ceil_div(end, ENTRY) * ENTRY)


def check_range(allowed: range, address: int, size: int, who: str) -> None:
    """Raise if `who` would touch bytes outside the allowed addresses."""
    if size < 0 or address < allowed.start or address + size > allowed.stop:
        raise FormatError(
            f"{who} reaches {address:#x} to {address + size:#x}, outside the model's buffers "
            f"({allowed.start:#x} to {allowed.stop:#x})"
        )


class Dram:
    """A model's input, output and work buffers, at their real addresses. It starts as zeros."""

    def __init__(self, model: Model) -> None:
        self._range = buffer_range(model)
        self._bytes = np.zeros(len(self._range), np.uint8)

    def view(self, address: int, size: int) -> np.ndarray:
        """The bytes at `address`, as a writable uint8 array."""
        check_range(self._range, address, size, "a tensor")
        return self._bytes[address - self._range.start :][:size]

    def copy(self, sources: np.ndarray, targets: np.ndarray, length: int) -> None:
        """Copy `length` bytes from each address to another, reading all of them first."""
        places = np.arange(length) - self._range.start
        self._bytes[targets[:, None] + places] = self._bytes[sources[:, None] + places]

    def stored(self, tensor: Tensor) -> np.ndarray:
        """The bytes of a tensor."""
        if tensor.is_outside_dram:
            return np.frombuffer(tensor.data or b"", np.uint8)
        return self.view(tensor.address, tensor.size)

    def entries_from(self, address: int) -> np.ndarray:
        return self.view(address, self._range.stop - address).reshape(-1, ENTRY)
