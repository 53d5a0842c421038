"""A TFLite model as ONNX."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kneron_mdl._support.sniffing import sniff
from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.importing import read_network
from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph import Graph, Layer, Operator
from kneron_mdl.parser.storage import read_file

_TO_NCHW, _TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


def tflite_to_onnx(path: Path, end_at: Sequence[str], channels_first: bool) -> onnx.ModelProto:
    """In float. With `channels_first`, the inputs and outputs of four dimensions become NCHW."""
    kind = sniff(read_file(path))
    if kind is None or kind.name != "tflite":
        raise FormatError(f"{path} is {kind or 'not a TFLite model'}")
    graph = read_network(path, outputs=end_at).graph
    return to_onnx(_with_nchw_edges(graph) if channels_first else graph)


def _with_nchw_edges(graph: Graph) -> Graph:
    """Each edge keeps its name, and gains a Transpose that the model's own one then cancels."""
    names = Names.beside(graph)
    edges = [x for x in (*graph.inputs, *graph.outputs) if len(graph.values[x].shape) == 4]
    inner = {name: names.fresh(f"{name}/nhwc") for name in edges}
    values = {inner.get(name, name): value for name, value in graph.values.items()}
    for name in edges:
        value = graph.values[name]
        values[name] = replace(value, shape=tuple(value.shape[axis] for axis in _TO_NCHW))

    def renamed(layer: Layer) -> Layer:
        inputs, outputs = (
            tuple(inner.get(x, x) for x in xs) for xs in (layer.inputs, layer.outputs)
        )
        return replace(layer, inputs=inputs, outputs=outputs)

    def transpose(source: str, result: str, order: Sequence[int]) -> Layer:
        return Operator(
            names.fresh(result), (source,), (result,), "Transpose", {"perm": list(order)}
        )

    layers = (
        *(transpose(name, inner[name], _TO_NHWC) for name in graph.inputs if name in inner),
        *map(renamed, graph.layers),
        *(transpose(inner[name], name, _TO_NCHW) for name in graph.outputs if name in inner),
    )
    return replace(graph, layers=layers, values=values)
