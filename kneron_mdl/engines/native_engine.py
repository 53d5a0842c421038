"""The native engine: one call into the C library for a whole graph."""

import os

import numpy as np

from kneron_mdl.engines.base import Engine
from kneron_mdl.engines.look_ups import with_look_ups
from kneron_mdl.engines.moves import with_plain_moves
from kneron_mdl.engines.planner import Planner
from kneron_mdl.engines.strides import with_early_strides
from kneron_mdl.graph import Graph, multiply_accumulates
from kneron_mdl.native.library import instruction_set
from kneron_mdl.native.plan import BufferTensor, NativePlan

MAX_THREADS = 64  # the pool keeps counters for each thread and step
DEFAULT_THREADS = 4  # layers of edge networks are too small to feed more
PRODUCTS_PER_THREAD = 10_000_000  # for less, waking a thread costs what it saves


def default_threads(graph: Graph) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    products = sum(multiply_accumulates(graph, layer) for layer in graph.layers)
    return max(1, min(cores or 1, DEFAULT_THREADS, products // PRODUCTS_PER_THREAD))


def _run_layer_by_layer(graph: Graph, inputs: list[np.ndarray]) -> list[np.ndarray]:
    return NativeEngine(graph, 1, tabulates=False).run(inputs)


class NativeEngine(Engine):
    name = "native"

    def __init__(self, graph: Graph, threads: int | None, tabulates: bool = True) -> None:
        super().__init__(graph, threads)
        kernels = instruction_set()
        self.threads = min(threads or default_threads(graph), MAX_THREADS)
        planned, origins = with_early_strides(graph)
        planned, kept = with_plain_moves(planned)
        origins = [origins[index] for index in kept]
        if tabulates:
            planned, kept = with_look_ups(planned, _run_layer_by_layer)
            origins = [origins[index] for index in kept]
        planner = Planner(planned, kernels, self.threads)
        buffers = planner.memory.allocate()

        def as_array(name: str, tensor: BufferTensor) -> np.ndarray:
            value = graph.values[name]
            return buffers[tensor.buffer][: tensor.end].view(value.dtype).reshape(value.shape)

        for name, array in graph.constants.items():
            as_array(name, planner.inputs[name])[...] = array
        self._inputs = [as_array(name, planner.inputs[name]) for name in graph.inputs]
        self._outputs = list(map(as_array, graph.outputs, planner.outputs))
        self._layer_of_step = [origins[index] for index in planner.layer_of_step if origins]
        self._plan = NativePlan(kernels, planner.steps, buffers, self.threads)

    def close(self) -> None:
        super().close()
        self._plan.close()

    def _run(self, inputs: list[np.ndarray], seconds: np.ndarray | None) -> list[np.ndarray]:
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer[...] = x
        step_seconds = self._plan.run(timed=seconds is not None)
        if seconds is not None and step_seconds is not None and self._layer_of_step:
            np.add.at(seconds, self._layer_of_step, step_seconds)
        return [buffer.copy() for buffer in self._outputs]
