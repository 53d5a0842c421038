"""Reading, writing and ranking the values of a tensor, one at a time and without numpy."""

import struct

from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.core.layouts import SlotMap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator, Sequence
    from typing import Any

    from kneron_mdl.core.description import StoredTensor


def float32(value: float) -> float:
    """The nearest value that a float32 holds."""
    return struct.unpack("f", struct.pack("f", value))[0]


def dequantize(stored: float, scale: float, radix: int) -> float:
    """The value that a stored integer stands for, rounded as the vendor's float32 code rounds."""
    if not -126 <= radix <= 126 or not 1e-33 < abs(scale) * 2.0**radix < 3e38:
        raise FormatError("the scale %r with the radix %d is not valid" % (scale, radix))
    return float32(stored / float32(scale * 2.0**radix))


def read(buffer: "Any", placement: SlotMap, index: "Sequence[int]") -> "Any":
    """The stored number at an index."""
    at = _offset(buffer, placement, index)
    if placement.split:
        return ((buffer[at + 16] ^ 128) - 128) * 256 + (buffer[at] & 127) * 2
    if placement.slot_bytes == 1:
        return (buffer[at] ^ 128) - 128
    value = struct.unpack_from(_letter(placement), buffer, at)[0]
    return value & ~1 if _even_only(placement) else value


def write(buffer: "Any", placement: SlotMap, index: "Sequence[int]", value: "Any") -> None:
    """Store a number at an index. A layout with 15 significant bits drops bit 0."""
    at = _offset(buffer, placement, index)
    limit = 128 if placement.slot_bytes == 1 else 32768
    if placement.slot_bytes < 4 and not -limit <= value < limit:
        raise InputError("%r does not fit into %s" % (value, placement.layout))
    if placement.split:
        buffer[at] = (value >> 1) & 127
        buffer[at + 16] = (value >> 8) & 255
    elif placement.slot_bytes == 1:
        buffer[at] = value & 255
    else:
        value = value & ~1 if _even_only(placement) else value
        struct.pack_into(_letter(placement), buffer, at, value)


def indices(shape: "Sequence[int]") -> "Iterator[list[int]]":
    """Every index in row-major order. It is the same list each time, changed in place."""
    index = [0] * len(shape)
    while True:
        yield index
        axis = len(shape) - 1
        while axis >= 0 and index[axis] + 1 >= shape[axis]:
            index[axis] = 0
            axis -= 1
        if axis < 0:
            return
        index[axis] += 1


def values(buffer: "Any", tensor: "StoredTensor") -> "Iterator[float]":
    """The float values of a tensor in row-major order, from its DRAM bytes."""
    placement = tensor.placement()
    per_channel = tensor.cell_count > 1
    if per_channel and tensor.shape[tensor.axis : tensor.axis + 1] != (tensor.cell_count,):
        raise FormatError("%d scales do not fit the shape %r" % (tensor.cell_count, tensor.shape))
    channel = -1
    for index in indices(tensor.shape):
        stored = read(buffer, placement, index)
        if placement.slot_bytes == 4:
            yield stored
            continue
        wanted = index[tensor.axis] if per_channel else 0
        if wanted != channel:
            channel = wanted
            scale, radix = tensor.cell(channel)
        yield dequantize(stored, scale, radix)


def top_k(numbers: "Iterable[float]", k: int) -> "list[tuple[int, float]]":
    """The (position, value) of the `k` largest, best first. Of equal ones the earlier wins."""
    best: "list[tuple[int, float]]" = []
    for position, value in enumerate(numbers):
        place = len(best)
        while place and value > best[place - 1][1]:
            place -= 1
        if place < k and value == value:  # not NaN
            best.insert(place, (position, value))
            del best[k:]
    return best


def _offset(buffer: "Any", placement: SlotMap, index: "Sequence[int]") -> int:
    slot = placement.slot(index)
    at = slot // 16 * 32 + slot % 16 if placement.split else slot * placement.slot_bytes
    if at + (17 if placement.split else placement.slot_bytes) > len(buffer):
        raise FormatError("element %r lies beyond a buffer of %d bytes" % (index, len(buffer)))
    return at


def _letter(placement: SlotMap) -> str:
    if placement.slot_bytes == 4:
        return "<f"
    return ">h" if placement.layout.endswith("_BE") else "<h"


def _even_only(placement: SlotMap) -> bool:
    return placement.layout in placement.chip.even_layouts
