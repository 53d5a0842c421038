"""Reading the FlatBuffers setup.bin of the KL720, KL530 and KL630."""

from collections.abc import Mapping

from kneron_mdl.core import operator_options, setup_schema
from kneron_mdl.core.chips import Chip
from kneron_mdl.core.errors import FormatError
from kneron_mdl.parser.fields import Fields, decode, version_triple
from kneron_mdl.parser.model import Model, Segment, Tensor
from kneron_mdl.parser.nef import EMPTY
from kneron_mdl.parser.operators import KnotReader, encryption_name, enum_name
from kneron_mdl.parser.tensors import (
    checked_segment,
    chip_with_id,
    completed,
    layout_name,
    segment_at,
)

SCHEMA = setup_schema.TABLES + operator_options.KNE  # the second part for the pooling base


def union_table(name: str, tag: int) -> str | None:
    """The slots of a setup.bin's options table, by its union tag."""
    return operator_options.options_table(tag)


def setup_fields(setup: memoryview) -> Fields:
    """Every field that a FlatBuffers setup.bin stores."""
    fields = decode(setup, SCHEMA, union_table)
    if fields.get("magic", setup_schema.MAGIC) != setup_schema.MAGIC:
        raise FormatError(f"its magic number is {fields['magic']:#x}, not {setup_schema.MAGIC:#x}")
    for name in ("header", "inputs", "outputs"):
        if name not in fields:
            raise FormatError(f"it has no {name}")
    return fields


def parse_flat_setup(
    setup: memoryview, chip: Chip | None, segments: Mapping[str, Segment] | None
) -> Model:
    """The model that `setup` describes. `chip` and `segments` come from its container."""
    fields = setup_fields(setup)
    header = fields["header"]
    if header.get("target") or not chip:
        chip = chip_with_id(header.get("target", 0))
    absolute = header.get("addressing_mode") == setup_schema.ABSOLUTE
    reader = _TensorReader(chip, segments or _header_segments(header), absolute)
    knots = KnotReader(reader.tensors)
    version = header.get("schema_version", {})
    encryption = encryption_name(header)
    return Model(
        id=0,
        target=chip.name,
        inputs=reader.tensors(fields["inputs"]),
        outputs=reader.tensors(fields["outputs"]),
        segments=reader.segments,
        commands=EMPTY,
        weights=EMPTY,
        cpu_knots=tuple(map(knots.knot, fields.get("cpu_nodes", []))),
        constants=reader.tensors(fields.get("const_input", [])),
        encrypted=encryption != "none",
        encryption=encryption,
        generation="flatbuffers",
        addressing="absolute" if absolute else "relative",
        # An absent part has the default of the writer's schema, which cannot be known.
        schema_version=version_triple(version) if len(version) >= 3 else None,
        file_schema_version=version_triple(header.get("file_schema_version")),
        setup=setup,
    )


def _header_segments(header: Fields) -> dict[str, Segment]:
    segments = {}
    for info in header.get("segment_info", []):
        name = enum_name(setup_schema.SEGMENTS, info.get("segment", 0))
        segments[name] = checked_segment(name, info.get("start", 0), info.get("len", 0))
    return segments


class _TensorReader:
    def __init__(self, chip: Chip, segments: Mapping[str, Segment], absolute: bool) -> None:
        self.chip = chip
        self.segments = segments
        self.absolute = absolute

    def tensors(self, stored: list[Fields]) -> tuple[Tensor, ...]:
        return tuple(self.tensor(fields, index) for index, fields in enumerate(stored))

    def tensor(self, fields: Fields, index: int) -> Tensor:
        cells = fields.get("quantization", {}).get("fxp_info", [])
        buffer = fields.get("buffer", {})
        address, segment = self.place(buffer)
        tensor = Tensor(
            name=fields.get("name", ""),
            shape=fields.get("shape", ()),
            layout=layout_name(self.chip, fields.get("format", 0)),
            radix=tuple(cell.get("radix", 0) for cell in cells),
            scale=tuple(cell.get("scale", 0.0) for cell in cells),
            address=address,
            size=buffer.get("len", 0),
            index=index,
            data=fields.get("const_data"),
            segment=segment,
            onnx_shape=fields.get("raw_shape") or None,
            onnx_to_npu_axes=fields.get("shape_intrp_dim") or None,
        )
        return completed(tensor, self.chip)

    def place(self, buffer: Fields) -> tuple[int, str]:
        entry = buffer.get("entry", setup_schema.NO_ADDRESS)
        if entry == setup_schema.NO_ADDRESS:
            return entry, ""
        name = enum_name(setup_schema.SEGMENTS, buffer.get("segment", 0))
        if name not in self.segments:
            return entry, segment_at(entry, self.segments) if self.absolute else ""
        return entry if self.absolute else self.segments[name].address + entry, name
