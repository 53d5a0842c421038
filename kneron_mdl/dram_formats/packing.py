"""Arrays to and from the bytes of a DRAM layout."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.dram_formats.fixed_point import (
    Ties,
    as_stored,
    dequantize,
    describe,
    quantize,
    scale_down,
    stored_dtype,
)
from kneron_mdl.dram_formats.layouts import ENTRY_BYTES, SlotMap, place
from kneron_mdl.parser.model import Tensor

Buffer = bytes | bytearray | memoryview | np.ndarray

_CHUNK = 1 << 17  # slots that stay in the cache while they are split
_ENTRY = np.dtype(f"V{ENTRY_BYTES}")  # numpy moves these faster than runs of sixteen bytes


def packed_size(tensor: Tensor, target: str) -> int:
    """The bytes that the tensor takes in DRAM, padding included."""
    return place(tensor, target).size_bytes


def pack(q: ArrayLike, tensor: Tensor, target: str) -> bytearray:
    """Lay stored values out as the chip `target` keeps them. Unused slots are zero."""
    slot_map = place(tensor, target)
    values = as_stored(q, tensor)
    if values.shape != slot_map.shape:
        raise InputError(
            f"{describe(tensor)} has the shape {slot_map.shape}, but the array has {values.shape}"
        )
    buffer = bytearray(slot_map.size_bytes)
    slots = np.frombuffer(buffer, slot_map.layout.dtype)
    for in_slots, in_array in _matching_views(slot_map, slots, values):
        _copy(in_slots, in_array)
    if slot_map.layout.split:
        for start in range(0, len(slots), _CHUNK):
            _split_in_place(slots[start : start + _CHUNK])
    elif slot_map.even_only:
        slots &= ~1
    return buffer


def unpack(buffer: Buffer, tensor: Tensor, target: str) -> np.ndarray:
    """A new array of the stored values at the start of `buffer`."""
    return _unpack_as(stored_dtype(tensor), buffer, tensor, target)


def _unpack_as(dtype: np.dtype, buffer: Buffer, tensor: Tensor, target: str) -> np.ndarray:
    slot_map = place(tensor, target)
    view = memoryview(buffer)  # type: ignore[arg-type]
    if view.nbytes < slot_map.size_bytes:
        raise InputError(
            f"{describe(tensor)} of shape {slot_map.shape} takes {slot_map.size_bytes} bytes "
            f"in {tensor.layout}, but there are only {view.nbytes}"
        )
    raw = np.frombuffer(view if view.c_contiguous else bytes(view), np.uint8, slot_map.size_bytes)
    slots = _join(raw) if slot_map.layout.split else raw.view(slot_map.layout.dtype)
    if slot_map.even_only and not slot_map.layout.split:
        slots = slots & ~1
    values = np.empty(slot_map.shape, dtype)
    for in_slots, in_array in _matching_views(slot_map, slots, values):
        in_array[...] = in_slots
    return values


def encode(x: ArrayLike, tensor: Tensor, target: str, ties: Ties = "even") -> bytearray:
    """Quantise real values and pack them."""
    return pack(quantize(x, tensor, ties), tensor, target)


def decode(buffer: Buffer, tensor: Tensor, target: str) -> np.ndarray:
    """Unpack a tensor and return its real values, as float32."""
    return scale_down(_unpack_as(np.dtype(np.float32), buffer, tensor, target), tensor)


def repack(
    q: np.ndarray, tensor: Tensor, to: Tensor, target: str, ties: Ties = "even"
) -> bytearray:
    """The stored values of `tensor`, laid out as the chip `target` keeps the tensor `to`."""
    if (tensor.layout == "RAW_FLOAT") != (to.layout == "RAW_FLOAT"):
        return encode(dequantize(q, tensor), to, target, ties)
    data = pack(q, to, target)
    if q.dtype.kind == "i" and (unpack(data, to, target) != q).any():
        warn(f"{to.layout} does not keep bit 0 on the {target}; odd values were rounded down")
    return data


def _matching_views(
    slot_map: SlotMap, slots: np.ndarray, values: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of equally shaped views, into the slots and into the array, that cover the tensor."""
    axis, strides = slot_map.group_axis, slot_map.strides
    if axis is None:
        yield _strided(slots, 0, values.shape, strides), values
        return
    group = slot_map.layout.channels
    whole_groups, rest = divmod(values.shape[axis], group)
    before = (slice(None),) * axis
    if whole_groups:
        shape = (*values.shape[:axis], whole_groups, group, *values.shape[axis + 1 :])
        grouped = (*strides[:axis], slot_map.group_stride, *strides[axis:])
        # Splitting one axis in two never copies.
        part = values[(*before, slice(whole_groups * group))].reshape(shape)
        yield _strided(slots, 0, shape, grouped), part
    if rest:
        part = values[(*before, slice(whole_groups * group, None))]
        yield _strided(slots, whole_groups * slot_map.group_stride, part.shape, strides), part


def _strided(
    slots: np.ndarray, first: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    size = slots.itemsize
    return np.ndarray(shape, slots.dtype, slots, first * size, [s * size for s in strides])


def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copy channel by channel where numpy would loop innermost over a pixel's few bytes."""
    for axis, length in enumerate(target.shape):
        if 1 < length <= 4 and target.strides[axis] == target.itemsize and target.size > 256:
            for index in range(length):
                channel = (slice(None),) * axis + (index,)
                target[channel] = source[channel]
            return
    target[...] = source


def _split_in_place(slots: np.ndarray) -> None:
    low, high = (slots >> 1).astype(np.uint8), (slots >> 8).astype(np.uint8)
    low &= 0x7F
    entries = slots.view(_ENTRY)
    entries[0::2], entries[1::2] = low.view(_ENTRY), high.view(_ENTRY)


def _join(raw: np.ndarray) -> np.ndarray:
    low, high = (raw.view(_ENTRY)[half::2].copy().view(np.uint8) for half in (0, 1))
    low += low  # the unused bit 7 falls off
    values = high.astype(np.uint16)
    values <<= 8
    values |= low
    return values.view(np.int16)
