"""The toolchain's edits that take parts out of an ONNX model, in place. Each returns the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.core.errors import InputError
from kneron_mdl.vendor_api.ktc.onnx_models import (
    declared_inputs,
    inferred_types,
    require_model,
    require_names,
)

# What the vendor's `eliminate_tail` removes. Scripts' post-processing counts on exactly these.
_TAIL = {
    *("Reshape", "Identity", "Transpose", "Flatten"),
    *("Dropout", "Squeeze", "Unsqueeze", "Softmax"),
}

_NodeTest = Callable[[onnx.NodeProto], bool]


def delete_nodes(model: onnx.ModelProto, node_names: Sequence[str]) -> onnx.ModelProto:
    """Delete nodes. What they read may become an output, and what they made an input."""
    require_names("node", node_names, [node.name for node in require_model(model).graph.node])
    return _remove(model, lambda node: node.name in node_names)


def cut_graph_from_nodes(model: onnx.ModelProto, node_names: Sequence[str]) -> onnx.ModelProto:
    """Delete nodes and all that follows them."""
    require_names("node", node_names, [node.name for node in require_model(model).graph.node])
    return _cut(model, lambda node: node.name in node_names)


def remove_nodes_with_types(model: onnx.ModelProto, type_names: Sequence[str]) -> onnx.ModelProto:
    """Delete the nodes of these operator types and all that follows them."""
    return _cut(require_model(model), lambda node: node.op_type in type_names)


def remove_tail(model: onnx.ModelProto) -> onnx.ModelProto:
    """Delete the softmaxes and changes of shape at the model's end."""
    tail: set[str] = set()
    needed: set[str] = set()
    for node in reversed(model.graph.node):
        if node.op_type in _TAIL and needed.isdisjoint(node.output):
            tail.update(node.output)
        else:
            needed.update(node.input)
    return _remove(model, lambda node: not tail.isdisjoint(node.output), exposes_read_values=True)


def delete_inputs(model: onnx.ModelProto, value_names: Sequence[str]) -> onnx.ModelProto:
    """Delete inputs of the graph."""
    inputs = require_model(model).graph.input
    require_names("input", value_names, [each.name for each in inputs])
    _keep(inputs, lambda each: each.name not in value_names)
    return model


def delete_outputs(model: onnx.ModelProto, value_names: Sequence[str]) -> onnx.ModelProto:
    """Delete outputs of the graph."""
    outputs = require_model(model).graph.output
    require_names("output", value_names, [each.name for each in outputs])
    _keep(outputs, lambda each: each.name not in value_names)
    return model


def _cut(model: onnx.ModelProto, is_start: _NodeTest) -> onnx.ModelProto:
    gone: set[str] = set()
    for node in model.graph.node:
        if is_start(node) or not gone.isdisjoint(_read_by(node)):
            gone.update(filter(None, node.output))
    return _remove(model, lambda node: not gone.isdisjoint(node.output))


def _remove(
    model: onnx.ModelProto, is_removed: _NodeTest, exposes_read_values: bool = False
) -> onnx.ModelProto:
    """Remove nodes, and mend the graph's inputs and outputs.

    What they read becomes an output in the place of what they made. A value that other nodes
    still read does so only with `exposes_read_values`.
    """
    graph, types = model.graph, inferred_types(model)
    kept = [node for node in graph.node if not is_removed(node)]
    operands = {x: list(node.input) for node in filter(is_removed, graph.node) for x in node.output}
    read = {name for node in kept if node.op_type != "Shape" for name in node.input}
    candidates = _computed_from({*declared_inputs(model), *operands}, kept)
    if not exposes_read_values:
        candidates -= read
    ends = [each.name for each in graph.output] + [name for name in operands if name in read]
    outputs: dict[str, None] = {}
    for end in ends:
        for name in _sources(end, operands):
            if name == end or name in candidates:
                outputs[name] = None
    if not outputs:
        raise InputError("nothing would be left of the model")
    _keep(graph.node, lambda node: not is_removed(node))
    needed = _prune(graph, set(outputs))
    new_inputs = [name for name in operands if name in needed]
    inner = needed.difference(outputs, new_inputs)
    _keep(graph.value_info, lambda each: each.name in inner)
    del graph.output[:]
    for name in new_inputs:
        graph.input.add(name=name, type=types.get(name))
    for name in outputs:
        graph.output.add(name=name, type=types.get(name))
    return model


def _computed_from(starts: set[str], nodes: Sequence[onnx.NodeProto]) -> set[str]:
    """The nodes' results that depend on the data in `starts`, unlike constants and shapes."""
    varying = set(starts)
    for node in nodes:
        if node.op_type != "Shape" and not varying.isdisjoint(node.input):
            varying.update(node.output)
    return varying - starts


def _sources(name: str, operands: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """The values that are reached by going back from `name` through `operands`, in their order."""
    pending, seen = [name], set()
    while pending:
        name = pending.pop()
        if name not in operands:
            yield name
        elif name not in seen:
            seen.add(name)
            pending += reversed(operands[name])


def _prune(graph: onnx.GraphProto, outputs: set[str]) -> set[str]:
    """Delete the nodes and weights that `outputs` do not need. Returns the values that they do."""
    needed = set(outputs)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(filter(None, _read_by(graph.node[index])))
    unused = {each.name for each in graph.initializer} - needed
    _keep(graph.initializer, lambda each: each.name not in unused)
    _keep(graph.input, lambda each: each.name not in unused)
    return needed


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Also what the bodies of a loop or a branch read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _keep(field: Any, is_wanted: Callable[[Any], bool]) -> None:
    for index in reversed(range(len(field))):
        if not is_wanted(field[index]):
            del field[index]
