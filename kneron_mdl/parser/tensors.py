"""Completing and limiting the tensors that the readers find."""

import math
from collections.abc import Mapping
from dataclasses import replace

from kneron_mdl.core.chips import CHIPS, Chip
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.core.layouts import tensor_bytes
from kneron_mdl.parser.model import Segment, Tensor

MAX_BYTES = 2**30 - 1  # of a tensor or a buffer
MAX_RANK = 32


def chip_with_id(target_id: int) -> Chip:
    """The chip that a file names by this number."""
    for chip in CHIPS:
        if chip.target_id == target_id:
            return chip
    raise UnsupportedError(f"it is for a chip that is not known (target {target_id})")


def layout_name(chip: Chip, number: int) -> str:
    """The layout that a chip's format number stands for, or "unknown(number)"."""
    return chip.layout_name(number) or f"unknown({number})"


def format_number(chip: Chip, layout: str) -> int:
    """The chip's number for a layout, which it must have."""
    number = chip.format_number(layout)
    if number is None:
        raise UnsupportedError(f"the {chip.name} has no layout {layout}")
    return number


def needed_bytes(tensor: Tensor, chip: Chip) -> int | None:
    """The bytes that the tensor's shape and layout take, or None if that is not known."""
    return tensor_bytes(tensor.layout, tensor.shape, chip, tensor.strides)


def completed(tensor: Tensor, chip: Chip) -> Tensor:
    """The tensor with its size filled in if the file has none. Refuses an absurd shape."""
    shape = tensor.shape
    if len(shape) > MAX_RANK:
        raise FormatError(f"a tensor has {len(shape)} axes; the limit is {MAX_RANK}")
    if min(shape, default=0) < 0 or tensor.size < 0:
        raise FormatError(f"a tensor has a negative shape or size: {shape}, {tensor.size} bytes")
    needed = needed_bytes(tensor, chip) or 0
    largest = max(needed, tensor.size, math.prod(max(length, 1) for length in shape))
    if largest > MAX_BYTES:
        raise FormatError(
            f"a tensor of shape {shape} would need {largest} bytes; the limit is 1 GiB"
        )
    return tensor if tensor.size else replace(tensor, size=needed)


def checked_segment(name: str, address: int, size: int) -> Segment:
    """A segment, if its size is within the limit."""
    if size > MAX_BYTES:
        raise FormatError(f"the {name} segment would need {size} bytes; the limit is 1 GiB")
    return Segment(address, size)


def segment_at(address: int, segments: Mapping[str, Segment]) -> str:
    """The name of the first segment that holds `address`, or ""."""
    for name, segment in segments.items():
        if segment.address <= address < segment.address + segment.size:
            return name
    return ""
