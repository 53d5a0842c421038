"""Runs any fixed-point graph: on a fast engine, and by their plain meaning the layers it lacks."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.engines.base import Engine, each_sample
from kneron_mdl.engines.checks import check_graph, has_kernel
from kneron_mdl.engines.probe import NO_PROBE, Probe
from kneron_mdl.graph import Graph, Layer, Operator, subgraph


class Runner(Engine):
    """A graph as segments for a fast engine, and the single layers between them.

    Upsampling knots are a part of the segments, unless a probe asks to see them.
    It keeps no state of a run, so only the segments take turns.
    """

    def __init__(
        self, graph: Graph, fast: type[Engine], threads: int | None, joins_knots: bool = True
    ) -> None:
        super().__init__(graph, threads)
        layers = [_plain_meaning(layer, graph) if joins_knots else layer for layer in graph.layers]
        self._has_joined_knots = layers != list(graph.layers)
        self._with_knots: Runner | None = None
        graph = replace(graph, layers=tuple(layers))
        check_graph(graph)
        self.name, self._fast = fast.name, fast
        self._parts: list[Engine | _PlainLayer] = []
        for is_fast, run in groupby(layers, lambda layer: has_kernel(layer, graph)):
            if is_fast:
                self._parts.append(fast(subgraph(graph, run), self.threads))
            else:
                self._parts += [_PlainLayer(layer, graph) for layer in run]
        self._segments = [part for part in self._parts if isinstance(part, Engine)]
        # A segment's results are new arrays. Any other output may be shared, and is copied.
        fresh = {name for engine in self._segments for name in engine.graph.outputs}
        self._copied = [
            name not in fresh or name in graph.outputs[:index]
            for index, name in enumerate(graph.outputs)
        ]

    def run(self, inputs: Sequence[np.ndarray], probe: Probe = NO_PROBE) -> list[np.ndarray]:
        if probe.wants_knots and self._has_joined_knots:
            if self._with_knots is None:
                self._with_knots = Runner(self.graph, self._fast, self.threads, joins_knots=False)
            return self._with_knots.run(inputs, probe)
        self._check(inputs)
        return each_sample(lambda sample: self._run(sample, None, probe), inputs)

    def close(self) -> None:
        super().close()
        for engine in filter(None, (*self._segments, self._with_knots)):
            engine.close()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _like(self, graph: Graph) -> Engine:
        return Runner(graph, self._fast, self.threads)

    def _run(
        self, inputs: list[np.ndarray], seconds: np.ndarray | None, probe: Probe = NO_PROBE
    ) -> list[np.ndarray]:
        graph = self.graph
        values = {**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}
        times: list[float] = []
        for part in self._parts:
            probe.checkpoint()
            operands = [values[name] for name in part.graph.inputs]
            if isinstance(part, Engine):
                results = probe.run_segment(part, operands)
            else:
                results = part.run(operands, probe)
            values.update(zip(part.graph.outputs, results, strict=True))
            if seconds is not None:
                times += part.profile(operands, repeats=1)
        if seconds is not None:
            seconds[:] = times
        outputs = zip(graph.outputs, self._copied, strict=True)
        return [values[name].copy() if copied else values[name] for name, copied in outputs]


def _plain_meaning(layer: Layer, graph: Graph) -> Layer:
    """An upsampling knot as the layer that it equals, and any other as it is."""
    return (isinstance(layer, Operator) and cpu_ops.as_resample(layer, graph)) or layer


class _PlainLayer:
    def __init__(self, layer: Layer, graph: Graph) -> None:
        self.graph = Graph(tuple(filter(None, layer.inputs)), layer.outputs, (layer,), graph.values)
        self._layer, self._results = layer, [graph.values[name] for name in layer.outputs]
        self._meaning = _plain_meaning(layer, graph)
        if isinstance(self._meaning, Operator) and self._meaning.routine is None:
            raise UnsupportedError(
                f"layer {layer.name}: {layer.kind} does not run on the NPU, and has no routine"
            )

    def run(self, operands: list[np.ndarray], probe: Probe) -> list[np.ndarray]:
        with probe.operator(self._layer):
            results = list(self._meaning.evaluate_all(operands))
        for result, value in zip(results, self._results, strict=True):
            if (result.shape, result.dtype) != (value.shape, value.dtype):
                raise InputError(
                    f"layer {self._layer.name}: expected to make {value.dtype} {value.shape}, "
                    f"but it made {result.dtype} {result.shape}"
                )
        probe.saw(dict(zip(self.graph.outputs, results, strict=True)))
        return results

    def profile(self, operands: list[np.ndarray], repeats: int) -> list[float]:
        began = time.perf_counter()
        self._meaning.evaluate_all(operands)
        return [time.perf_counter() - began]
