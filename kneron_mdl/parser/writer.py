"""Making NEF files."""

import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from numbers import Integral

from kneron_mdl import __version__
from kneron_mdl.core import nef_schema
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.parser.fields import encode, version_fields
from kneron_mdl.parser.fw_info import MAX_MODELS, STORED, Entry, build_fw_info
from kneron_mdl.parser.model import Knot, Model, Segment, Tensor
from kneron_mdl.parser.nef import Header, Nef
from kneron_mdl.parser.placement import aligned, place
from kneron_mdl.parser.reader import parse_setup
from kneron_mdl.parser.tensors import completed

# Where a new model's segments lie until `build_nef` gives them their real addresses.
PLACEHOLDERS = {
    "input": 0x1000_0000,
    "output": 0x2000_0000,
    "work": 0x3000_0000,
    "commands": 0x4000_0000,
    "weights": 0x5000_0000,
    "setup": 0x6000_0000,
}
_OWN_HEADER = Header(
    compiler_version=f"kneron_mdl {__version__}",
    toolchain_version=f"kneron_mdl {__version__}\n",  # the vendor's ends in a newline too
    schema_version=(1, 0, 1),
)

Bytes = bytes | bytearray | memoryview


def lay_out(
    tensors: Iterable[Tensor], target: str, segment: str, offset: int = 0
) -> tuple[Tensor, ...]:
    """The tensors back to back in a placeholder segment, with address, size and index set."""
    placed = []
    address = PLACEHOLDERS[segment] + offset
    for index, tensor in enumerate(tensors):
        tensor = completed(tensor, find_chip(target))
        placed.append(replace(tensor, address=address, index=index, segment=segment))
        address += aligned(tensor.size)
    return tuple(placed)


def new_model(
    target: str,
    commands: Bytes,
    weights: Bytes,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    model_id: int = 1,
    work_size: int = 0,
    cpu_knots: Sequence[Knot] = (),
    constants: Sequence[Tensor] = (),
    name: str = "",
    version: int = 0,
) -> Model:
    """A model at the `PLACEHOLDERS` addresses, which its commands and tensors must use too.

    Inputs, outputs and constants without addresses are laid out, constants after `work_size`.
    The buffers grow to hold all tensors.
    """
    chip = find_chip(target)
    sizes = dict.fromkeys(PLACEHOLDERS, 0)
    sizes |= {"work": work_size, "commands": len(commands), "weights": len(weights)}

    def adopted(tensors: Sequence[Tensor], home: str = "", offset: int = 0) -> tuple[Tensor, ...]:
        if home and not any(tensor.address for tensor in tensors):
            tensors = lay_out(tensors, target, home, offset)
        result = []
        for index, tensor in enumerate(tensors):
            segment = _placeholder_segment(tensor)
            tensor = completed(replace(tensor, index=index, segment=segment), chip)
            end = tensor.address + tensor.size - PLACEHOLDERS[segment]
            sizes[segment] = max(sizes[segment], end)
            result.append(tensor)
        return tuple(result)

    inputs, outputs = adopted(inputs, "input"), adopted(outputs, "output")
    knots = tuple(
        replace(knot, inputs=adopted(knot.inputs), outputs=adopted(knot.outputs))
        for knot in cpu_knots
    )
    constants = adopted(constants, "work", aligned(sizes["work"]))
    return Model(
        id=model_id,
        target=chip.name,
        inputs=inputs,
        outputs=outputs,
        segments={part: Segment(PLACEHOLDERS[part], size) for part, size in sizes.items()},
        commands=memoryview(commands),
        weights=memoryview(weights),
        cpu_knots=knots,
        constants=constants,
        name=name,
        version=version,
        addressing="absolute" if chip.absolute_addresses else "relative",
    )


def _placeholder_segment(tensor: Tensor) -> str:
    for name, address in PLACEHOLDERS.items():
        if tensor.address >> 28 == address >> 28:
            return name
    raise InputError(
        f"tensor {tensor.name!r} is at {tensor.address:#x}, in none of the placeholder segments"
    )


def build_nef(
    models: Sequence[Model], header: Header | None = None, generation: str | None = None
) -> bytes:
    """A NEF with these models, which may be new, loaded, or loaded and changed.

    `generation` chooses the setup.bin of a KL720: "legacy" or "flatbuffers". By default loaded
    models keep theirs, and new ones get the legacy one if it can describe them.
    """
    check_company(models)
    if any(model.generation == "kne" for model in models):
        raise UnsupportedError(
            f"{models[0].target} models cannot be built, only combined with `combine`"
        )
    if not (header and header.encryption_mode) and any(map(_only_header_encrypts, models)):
        raise InputError("an encrypted model needs the header of its own file")
    placed = place(models, generation)
    image_address = placed[0].segments["commands"].address
    image = bytearray()
    for model in placed:
        for name in STORED:
            image += bytes(model.segments[name].address - image_address - len(image))
            image += getattr(model, name)
    fw_info = build_fw_info([Entry(m.id, m.version, m.segments) for m in placed], image)
    return wrap(placed, fw_info, image, header)


def _only_header_encrypts(model: Model) -> bool:
    """Whether nothing but the header of its NEF says that the model is encrypted."""
    if not model.encrypted or not model.setup:
        return model.encrypted
    return not parse_setup(model.setup, find_chip(model.target), model.segments).encrypted


def check_company(models: Sequence[Model]) -> None:
    """Raise unless the models can share a file."""
    if not 0 < len(models) <= MAX_MODELS:
        raise InputError(f"a file holds 1 to {MAX_MODELS} models, not {len(models)}")
    targets = sorted({model.target for model in models})
    if len(targets) > 1:
        raise InputError(f"models for different chips ({', '.join(targets)}) cannot share a file")
    ids = [model.id for model in models]
    for model_id in ids:
        if not isinstance(model_id, Integral) or not 0 <= model_id < 2**31:
            raise InputError(f"a model id must be from 0 to {2**31 - 1}, not {model_id!r}")
        if ids.count(model_id) > 1:
            raise InputError(f"duplicate id: two models have the id {model_id}; renumber one")


def nef_bytes(nef: Nef) -> bytes:
    """The NEF itself, or a new one around the unchanged bytes of loose files or of a KNE."""
    if nef.kind == "NEF":
        return bytes(nef.data)
    if not nef.all_models:
        raise InputError(f"a {nef.kind} alone is not enough to make a NEF")
    return wrap(nef.models, nef.fw_info, nef.all_models)


def wrap(
    models: Sequence[Model], fw_info: Bytes, all_models: Bytes, header: Header | None = None
) -> bytes:
    """A NEF around finished contents. `models` give the target and the labels."""
    if header is None:
        header = _OWN_HEADER if fw_info else replace(_OWN_HEADER, schema_version=(2, 0, 0))
    crc, version = zlib.crc32(all_models), header.schema_version
    target_id = find_chip(models[0].target).target_id
    header_fields = asdict(header) | {
        "target": target_id - nef_schema.target_id(0, *version),
        "crc": crc,
        "uuid": crc,
        "schema_version": version_fields(version) if any(version) else {},
        "solution_id": header.solution_id or None,
        "solution_tag": header.solution_tag or None,
    }
    labels = [
        {
            "name": model.name,
            "id": _signed(model.id),
            "version": model.version_text or str(model.version),
        }
        for model in models
    ]
    payload = {"fw_info": fw_info, "all_models": all_models}
    fields = {"header": header_fields, "model_info": labels, "model_bin": payload}
    data = encode(fields, nef_schema.TABLES, alignment=64)
    data += struct.pack("<I", zlib.crc32(data))
    return bytes(data)


def _signed(word: int) -> int:
    return word - 2**32 if word >= 2**31 else word
