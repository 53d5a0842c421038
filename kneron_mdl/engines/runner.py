"""Runs any fixed-point graph: on a fast engine, and by their plain meaning the layers it lacks."""

import time
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.engines.base import Engine, each_sample
from kneron_mdl.engines.checks import check_graph, has_kernel
from kneron_mdl.engines.probe import NO_PROBE, Probe
from kneron_mdl.graph import Graph, Layer, Operator, subgraph


class Runner(Engine):
    """A graph as segments for a fast engine, and the single layers between them."""

    def __init__(self, graph: Graph, fast: type[Engine], threads: int | None) -> None:
        super().__init__(graph, threads)
        check_graph(graph)
        self.name, self._fast = fast.name, fast
        self._parts: list[_FastLayers | _PlainLayer] = []
        for is_fast, layers in groupby(graph.layers, has_kernel):
            if is_fast:
                self._parts.append(_FastLayers(fast(subgraph(graph, layers), self.threads)))
            else:
                self._parts += [_PlainLayer(layer, graph) for layer in layers]
        self._segments = [part.engine for part in self._parts if isinstance(part, _FastLayers)]
        # A segment's results are new arrays. Any other output may be shared, and is copied.
        fresh = {name for engine in self._segments for name in engine.graph.outputs}
        self._copied = [
            name not in fresh or name in graph.outputs[:index]
            for index, name in enumerate(graph.outputs)
        ]

    def run(self, inputs: Sequence[np.ndarray], probe: Probe = NO_PROBE) -> list[np.ndarray]:
        self._check(inputs)
        return each_sample(lambda sample: self._run(sample, None, probe), inputs)

    def close(self) -> None:
        super().close()
        for engine in self._segments:
            engine.close()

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
            operands = [values[name] for name in part.inputs]
            values.update(zip(part.outputs, part.run(operands, probe), strict=True))
            if seconds is not None:
                times += part.profile(operands)
        if seconds is not None:
            seconds[:] = times
        outputs = zip(graph.outputs, self._copied, strict=True)
        return [values[name].copy() if copied else values[name] for name, copied in outputs]


class _FastLayers:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.inputs, self.outputs = engine.graph.inputs, engine.graph.outputs

    def run(self, operands: list[np.ndarray], probe: Probe) -> Sequence[np.ndarray]:
        return probe.run_segment(self.engine, operands)

    def profile(self, operands: list[np.ndarray]) -> list[float]:
        return self.engine.profile(operands, repeats=1)


class _PlainLayer:
    def __init__(self, layer: Layer, graph: Graph) -> None:
        self.inputs, self.outputs = tuple(filter(None, layer.inputs)), layer.outputs
        self._layer, self._results = layer, [graph.values[name] for name in layer.outputs]
        self._meaning = cpu_ops.as_resample(layer, graph) or layer
        if isinstance(self._meaning, Operator) and self._meaning.routine is None:
            raise UnsupportedError(
                f"layer {layer.name}: {layer.kind} does not run on the NPU, and has no routine"
            )

    def run(self, operands: list[np.ndarray], probe: Probe) -> Sequence[np.ndarray]:
        with probe.operator(self._layer):
            results = self._meaning.evaluate_all(operands)
        for result, value in zip(results, self._results, strict=True):
            if (result.shape, result.dtype) != (value.shape, value.dtype):
                raise InputError(
                    f"layer {self._layer.name}: expected to make {value.dtype} {value.shape}, "
                    f"but it made {result.dtype} {result.shape}"
                )
        probe.saw(dict(zip(self.outputs, results, strict=True)))
        return results

    def profile(self, operands: list[np.ndarray]) -> list[float]:
        began = time.perf_counter()
        self._meaning.evaluate_all(operands)
        return [time.perf_counter() - began]
