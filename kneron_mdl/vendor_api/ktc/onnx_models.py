"""Loading a script's ONNX models, and asking about them."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from kneron_mdl._support.sniffing import sniff
from kneron_mdl.compiler._onnx import onnx, value_from_proto
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.graph import Value
from kneron_mdl.parser.storage import read_file


def load_onnx(path: Path) -> onnx.ModelProto:
    """The model in a file, with its external weights."""
    kind = sniff(read_file(path))
    if kind and kind.name not in ("onnx", "text"):
        raise FormatError(f"{path} is {kind}, not an ONNX model")
    try:
        return require_model(onnx.load(path, format="protobuf"))
    except Exception as error:  # protobuf and onnx report damage in many ways
        raise FormatError(f"{path} is not a sound ONNX model: {error}") from error


def require_model(model: Any) -> onnx.ModelProto:
    """`model`, if it is a loaded ONNX model."""
    if not isinstance(model, onnx.ModelProto) or not model.HasField("graph"):
        raise InputError(f"expected a model from onnx.load, not a {type(model).__name__}")
    return model


def declared_inputs(model: onnx.ModelProto) -> dict[str, Value]:
    """The inputs that are not weights. An open size is -1."""
    weights = {each.name for each in model.graph.initializer}
    inputs = {}
    for each in model.graph.input:
        if each.name not in weights:
            if (value := value_from_proto(each.type)) is None:
                raise InputError(f"the input {each.name!r} has no shape; set one first")
            inputs[each.name] = value
    return inputs


def inferred_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto]:
    """The type and shape of each value, as far as ONNX can tell."""
    graph = onnx.shape_inference.infer_shapes(require_model(model), data_prop=True).graph
    return {each.name: each.type for each in (*graph.value_info, *graph.input, *graph.output)}


def require_names(role: str, names: Iterable[str], known: Collection[str]) -> None:
    """Refuse a name that no node, input or output has, as `role` says."""
    if isinstance(names, str):
        raise InputError(f"give a list of {role} names, such as [{names!r}]")
    for name in names:
        if name not in known:
            raise InputError(f"the model has no {role} {name!r}")
