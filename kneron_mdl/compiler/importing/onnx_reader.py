"""Reads an ONNX model into a `Tracer`."""

import math
from collections.abc import Iterator
from functools import partial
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
from kneron_mdl.compiler.importing import old_onnx
from kneron_mdl.compiler.importing.ordering import runnable_order
from kneron_mdl.compiler.importing.tracer import Node, Shapes, Tracer, check_size
from kneron_mdl.core.errors import FormatError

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
        was_old = old_onnx.opsets(model).get("", 0) < old_onnx.OLDEST_OPSET
        model = old_onnx.modernised(model)
        reader = _Reader(model, folder, was_old)
        reader.read(model.graph, shapes)
    except (LookupError, ValueError, TypeError) as error:
        raise FormatError(f"the ONNX model is damaged: {error}") from error
    return reader.tracer, [output.name for output in model.graph.output]


def external_files(model: onnx.ModelProto, folder: Path) -> set[Path]:
    """The files beside a model that hold its weights."""
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {folder / entry.value for entry in entries if entry.key == "location"}


def _needed_opset(model: onnx.ModelProto, declared: int) -> int:
    """The oldest opset with the same meaning, since ONNX Runtime lags behind onnx."""
    needed = min(declared, 13)
    for node in model.graph.node:
        if any(_nested_graphs(node)):
            return runnable_opset(declared)
        if not old_onnx.domain(node.domain) and onnx.defs.has(node.op_type, declared):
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


def _stored_names(graph: onnx.GraphProto) -> set[str]:
    return {x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))}


def _all_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (x.name for x in graph.input)
    yield from _stored_names(graph)
    for node in graph.node:
        yield from node.output
        for nested in _nested_graphs(node):
            yield from _all_names(nested)


def _name(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


class _Reader:
    def __init__(self, model: onnx.ModelProto, folder: Path | None, was_old: bool) -> None:
        opsets = old_onnx.opsets(model)
        opsets[""] = _needed_opset(model, opsets[""])
        self.tracer = Tracer(opsets, _all_names(model.graph))
        self.folder, self._was_old = folder, was_old
        for entry in model.metadata_props:
            if entry.key == INPUT_RADIX and entry.value in tuple("012345678"):
                self.tracer.pixel_scaling = (128, 2 ** int(entry.value))

    def read(self, graph: onnx.GraphProto, shapes: Shapes) -> None:
        weights = _stored_names(graph)
        inputs = {x.name: value_from_proto(x.type) for x in graph.input if x.name not in weights}
        self.tracer.add_inputs(inputs, shapes)
        for described in () if shapes else (*graph.value_info, *graph.output):
            if value := value_from_proto(described.type):
                self.tracer.declared[described.name] = value
        self._read_body(graph)

    def _read_body(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self.tracer.set_constant(tensor.name, self._array(tensor))
        for sparse in graph.sparse_initializer:
            self.tracer.set_constant(sparse.values.name, self._densified(sparse))
        links = [(_name(node), (*node.input, *_captured(node)), node.output) for node in graph.node]
        for index in runnable_order(links):
            node, (name, inputs, outputs) = graph.node[index], links[index]
            self.tracer.follow(
                Node(name, node.op_type), inputs, outputs, partial(self._read_node, node)
            )

    def _read_node(self, node: onnx.NodeProto) -> None:
        tracer, domain = self.tracer, old_onnx.domain(node.domain)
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
            if kind == "Resize" and self._was_old:
                scales = tracer.constants.get(node.input[2])
                attributes |= old_onnx.old_resize_attributes(
                    attributes.get("mode", "nearest"), scales
                )
            captured = _captured(node)
            if any(_nested_graphs(node)):
                attributes[CAPTURED] = len(captured)
            tracer.add(node.op_type, [*node.input, *captured], node.output, attributes, domain)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            array = self._array(value)
            return array.astype(np.float32) if array.dtype == np.float16 else array
        if isinstance(value, onnx.SparseTensorProto):
            return self._densified(value)
        if isinstance(value, bytes) and value.isascii():
            return value.decode()
        return value

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        place = f"tensor {tensor.name!r}"
        check_size(tensor.dims, place)
        if onnx.external_data_helper.uses_external_data(tensor):
            data = self._external_bytes(tensor, place)
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        try:
            array = onnx.numpy_helper.to_array(tensor)
        except Exception as error:  # onnx raises its own and numpy's errors
            raise FormatError(f"{place}: its data does not fit its shape ({error})") from error
        self.tracer.folder.note_stored(array.size)
        return array

    def _external_bytes(self, tensor: onnx.TensorProto, place: str) -> bytes:
        """Unlike onnx, this follows links: the Hugging Face cache is made of them."""
        if self.folder is None:
            raise FormatError(f"{place} is stored in another file; give the model as a path")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = Path(entries.get("location", "")), int(entries.get("offset", 0))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        most = math.prod(tensor.dims) * dtype.itemsize
        length = min(int(entries.get("length", most)), most)
        path, problem = self.folder / location, "it is missing or too short"
        if location.anchor or ".." in location.parts:
            problem = "its name leads out of the model's folder"
        elif path.is_file() and 0 <= offset <= offset + length <= path.stat().st_size:
            try:
                with path.open("rb") as stream:
                    stream.seek(offset)
                    return stream.read(length)
            except OSError as error:
                problem = str(error.strerror)
        raise FormatError(
            f"{place}: cannot read its data from {location}, which must lie whole beside the "
            f"model; {problem}"
        )

    def _densified(self, sparse: onnx.SparseTensorProto) -> np.ndarray:
        place, shape = f"tensor {sparse.values.name!r}", tuple(sparse.dims)
        values, places = self._array(sparse.values), self._array(sparse.indices)
        check_size(shape, place)
        self.tracer.folder.spend(math.prod(shape), place)
        dense = np.zeros(shape, values.dtype)
        dense[np.unravel_index(places, shape) if places.ndim == 1 else tuple(places.T)] = values
        return dense
