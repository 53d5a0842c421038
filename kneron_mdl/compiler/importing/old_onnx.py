"""Brings an ONNX model into the form that the reader expects."""

import numpy as np

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.core.errors import FormatError, UnsupportedError

OLDEST_OPSET = 11


def opsets(model: onnx.ModelProto) -> dict[str, int]:
    """The version of each domain."""
    return {domain(entry.domain): entry.version for entry in model.opset_import}


def domain(name: str) -> str:
    """ONNX's own domain has two names; this gives the empty one."""
    return "" if name == "ai.onnx" else name


def modernised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its functions inlined, and an old opset raised to the oldest that we read."""
    opset = opsets(model).get("")
    if opset is None:
        raise FormatError("the ONNX model names no opset; was the file cut short?")
    if not 0 < opset <= onnx.defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {opset}, but the installed onnx package knows 1 to "
            f"{onnx.defs.onnx_opset_version()}; upgrade it, or export with another opset"
        )
    try:
        if model.functions:
            from onnx.inliner import inline_local_functions

            model = inline_local_functions(model)
        if opset < OLDEST_OPSET:
            model = onnx.version_converter.convert_version(_without_scalers(model), OLDEST_OPSET)
    except Exception as error:  # the C++ passes raise several unrelated types
        raise UnsupportedError(
            f"cannot convert this opset {opset} model ({error}); export it with opset 13 or later"
        ) from error
    return model


def old_resize_attributes(mode: str, scales: np.ndarray | None) -> dict[str, str]:
    """What Upsample and Resize meant before opset 11. Most releases of the converter lose that."""
    shrinks = scales is not None and scales.size and scales.max() <= 1
    return {
        "mode": "linear" if mode == "bilinear" else mode,
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "ceil" if shrinks else "floor",
    }


def _without_scalers(model: onnx.ModelProto) -> onnx.ModelProto:
    """Models from Core ML and Caffe have ImageScaler and Affine, which ONNX has withdrawn."""
    fields = {"ImageScaler": ("scale", "bias"), "Affine": ("alpha", "beta")}
    if not any(node.op_type in fields for node in model.graph.node):
        return model
    copy, make_node = onnx.ModelProto(), onnx.helper.make_node
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        if node.op_type not in fields:
            copy.graph.node.append(node)
            continue
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        names = [f"{node.output[0]}/{role}" for role in ("scale", "bias", "scaled")]
        for name, key, default in zip(names, fields[node.op_type], (1, 0), strict=False):
            array = np.array(given.get(key, default), np.float32)
            value = onnx.numpy_helper.from_array(array.reshape(-1, 1, 1) if array.ndim else array)
            copy.graph.node.append(make_node("Constant", [], [name], value=value))
        copy.graph.node.append(make_node("Mul", [node.input[0], names[0]], [names[2]]))
        copy.graph.node.append(make_node("Add", [names[2], names[1]], node.output, node.name))
    return copy
