"""Reading a KNE, the model file of the KL730."""

import struct
from collections.abc import Sequence
from dataclasses import replace

from kneron_mdl.core import flatbuffer, kne_schema, operator_options
from kneron_mdl.core.chips import KL730
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.parser.fields import VERSION_PARTS, Fields, UnionTables, decode, version_triple
from kneron_mdl.parser.fw_info import MAX_MODELS
from kneron_mdl.parser.model import Core, Model, Segment, Tensor
from kneron_mdl.parser.model import all_cores as all_cores
from kneron_mdl.parser.nef import EMPTY
from kneron_mdl.parser.operators import (
    DATA_TYPES,
    KnotReader,
    encryption_name,
    enum_name,
)
from kneron_mdl.parser.tensors import checked_segment, completed, layout_name

SCHEMA = kne_schema.TABLES + operator_options.KNE  # the second part for the pooling base
_NEWEST_VERSION = (3, 0, 17)
_DMA_UNITS = ("", "RDMA", "WDMA")
_CORE_KINDS = ("NPU", "CPU", "LOOP", "NPU_CPU")


def union_tables(version: tuple[int, ...]) -> UnionTables:
    """The tables behind the union tags in this version of the schema."""

    def table(name: str, tag: int) -> str | None:
        if name == "builtin_options":
            return operator_options.options_table(tag, version)
        if tag >= len(kne_schema.EU_PARAMS):
            return None
        return flatbuffer.find_table(SCHEMA, kne_schema.EU_PARAMS[tag])

    return table


def kne_version(data: memoryview) -> tuple[int, ...]:
    """The schema version, if it is one that can be read."""
    root = flatbuffer.root(data, SCHEMA)
    header = root.get("header")
    if header is None or root.get("models") is None:
        raise FormatError("the KNE lacks its header or its list of models")
    stored = header.get("schema_version")
    version = tuple(stored.get(part) if stored else 0 for part in VERSION_PARTS)
    if not any(version):
        version = _NEWEST_VERSION  # not stated; the vendor's reader assumes its own too
    if version < kne_schema.OLDEST_VERSION:
        raise UnsupportedError(
            f"this KNE (compiler {header.get('compiler_version')!r}, model ids {_ids(root)}) has "
            f"schema {'.'.join(map(str, version))}; those before 3.0.4 are laid out differently "
            "and are not supported. Compile the model again with a newer toolchain"
        )
    if header.get("target") not in (0, 1):
        name = "KL1140" if header.get("target") == 2 else f"chip {header.get('target')}"
        raise UnsupportedError(
            f"this KNE (model ids {_ids(root)}) is for the {name}, whose layouts are not known"
        )
    return version


def _ids(root: flatbuffer.Table) -> str:
    try:
        models = root.get("models")
        headers = [models[index].get("header") for index in range(min(len(models), MAX_MODELS))]
        return ", ".join(str(header.get("id")) for header in headers if header)
    except FormatError:
        return "unknown"


def kne_fields(data: memoryview) -> Fields:
    """Every field that a KNE stores."""
    return decode(data, SCHEMA, union_tables(kne_version(data)))


def parse_kne(data: memoryview) -> tuple[tuple[Model, ...], str, dict[str, Segment]]:
    """The models, the compiler's version, and the buffers in the file's header."""
    fields = kne_fields(data)
    if not 0 < len(fields["models"]) <= MAX_MODELS:
        count = len(fields["models"])
        raise FormatError(f"the KNE lists {count} models; 1 to {MAX_MODELS} are accepted")
    version = kne_version(data)
    models = tuple(_ModelReader(stored, version).model() for stored in fields["models"])
    return models, fields["header"].get("compiler_version", ""), _buffers(fields["header"])


def _buffers(header: Fields) -> dict[str, Segment]:
    buffers = {}
    for info in header.get("buffer_info", []):
        name = enum_name(kne_schema.LOCATIONS, info.get("buffer", 0))
        buffers[name] = checked_segment(name, info.get("start_addr", 0), info.get("len", 0))
    return buffers


def _run_order(cores: Sequence[Core]) -> list[int] | None:
    """A core that waits for a nested one waits for the one around it."""
    around = {inner.id: core.id for core in cores for inner in all_cores(core.cores)}
    return kne_schema.run_order(
        [(core.id, [around.get(other, other) for other in core.dependencies]) for core in cores]
    )


class _ModelReader:
    def __init__(self, fields: Fields, version: tuple[int, ...]) -> None:
        self.fields = fields
        self.header = fields.get("header", {})
        self.const_input = fields.get("const_input", EMPTY)
        self.segments = _buffers(self.header)
        self.constants: dict[tuple[str, int], Tensor] = {}
        self.knots = KnotReader(self.tensors, version)

    def model(self) -> Model:
        model_id = self.header.get("id", 0)
        if "inputs" not in self.header or "outputs" not in self.header:
            raise FormatError(f"model {model_id} of the KNE has no inputs or no outputs")
        if self.const_input:
            self.segments.setdefault("constants", Segment(0, len(self.const_input)))
        cores = tuple(map(self.core, self.fields.get("cores", [])))
        order = _run_order(cores)
        obstacles = ["its cores wait for each other, or for a missing one"] * (order is None)
        schedule = [cores[position] for position in order or range(len(cores))]
        if (lender := self.header.get("wt_ref_model_id", -1)) != -1:
            obstacles.append(f"it uses the weights of model {lender}, in a way that is not known")
        first = next((core for core in all_cores(schedule) if core.commands), None)
        encryption = encryption_name(self.header)
        return Model(
            id=model_id,
            target=KL730.name,
            inputs=self.tensors(self.header["inputs"]),
            outputs=self.tensors(self.header["outputs"]),
            segments=self.segments,
            commands=first.commands if first else EMPTY,
            weights=first.weights if first else EMPTY,
            cpu_knots=tuple(knot for core in all_cores(schedule) for knot in core.knots),
            constants=tuple(self.constants.values()),
            encrypted=encryption != "none",
            encryption=encryption,
            generation="kne",
            addressing="relative",
            schema_version=version_triple(self.header.get("schema_version")),
            cores=cores,
            obstacles=tuple(obstacles),
            core_order=tuple(order or ()),
            run_value=self.header.get("npu_run_val", 0),
            dma_banks={
                (enum_name(_DMA_UNITS, info.get("type", 0)), info.get("bank", 0)): enum_name(
                    kne_schema.LOCATIONS, info.get("association", 0)
                )
                for info in self.header.get("dma_bank_info", [])
            },
        )

    def core(self, fields: Fields) -> Core:
        header = fields.get("header", {})
        self.tensors(header.get("inputs", []))  # to find the constants among them
        parameters: Fields = next(iter(fields.get("eu_params", {}).values()), {})
        npu = parameters.get("npu_params", parameters)
        return Core(
            id=header.get("id", 0),
            kind=enum_name(_CORE_KINDS, header.get("type", 0)),
            dependencies=header.get("dependency", ()),
            commands=npu.get("cmd", EMPTY),
            weights=npu.get("weight", EMPTY),
            knots=tuple(map(self.knots.knot, parameters.get("operators", []))),
            cores=tuple(map(self.core, fields.get("exe_unit", []))),
            max_trip_count=parameters.get("max_trip_count", 0),
        )

    def tensors(self, stored: list[Fields]) -> tuple[Tensor, ...]:
        return tuple(self.tensor(fields, index) for index, fields in enumerate(stored))

    def tensor(self, fields: Fields, index: int) -> Tensor:
        shape = fields.get("shape", ())
        strides = fields.get("stride_aligned")
        if strides and len(strides) != len(shape):
            raise FormatError(f"a tensor has {len(shape)} axes but {len(strides)} strides")
        segment = enum_name(kne_schema.LOCATIONS, fields.get("location", 0))
        start = fields.get("start_addr", 0)
        radix, scale, scale_type = _quantization(fields.get("quantization", {}))
        tensor = Tensor(
            name=fields.get("name", ""),
            shape=shape,
            layout=layout_name(KL730, fields.get("format", 0)),
            radix=radix,
            scale=scale,
            address=start + (self.segments[segment].address if segment in self.segments else 0),
            index=index,
            quantized_axis=fields.get("ch_dim", 0),
            strides=strides or None,
            segment=segment,
            onnx_shape=shape,
            onnx_to_npu_axes=fields.get("shape_intrp_dim") or None,
            scale_type=scale_type,
        )
        tensor = completed(tensor, KL730)
        if segment == "constants":
            tensor = replace(tensor, data=self.const_input[start : start + tensor.size])
            listed = replace(tensor, index=len(self.constants))
            self.constants.setdefault((tensor.name, start), listed)
        return tensor


def _quantization(fields: Fields) -> tuple[tuple[int, ...], tuple[float, ...], str]:
    """Radixes and scales of equal length: a single one of either serves all entries."""
    radix = fields.get("radix", ())
    number = fields.get("scale_type", 0)
    scale = _scales(fields.get("scale", EMPTY), max(fields.get("scale_count", 0), 1), number)
    count = max(len(radix), len(scale))
    if len(radix) == 1:
        radix *= count
    if len(scale) == 1:
        scale *= count
    return radix, scale, enum_name(DATA_TYPES, number)


def _scales(raw: memoryview, count: int, number: int) -> tuple[float, ...]:
    if not raw or not 0 < number < len(DATA_TYPES):
        return ()
    is_bfloat = DATA_TYPES[number] == "bfloat16"
    letter = "H" if is_bfloat else kne_schema.DATA_TYPES[number]
    if count * struct.calcsize(letter) > len(raw):
        raise FormatError(f"a tensor announces {count} scales but stores {len(raw)} bytes of them")
    values = struct.unpack_from(f"<{count}{letter}", raw)
    if is_bfloat:
        return struct.unpack(f"<{count}f", struct.pack(f"<{count}I", *(v << 16 for v in values)))
    return tuple(map(float, values))
