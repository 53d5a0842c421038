"""The toolchain's edits that rename, reshape or add to an ONNX model, in place. Each returns it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import onnx, value_from_proto
from kneron_mdl.core.errors import InputError
from kneron_mdl.vendor_api.ktc.onnx_models import (
    declared_inputs,
    inferred_types,
    require_model,
    require_names,
)


def rename_output(model: onnx.ModelProto, old_name: str, new_name: str) -> onnx.ModelProto:
    """Give an output another name."""
    require_names("output", [old_name], [each.name for each in require_model(model).graph.output])
    if new_name != old_name and new_name in _value_names(model):
        raise InputError(f"the model already has a value {new_name!r}")
    for node in model.graph.node:
        _rename(node.input, old_name, new_name)
        _rename(node.output, old_name, new_name)
    for each in (*model.graph.output, *model.graph.value_info):
        each.name = new_name if each.name == old_name else each.name
    return model


def change_input_output_shapes(
    model: onnx.ModelProto,
    input_shape_mapping: Mapping[str, Sequence[int]] | None = None,
    output_shape_mapping: Mapping[str, Sequence[int]] | None = None,
) -> onnx.ModelProto:
    """Set shapes by name. Those of the other values are inferred again."""
    graph, outputs = require_model(model).graph, output_shape_mapping or {}
    sides = ("input", graph.input, input_shape_mapping or {}), ("output", graph.output, outputs)
    for role, declared, shapes in sides:
        require_names(role, shapes, [each.name for each in declared])
        for each in declared:
            if each.name in shapes:
                element = each.type.tensor_type.elem_type
                each.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[each.name]))
    del graph.value_info[:]
    for each in graph.output:
        if each.name not in outputs:
            for size in each.type.tensor_type.shape.dim:
                size.Clear()
    model.CopyFrom(onnx.shape_inference.infer_shapes(model, data_prop=True))
    return model


def add_conv_after(model: onnx.ModelProto, value_names: Sequence[str]) -> onnx.ModelProto:
    """Put a depthwise convolution that changes nothing after each of these values."""
    for name in value_names:
        count = _channels(model, name)
        _insert(model, name, "Conv", [np.ones((count, 1, 1, 1))], kernel_shape=[1, 1], group=count)
    return model


def add_bn_after(model: onnx.ModelProto, value_names: Sequence[str]) -> onnx.ModelProto:
    """Put a batch normalisation that changes nothing after each of these values."""
    for name in value_names:
        _insert_scaling(model, name, 1, 0)
    return model


def pixel_modify(
    model: onnx.ModelProto, scale: Sequence[float], bias: Sequence[float]
) -> onnx.ModelProto:
    """Make the model first compute `input * scale + bias`, with one of each for a channel."""
    return _insert_scaling(model, _only_input(model), scale, bias)


def swap_colours(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make a model for BGR pictures take RGB."""
    if _channels(model, name := _only_input(model)) != 3:
        raise InputError(f"bgr needs an input of 3 channels, which {name!r} is not")
    return _insert(model, name, "Conv", [np.eye(3)[::-1, :, None, None]], kernel_shape=[1, 1])


def _only_input(model: onnx.ModelProto) -> str:
    names = list(declared_inputs(require_model(model)))
    if len(names) != 1:
        raise InputError(f"this needs a model with one input, but it has {names}")
    return names[0]


def _channels(model: onnx.ModelProto, name: str) -> int:
    value = value_from_proto(inferred_types(model).get(name, onnx.TypeProto()))
    if value is None or len(value.shape) < 2 or value.shape[1] < 1:
        raise InputError(f"the model has no value {name!r} with a known number of channels")
    return value.shape[1]


def _value_names(model: onnx.ModelProto) -> set[str]:
    graph = model.graph
    made = {name for node in graph.node for name in node.output}
    return made | {each.name for each in (*graph.input, *graph.initializer)}


def _rename(names: Any, old: str, new: str) -> None:
    names[:] = [new if name == old else name for name in names]


def _insert_scaling(model: onnx.ModelProto, name: str, scale: Any, bias: Any) -> onnx.ModelProto:
    count = _channels(model, name)
    if not {np.size(scale), np.size(bias)} <= {1, count}:
        raise InputError(f"{name!r} has {count} channels, so scale and bias need as many numbers")
    operands = [np.broadcast_to(np.ravel(each), count) for each in (scale, bias, 0, 1)]
    return _insert(model, name, "BatchNormalization", operands, epsilon=1e-12)


def _insert(
    model: onnx.ModelProto,
    name: str,
    op_type: str,
    weights: Sequence[np.ndarray],
    **attributes: Any,
) -> onnx.ModelProto:
    """Put a node between a value and its readers. Inputs and outputs keep their names."""
    graph = model.graph
    names = Names([*_value_names(model), *(node.name for node in graph.node)])
    between = names.fresh(f"{name}_{op_type.lower()}")
    maker = next((i for i, node in enumerate(graph.node) if name in node.output), None)
    if maker is None:
        for node in graph.node:
            _rename(node.input, name, between)
        place, source, result = 0, name, between
    else:
        _rename(graph.node[maker].output, name, between)
        place, source, result = maker + 1, between, name
    constants = [
        onnx.numpy_helper.from_array(x.astype(np.float32), names.fresh(between)) for x in weights
    ]
    graph.initializer.extend(constants)
    model.ir_version = max(model.ir_version, 4)  # before that, weights were listed as inputs too
    operands = [source, *(each.name for each in constants)]
    node = onnx.helper.make_node(op_type, operands, [result], between, **attributes)
    graph.node.insert(place, node)
    return model
