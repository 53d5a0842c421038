"""A C header with a file's ids, shapes, scales and addresses, for firmware that uses them."""

import math
import re
from collections.abc import Iterator, Sequence

from kneron_mdl.core.errors import FormatError
from kneron_mdl.parser import Model, Nef, Tensor

_PREFACE = """/* Written by `kneron-mdl inspect --header`.
 *
 * A stored integer q stands for q / (SCALE * 2^RADIX). SHAPE is as the NPU sees the tensor, and
 * BYTES includes the padding of its LAYOUT. A tensor with a scale for each index of one axis has
 * the lists SCALES and RADIXES instead. */
"""


def c_header(name: str, nef: Nef, model_id: int | None = None) -> str:
    """The header's text. Its macros begin with `name`, as far as C allows its letters."""
    prefix = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    prefix = prefix if prefix[:1].isalpha() else f"NEF_{prefix}".rstrip("_")
    models = nef.models if model_id is None else (nef.model(model_id),)
    ids = _list([f"{model.id}u" for model in models])
    blocks = [
        [("TARGET", _string(nef.target)), ("MODEL_COUNT", str(len(models))), ("MODEL_IDS", ids)]
    ]
    blocks += [block for model in models for block in _model_blocks(model)]
    body = "\n\n".join(
        "\n".join(f"#define {prefix}_{key} {value}" for key, value in block) for block in blocks
    )
    return f"{_PREFACE}\n#ifndef {prefix}_H\n#define {prefix}_H\n\n{body}\n\n#endif\n"


def _model_blocks(model: Model) -> Iterator[list[tuple[str, str]]]:
    stem = f"MODEL_{model.id}"
    facts = [("ID", f"{model.id}u"), ("INPUT_COUNT", str(len(model.inputs)))]
    facts += [("OUTPUT_COUNT", str(len(model.outputs))), ("CPU_KNOTS", str(len(model.cpu_knots)))]
    for name, segment in model.segments.items():
        facts.append((f"{name.upper()}_SEGMENT_ADDRESS", f"{segment.address:#010x}u"))
        facts.append((f"{name.upper()}_SEGMENT_BYTES", f"{segment.size}u"))
    yield [(f"{stem}_{key}", value) for key, value in facts]
    for role, tensors in (("INPUT", model.inputs), ("OUTPUT", model.outputs)):
        for index, tensor in enumerate(tensors):
            yield [(f"{stem}_{role}_{index}_{key}", value) for key, value in _tensor_facts(tensor)]


def _tensor_facts(tensor: Tensor) -> Iterator[tuple[str, str]]:
    yield "NAME", _string(tensor.name)
    yield "LAYOUT", _string(tensor.layout)
    yield "SHAPE", _list([str(size) for size in tensor.shape])
    if len(tensor.shape) == 4 and tensor.strides is None:
        yield from zip(("CHANNELS", "HEIGHT", "WIDTH"), map(str, tensor.shape[1:]), strict=True)
    if tensor.strides is not None:
        yield "STRIDES", _list([str(stride) for stride in tensor.strides])
    yield "ADDRESS", f"{tensor.address:#010x}u"
    yield "BYTES", f"{tensor.size}u"
    if not all(map(math.isfinite, tensor.scale)):
        raise FormatError(f"the scale of the tensor {tensor.name!r} is not a finite number")
    scales, radixes = [f"{float(scale)!r}f" for scale in tensor.scale], list(map(str, tensor.radix))
    if len(scales) == len(radixes) == 1:
        yield from (("SCALE", f"({scales[0]})"), ("RADIX", f"({radixes[0]})"))
    elif scales and radixes:
        yield "QUANTIZED_AXIS", str(tensor.quantized_axis)
        yield from (("SCALES", _list(scales)), ("RADIXES", _list(radixes)))


def _list(items: Sequence[str]) -> str:
    return "{" + ", ".join(items) + "}"


def _string(text: str) -> str:
    """A literal. Octal escapes end by themselves, and `?` could begin a trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    data = text.encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data) + '"'
