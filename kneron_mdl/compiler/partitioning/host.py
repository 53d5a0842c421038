"""A region in float on this computer: ONNX Runtime, with `cpu_ops` for what that lacks."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl._support.threads import per_process
from kneron_mdl.core.errors import Error, InputError
from kneron_mdl.cpu_ops.registry import find_routine, is_custom
from kneron_mdl.engines import Probe
from kneron_mdl.graph import Graph, Layer, Operator, evaluate, subgraph

Values = dict[str, np.ndarray]

# For these alone, numpy is done before ONNX Runtime has started.
_TRIVIAL = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


class Piece:
    """Layers that one executor runs in one call."""

    def __init__(self, graph: Graph, executor: str, run: Callable[[Values], Sequence]) -> None:
        self.graph, self.executor, self._run = graph, executor, run

    def run(self, values: Values) -> None:
        """Add this piece's outputs to `values`."""
        results = self._run({name: values[name] for name in self.graph.inputs})
        values.update(zip(self.graph.outputs, results, strict=True))


class HostRegion:
    """A float graph, in as few pieces as its executors allow."""

    def __init__(self, graph: Graph, threads: int | None) -> None:
        self.graph, self._threads = graph, threads
        self.pieces = [
            piece
            for _, layers in itertools.groupby(graph.layers, _is_custom)
            for piece in self._open(list(layers))
        ]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The graph's outputs."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for piece in self.pieces:
            piece.run(values)
        return [values[name] for name in self.graph.outputs]

    def show_layers(self, inputs: Sequence[np.ndarray], probe: Probe) -> None:
        """Run again, one layer at a time."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for piece in self._single_layers:
            with probe.operator(piece.graph.layers[0]):
                piece.run(values)
        probe.saw(values)

    @cached_property
    def _single_layers(self) -> list[Piece]:
        return [piece for layer in self.graph.layers for piece in self._open([layer])]

    def _open(self, layers: Sequence[Layer]) -> list[Piece]:
        graph = subgraph(self.graph, layers)
        if _is_custom(layers[0]):
            return [Piece(graph, "custom operator", partial(_run_plainly, graph))]
        if not all(isinstance(layer, Operator) and layer.op_type in _TRIVIAL for layer in layers):
            try:
                return [Piece(graph, "ONNX Runtime", _open_onnx_runtime(graph, self._threads))]
            except Error:
                raise
            except Exception:  # its errors share no base class
                if len(layers) > 1:
                    middle = len(layers) // 2
                    return self._open(layers[:middle]) + self._open(layers[middle:])
        for layer in layers:
            if isinstance(layer, Operator):
                find_routine(layer.op_type, layer.opset, layer.domain)  # or say how to add one
        return [Piece(graph, "cpu_ops", partial(_run_plainly, graph))]


def _is_custom(layer: Layer) -> bool:
    return isinstance(layer, Operator) and is_custom(layer.op_type)


def _run_plainly(graph: Graph, inputs: Values) -> list[np.ndarray]:
    values = evaluate(graph, list(inputs.values()), cpu_ops.run_operator)
    return [np.array(values[name], graph.values[name].dtype, order="C") for name in graph.outputs]


def _open_onnx_runtime(graph: Graph, threads: int | None) -> Callable[[Values], Sequence]:
    from kneron_mdl.compiler._onnx import open_session
    from kneron_mdl.compiler.export import to_onnx

    # A fork may copy ONNX Runtime's locks while they are held.
    session = per_process(lambda: open_session(to_onnx(graph), threads))
    session()

    def run(inputs: Values) -> Sequence:
        try:
            return session().run(list(graph.outputs), inputs)
        except Exception as error:
            raise InputError(f"ONNX Runtime cannot run these inputs: {error}") from error

    return run
