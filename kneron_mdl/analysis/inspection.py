"""A model file described in plain values, as `kneron-mdl inspect --json` prints it."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from kneron_mdl import cpu_ops, npu_sim, parser
from kneron_mdl.analysis.layer_table import describe_layers, describe_outline
from kneron_mdl.core import nef_schema
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import Error
from kneron_mdl.npu_sim.decoder import Use
from kneron_mdl.parser import Constant, Core, Knot, Model, Tensor, legacy
from kneron_mdl.parser.checks import firmware_needed
from kneron_mdl.parser.fields import decode
from kneron_mdl.parser.flat_setup import setup_fields
from kneron_mdl.parser.fw_info import parse_fw_info
from kneron_mdl.parser.kne import kne_fields
from kneron_mdl.parser.reader import Source

Description = dict[str, Any]

DESCRIPTION_VERSION = 1
_MAX_LISTED_BYTES = 256


def describe(source: Source, layers: bool = False, model_id: int | None = None) -> Description:
    """Everything about a file, or about one model of it. `layers` adds the lifted layers."""
    nef = parser.load(source)
    models = nef.models if model_id is None else (nef.model(model_id),)
    return {
        "description_version": DESCRIPTION_VERSION,
        "kind": nef.kind,
        "target": nef.target,
        "firmware": firmware_needed(nef),
        **plain(asdict(nef.header)),
        "fw_info_size": len(nef.fw_info),
        "all_models_size": len(nef.all_models),
        "all_models_offset": nef.all_models_offset,
        "models": [_model(model, layers) for model in models],
    }


def stored_fields(source: Source) -> Description:
    """Every field that the file's tables store, under the vendor's names and uninterpreted."""
    nef = parser.load(source)
    fields: Description = {"description_version": DESCRIPTION_VERSION}
    if nef.kind == "NEF":
        fields["nef"] = decode(nef.data, nef_schema.TABLES)
    if nef.models[0].generation == "kne":
        fields["kne"] = kne_fields(nef.all_models)
    if nef.fw_info:
        fields["fw_info"] = asdict(parse_fw_info(nef.fw_info))
    if setups := {str(model.id): _setup_fields(model) for model in nef.models if model.setup}:
        fields["setup_by_model_id"] = setups
    return {key: plain(value) for key, value in fields.items()}


def _setup_fields(model: Model) -> Description:
    if model.generation == "flatbuffers":
        return setup_fields(model.setup)
    chip = find_chip(model.target)
    nodes = [node for _, node in legacy.walk_nodes(model.setup, chip)]
    return {"header": legacy.parse_header(model.setup, chip), "nodes": nodes}


def plain(value: Any) -> Any:
    """A value as strict JSON can hold it: a number that is not finite becomes its name."""
    if isinstance(value, Knot):
        return _knot(value)
    if isinstance(value, Constant):
        return {"name": value.name, "shape": list(value.shape), "dtype": value.dtype}
    if isinstance(value, memoryview):
        return list(value) if len(value) <= _MAX_LISTED_BYTES else f"{len(value)} bytes"
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return [plain(each) for each in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _model(model: Model, layers: bool) -> Description:
    description = {
        "id": model.id,
        "name": model.name,
        "version": model.version,
        "version_text": model.version_text,
        "target": model.target,
        "generation": model.generation,
        "schema_version": plain(model.schema_version),
        "file_schema_version": list(model.file_schema_version),
        "addressing": model.addressing,
        "encrypted": model.encrypted,
        "encryption": model.encryption,
        "segments": {name: asdict(segment) for name, segment in model.segments.items()},
        "inputs": [_tensor(tensor) for tensor in model.inputs],
        "outputs": [_tensor(tensor) for tensor in model.outputs],
        "constants": [_tensor(tensor) for tensor in model.constants],
        "cpu_knots": [
            _knot(knot) | {"in_stock_firmware": cpu_ops.firmware_supports(model.target, knot)}
            for knot in model.cpu_knots
        ],
        "cores": [_core(core) for core in model.cores],
        "schedule": [core.id for core in model.schedule] if model.cores else [],
        **_simulation(model),
    }
    description["evidence"]["description"] = _description_evidence(model)
    if layers:
        try:
            parser.require_runnable(model)
            description["layers"] = describe_layers(npu_sim.lift(model))
        except Error as error:
            description |= _without_a_graph(model, str(error))
    return description


def _without_a_graph(model: Model, reason: str) -> Description:
    """The layers as far as the commands alone show them, if they do."""
    with suppress(Error):
        if outline := npu_sim.survey(model).outline:
            return {"layers": describe_outline(outline), "only_outlined_because": reason}
    return {"layers": None, "no_layers_because": reason}


def _description_evidence(model: Model) -> str:
    # The vendor's reader steps over a legacy CPU node, and no real file has one.
    return "spec" if model.generation == "legacy" and model.cpu_knots else "vendor"


def _simulation(model: Model) -> Description:
    """Whether the simulator runs the model, and how well its results are known."""
    missing: Mapping[str, Sequence[Use]] = {}
    unconfirmed: Mapping[str, Sequence[Use]] = {}
    level = reason = None
    claim = find_chip(model.target).simulation_claim
    try:
        parser.require_runnable(model)
        survey = npu_sim.survey(model)
        missing, unconfirmed = survey.missing, survey.unconfirmed
        if missing:
            reason = "it uses features whose meaning is not known"
        else:
            level = survey.evidence
    except Error as error:
        reason = str(error)
    return {
        "runnable": reason is None,
        "not_runnable_because": reason,
        "evidence": {"simulation": level} | ({"claim": claim} if claim and level else {}),
        "missing_features": _features(missing),
        "unconfirmed": _features(unconfirmed),
    }


def _features(features: Mapping[str, Sequence[Use]]) -> list[Description]:
    return [
        {"feature": what, "layers": [use.layer for use in uses], "first_offset": uses[0].offset}
        for what, uses in features.items()
    ]


def _tensor(tensor: Tensor) -> Description:
    return {
        "index": tensor.index,
        "name": tensor.name,
        "shape": list(tensor.shape),
        "layout": tensor.layout,
        "radix": list(tensor.radix),
        "scale": plain(tensor.scale),
        "scale_type": tensor.scale_type,
        "quantized_axis": tensor.quantized_axis,
        "onnx_shape": list(tensor.onnx_shape or tensor.shape),
        "onnx_to_npu_axes": list(tensor.onnx_to_npu_axes or range(len(tensor.shape))),
        "strides": plain(tensor.strides),
        "segment": tensor.segment,
        "address": tensor.address,
        "size": tensor.size,
    }


def _knot(knot: Knot) -> Description:
    return {
        "name": knot.name,
        "operator": knot.operator,
        "opcode": knot.opcode,
        "op_type": knot.op_type,
        "options_type": knot.options_type,
        "options": plain(knot.options),
        "inputs": [_tensor(tensor) for tensor in knot.inputs],
        "outputs": [_tensor(tensor) for tensor in knot.outputs],
        "weights": plain(knot.weights),
        "operand_order": list(knot.operand_order),
        "direct_fp": knot.direct_fp,
    }


def _core(core: Core) -> Description:
    return {
        "id": core.id,
        "kind": core.kind,
        "dependencies": list(core.dependencies),
        "command_bytes": len(core.commands),
        "weight_bytes": len(core.weights),
        "operators": [knot.operator for knot in core.knots],
        "max_trip_count": core.max_trip_count,
        "cores": [_core(inner) for inner in core.cores],
    }
