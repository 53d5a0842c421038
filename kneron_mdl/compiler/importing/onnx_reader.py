"""Reads an ONNX model into a `Tracer`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl.compiler._onnx import (
    CAPTURED,
    INPUT_RADIX,
    element_type,
    onnx,
    runnable_opset,
    value_from_proto,
)
from kneron_mdl.compiler.importing.ordering import runnable_order
from kneron_mdl.compiler.importing.tracer import Shapes, Tracer, check_size
from kneron_mdl.core.errors import Error, FormatError, UnsupportedError

OLDEST_OPSET = 11
_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def parse_onnx(data: bytes) -> onnx.ModelProto | None:
    """The model in `data`, or None if the bytes are not one."""
    try:
        model = onnx.ModelProto.FromString(data)
    except Exception:  # each protobuf implementation has its own error
        return None
    return model if model.HasField("graph") else None


def trace_onnx(
    model: onnx.ModelProto, folder: Path | None, shapes: Shapes
) -> tuple[Tracer, list[str]]:
    """The traced operators and the names of the outputs. External data is read from `folder`."""
    try:
        model = _modernise(model)
        reader = _Reader(model, folder)
        reader.read(model.graph, shapes)
    except (KeyError, ValueError, TypeError) as error:
        raise FormatError(f"the ONNX model is damaged: {error}") from error
    return reader.tracer, [output.name for output in model.graph.output]


def external_files(model: onnx.ModelProto, folder: Path) -> set[Path]:
    """The files beside a model that hold its weights."""
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {folder / entry.value for entry in entries if entry.key == "location"}


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in model.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _modernise(model: onnx.ModelProto) -> onnx.ModelProto:
    """Inline the model's functions, and bring an old opset up to the oldest that we read."""
    opset = _opsets(model).get("")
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
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # the C++ passes raise several unrelated types
        raise UnsupportedError(
            f"cannot convert this opset {opset} model ({error}); export it with opset 13 or later"
        ) from error
    return model


def _needed_opset(model: onnx.ModelProto, declared: int) -> int:
    """The oldest opset with the same meaning, since ONNX Runtime lags behind onnx."""
    needed = min(declared, 13)
    for node in model.graph.node:
        if any(_nested_graphs(node)):
            return runnable_opset(declared)
        if not _domain(node.domain) and onnx.defs.has(node.op_type, declared):
            needed = max(needed, onnx.defs.get_schema(node.op_type, declared).since_version)
    return runnable_opset(needed)


def _nested_graphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _captured(node: onnx.NodeProto) -> list[str]:
    """What the node's nested graphs read from outside."""
    names: dict[str, None] = {}
    for graph in _nested_graphs(node):
        own = {"", *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        for inner in graph.node:
            names.update({n: None for n in (*inner.input, *_captured(inner)) if n not in own})
    return list(names)


def _all_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (x.name for x in graph.input)
    yield from (x.name for x in graph.initializer)
    for node in graph.node:
        yield from node.output
        for nested in _nested_graphs(node):
            yield from _all_names(nested)


def _name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


class _Reader:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        opsets = _opsets(model)
        opsets[""] = _needed_opset(model, opsets[""])
        self.tracer = Tracer(opsets, _all_names(model.graph))
        self.folder = folder
        for entry in model.metadata_props:
            if entry.key == INPUT_RADIX and entry.value in tuple("012345678"):
                self.tracer.pixel_scaling = (128, 2 ** int(entry.value))

    def read(self, graph: onnx.GraphProto, shapes: Shapes) -> None:
        weights = {tensor.name for tensor in graph.initializer}
        inputs = {x.name: value_from_proto(x.type) for x in graph.input if x.name not in weights}
        self.tracer.add_inputs(inputs, shapes)
        for described in () if shapes else (*graph.value_info, *graph.output):
            if value := value_from_proto(described.type):
                self.tracer.declared[described.name] = value
        self._read_body(graph)

    def _read_body(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self.tracer.set_constant(tensor.name, self._array(tensor))
        links = [(_name(node), (*node.input, *_captured(node)), node.output) for node in graph.node]
        for node in (graph.node[index] for index in runnable_order(links)):
            self.tracer.begin(_name(node), node.op_type)
            try:
                self._read_node(node)
            except Error:
                raise
            except (KeyError, IndexError, ValueError, TypeError) as error:
                raise FormatError(f"{self.tracer.node}: it is malformed ({error})") from error

    def _read_node(self, node: onnx.NodeProto) -> None:
        tracer, domain = self.tracer, _domain(node.domain)
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        kind = "" if domain else node.op_type
        if kind == "Constant":
            ((key, value),) = attributes.items()
            tracer.set_constant(node.output[0], np.asarray(value, _CONSTANT_TYPES.get(key)))
        elif kind == "If" and node.input[0] in tracer.constants:
            taken = "then_branch" if tracer.constants[node.input[0]].item() else "else_branch"
            self._read_body(attributes[taken])
            for inner, outer in zip(attributes[taken].output, node.output, strict=True):
                tracer.add("Identity", [inner.name], [outer], {})
        elif kind == "CastLike":
            to = element_type(tracer.values[node.input[1]].dtype)
            tracer.add("Cast", node.input[:1], node.output, {"to": to})
        else:
            if kind == "Cast" and attributes.get("to") == onnx.TensorProto.FLOAT16:
                attributes["to"] = onnx.TensorProto.FLOAT
            captured = _captured(node)
            if any(_nested_graphs(node)):
                attributes[CAPTURED] = len(captured)
            tracer.add(node.op_type, [*node.input, *captured], node.output, attributes, domain)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            array = self._array(value)
            return array.astype(np.float32) if array.dtype == np.float16 else array
        if isinstance(value, bytes) and value.isascii():
            return value.decode()
        return value

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        place = f"tensor {tensor.name!r}"
        check_size(tensor.dims, place)
        external = onnx.external_data_helper.uses_external_data(tensor)
        if external and self.folder is None:
            raise FormatError(f"{place} is stored in another file; give the model as a path")
        try:
            return onnx.numpy_helper.to_array(tensor, str(self.folder))
        except Exception as error:  # onnx raises its own, numpy's and the system's errors
            if not external:
                raise FormatError(f"{place}: its data does not fit its shape ({error})") from error
            files = [entry.value for entry in tensor.external_data if entry.key == "location"]
            raise FormatError(
                f"{place}: cannot read its data from {files[0] if files else 'another file'}, "
                f"which must lie whole beside the model ({error})"
            ) from error
