"""Writing a FlatBuffers setup.bin, with relative addresses."""

import struct
from typing import Any

from kneron_mdl.core import kne_schema, setup_schema
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.core.flatbuffer import find_table
from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.parser.fields import Fields, encode, slot_types, version_fields
from kneron_mdl.parser.flat_setup import SCHEMA, union_table
from kneron_mdl.parser.model import Constant, Knot, Model, Tensor
from kneron_mdl.parser.operators import DATA_TYPES, option_tables
from kneron_mdl.parser.tensors import format_number, segment_at

_SCHEMA_VERSION = (1, 2, 35)
_NOT_ENCRYPTED = 1
_OPTIONS_BY_OPERATOR = {
    "RoiAlign": "ROIAlignOptions",
    "CpuFusion": "FusionOptions",
    "NpuFusion": "FusionOptions",
}


def build_flat_setup(model: Model) -> bytes:
    """The FlatBuffers setup.bin of a model that has its final addresses."""
    header = {
        "platform": "",
        "target": find_chip(model.target).target_id,
        "schema_version": version_fields(_SCHEMA_VERSION),
        "segment_info": [
            {"segment": number, "start": 0, "len": model.segments[name].size}
            for number, name in enumerate(setup_schema.SEGMENTS)
            if name not in ("", "setup")
        ],
        "encrypt_info": {"mode": _NOT_ENCRYPTED},
        "addressing_mode": setup_schema.RELATIVE,
        "file_schema_version": version_fields((1, 0, 0)),
    }
    fields = {
        "header": header,
        "inputs": [_tensor(tensor, model) for tensor in model.inputs],
        "outputs": [_tensor(tensor, model) for tensor in model.outputs],
        "cpu_nodes": [_operator(knot, model) for knot in model.cpu_knots],
        "const_input": [_tensor(tensor, model) for tensor in model.constants],
    }
    return bytes(encode(fields, SCHEMA, union_table))


def _tensor(tensor: Tensor, model: Model) -> Fields:
    segment = tensor.segment or segment_at(tensor.address, model.segments)
    cells = zip(tensor.radix, tensor.scale, strict=True)
    axes = tensor.onnx_to_npu_axes
    return {
        "name": tensor.name,
        "format": format_number(find_chip(model.target), tensor.layout),
        "shape": tensor.shape,
        "raw_shape": tensor.onnx_shape,
        "quantization": {"fxp_info": [{"radix": radix, "scale": scale} for radix, scale in cells]},
        "buffer": {
            "entry": tensor.address - model.segments[segment].address,
            "len": tensor.size,
            "segment": setup_schema.SEGMENTS.index(segment),
        },
        "const_data": tensor.data,
        "shape_intrp_dim": axes,
        "inv_shape_intrp_dim": axes and sorted(range(len(axes)), key=axes.__getitem__),
    }


def _operator(knot: Knot, model: Model) -> Fields:
    opcode = knot.opcode or operator_code(knot.operator)
    if opcode is None:
        raise UnsupportedError(f"a setup.bin has no code for the operator {knot.operator}")
    return {
        "name": knot.name,
        "opcode_index": opcode,
        "builtin_options": _options(knot, model),
        "inputs": [_tensor(tensor, model) for tensor in knot.inputs],
        "outputs": [_tensor(tensor, model) for tensor in knot.outputs],
        "direct_fp": knot.direct_fp or None,
        "weights": [_constant(constant) for constant in knot.weights],
    }


def _options(knot: Knot, model: Model) -> Fields | None:
    if not knot.options and not knot.options_type:
        return None
    usual = "ReduceBaseOptions" if knot.operator.startswith("Reduce") else knot.operator + "Options"
    name = knot.options_type or _OPTIONS_BY_OPERATOR.get(knot.operator, usual)
    slots = option_tables(None).get(name)
    if slots is None:
        raise UnsupportedError(f"a setup.bin cannot store options for {knot.operator}")
    fields: dict[str, Any] = dict(knot.options)
    for field, kind in slot_types(slots):
        if field == "base":
            base = (entry for entry, _ in slot_types(find_table(SCHEMA, kind)))
            fields[field] = {entry: fields.pop(entry) for entry in base if entry in fields}
        elif kind == "[Operator" and field in fields:
            fields[field] = [_operator(inner, model) for inner in fields[field]]
    return {name: fields}


def _constant(constant: Constant) -> Fields:
    """A setup.bin stores every constant operand as floats."""
    number = DATA_TYPES.index(constant.dtype) if constant.dtype in DATA_TYPES else 0
    letter = kne_schema.DATA_TYPES[number]
    if letter == " ":
        raise UnsupportedError(f"a setup.bin cannot store a constant of type {constant.dtype}")
    values = [value for (value,) in struct.iter_unpack("<" + letter, constant.data)]
    return {"name": constant.name, "shape": constant.shape, "type": number, "values": values}
