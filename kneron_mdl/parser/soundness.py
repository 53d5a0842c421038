"""Whether a model's description is consistent, and whether the model may be run."""

import math
from collections.abc import Iterator

from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.parser.model import Constant, Model, Tensor
from kneron_mdl.parser.tensors import needed_bytes

_MAX_RADIX = 126  # beyond it 2**radix is no float32
_TYPE_BITS = {
    f"{kind}{bits}": bits for kind in ("int", "uint", "float", "bfloat") for bits in (8, 16, 32, 64)
}


def require_runnable(model: Model) -> None:
    """Raise if the model can be listed but must not be executed or disassembled."""
    if model.encrypted:
        raise UnsupportedError(
            f"model {model.id} is encrypted (mode: {model.encryption}): it can be listed and "
            "checked, but only a board with the key can run it"
        )
    for obstacle in model.obstacles:
        raise UnsupportedError(f"model {model.id} cannot be run: {obstacle}")
    for fault in tensor_faults(model):
        raise FormatError(f"model {model.id}: {fault}")


def labelled_tensors(model: Model) -> Iterator[tuple[str, Tensor]]:
    """Every tensor, with words that tell a reader which it is."""
    groups = [("input", model.inputs), ("output", model.outputs), ("constant", model.constants)]
    for number, knot in enumerate(model.cpu_knots):
        groups += [(f"knot {number} input", knot.inputs), (f"knot {number} output", knot.outputs)]
    for role, tensors in groups:
        for index, tensor in enumerate(tensors):
            yield f"{role} {index}", tensor


def tensor_faults(model: Model) -> Iterator[str]:
    """What is wrong with the sizes, places and quantisation of the model's tensors."""
    for label, tensor in labelled_tensors(model):
        is_port = label.startswith(("input", "output"))
        for fault in (
            _size_fault(tensor, model),
            _place_fault(tensor, model),
            _quantization_fault(tensor) if is_port or tensor.radix else None,
        ):
            if fault:
                yield f"{label} {fault}"
    for number, knot in enumerate(model.cpu_knots):
        for index, weight in enumerate(knot.weights):
            if fault := _operand_fault(weight):
                yield f"knot {number} constant operand {index} {fault}"


def _size_fault(tensor: Tensor, model: Model) -> str | None:
    if 0 in tensor.shape:
        return f"has no elements: its shape is {tensor.shape}"
    needed = needed_bytes(tensor, find_chip(model.target)) or 0
    if 0 < tensor.size < needed:
        return f"has {tensor.size} bytes, but {tensor.shape} in {tensor.layout} takes {needed}"
    if tensor.data and not needed <= len(tensor.data) <= max(tensor.size, needed):
        return f"stores {len(tensor.data)} bytes of data for a buffer of {tensor.size}"
    return None


def _place_fault(tensor: Tensor, model: Model) -> str | None:
    names = [tensor.segment] if tensor.segment in model.segments else list(model.segments)
    if model.generation == "kne" and tensor.segment not in model.segments:
        return None  # a KNE need not declare every buffer
    end = tensor.address + tensor.size
    for name in names:
        segment = model.segments[name]
        size = segment.size + (model.spare_bytes if name == "work" else 0)
        if segment.address <= tensor.address and end <= segment.address + size:
            return None
    where = "every buffer of the model"
    if len(names) == 1:
        where = f"the {names[0]} buffer ({segment.address:#x} to {segment.address + size:#x})"
    return f"lies at {tensor.address:#x} to {end:#x}, outside {where}"


def _quantization_fault(tensor: Tensor) -> str | None:
    if tensor.layout == "RAW_FLOAT":
        return None
    if not tensor.radix or len(tensor.radix) != len(tensor.scale):
        return f"has {len(tensor.radix)} radixes and {len(tensor.scale)} scales"
    axis = tensor.quantized_axis
    if len(tensor.radix) > 1 and tensor.shape[axis : axis + 1] != (len(tensor.radix),):
        return f"has {len(tensor.radix)} scales for axis {axis} of the shape {tensor.shape}"
    for radix, scale in zip(tensor.radix, tensor.scale, strict=True):
        if not 0 < scale < math.inf:
            return f"has the scale {scale}, which must be a positive number"
        if abs(radix) > _MAX_RADIX or abs(math.log2(scale) + radix) > _MAX_RADIX:
            return f"has the radix {radix} and the scale {scale:g}, beyond the range of float32"
    return None


def _operand_fault(constant: Constant) -> str | None:
    if constant.dtype not in _TYPE_BITS:
        return None
    if len(constant.shape) > 32 or min(constant.shape, default=0) < 0:
        return "has an impossible shape"
    needed = math.prod(constant.shape) * _TYPE_BITS[constant.dtype] // 8
    if needed != len(constant.data) and (constant.shape or constant.data):
        return f"has {len(constant.data)} bytes, but {constant.shape} takes {needed}"
    return None
