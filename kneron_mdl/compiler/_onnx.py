"""ONNX and ONNX Runtime, which the extra `compile` installs, and conversions to and from them."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl.graph import Operator, Value

if TYPE_CHECKING:
    import onnx
else:
    onnx = require("onnx", "compile")

__all__ = ["onnx"]

# An operator with nested graphs lists what they read from outside after its own inputs.
# This attribute counts those names.
CAPTURED = "_captured"
# The key in a model's metadata that says which radix its input had on the chip.
INPUT_RADIX = "kneron_mdl.input_radix"
_OPSET_OF_OLDEST_RUNTIME = 21


def element_type(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def type_proto(value: Value) -> onnx.TypeProto:
    shape = [size if size >= 0 else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(element_type(value.dtype), shape)


def value_from_proto(proto: onnx.TypeProto) -> Value | None:
    """The tensor that `proto` describes, with -1 for an open size; None if its rank is open."""
    tensor = proto.tensor_type
    if not tensor.elem_type or not tensor.HasField("shape"):
        return None
    shape = tuple(max(d.dim_value, -1) if d.HasField("dim_value") else -1 for d in tensor.shape.dim)
    return Value(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)


def node_proto(operator: Operator) -> onnx.NodeProto:
    attributes = dict(operator.attributes)
    inputs = operator.inputs[: len(operator.inputs) - attributes.pop(CAPTURED, 0)]
    node = onnx.helper.make_node(
        operator.op_type, inputs, operator.outputs, operator.name, domain=operator.domain
    )
    for key, value in attributes.items():
        if isinstance(value, np.ndarray):
            value = onnx.numpy_helper.from_array(value)
        empty = isinstance(value, list | tuple) and not value
        kind = onnx.AttributeProto.INTS if empty else None
        node.attribute.append(onnx.helper.make_attribute(key, value, attr_type=kind))
    return node


def model_proto(
    nodes: Iterable[onnx.NodeProto],
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value | None],
    constants: Mapping[str, np.ndarray],
    opsets: Mapping[str, int],
) -> onnx.ModelProto:
    """A model with the oldest file version that its opsets allow, for the sake of old readers."""
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = onnx.ModelProto(
        ir_version=max(version, 7), opset_import=imports, producer_name="kneron_mdl"
    )
    model.graph.name = "network"
    model.graph.node.extend(nodes)
    for described, values in ((model.graph.input, inputs), (model.graph.output, outputs)):
        for name, value in values.items():
            described.add(name=name, type=type_proto(value) if value else None)
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def open_session(model: onnx.ModelProto, threads: int | None = None) -> Any:
    """An ONNX Runtime session that neither logs nor keeps cores busy between runs."""
    onnxruntime = require("onnxruntime", "compile")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


@functools.cache
def runnable_opset(wanted: int) -> int:
    """`wanted`, or the newest opset that ONNX Runtime has; later ones mostly add number types."""
    one = {"x": np.zeros(1, np.float32)}
    for opset in range(wanted, _OPSET_OF_OLDEST_RUNTIME, -1):
        node = onnx.helper.make_node("Relu", ["x"], ["y"])
        with contextlib.suppress(Exception):  # its errors have no common base
            open_session(model_proto([node], {}, {"y": None}, one, {"": opset}), 1)
            return opset
    return min(wanted, _OPSET_OF_OLDEST_RUNTIME)
