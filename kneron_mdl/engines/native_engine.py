"""The native engine: one call into the C library for a whole graph."""

import os

import numpy as np

from kneron_mdl.engines.base import Engine
from kneron_mdl.engines.planner import Planner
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


def _as_array(tensor: BufferTensor, buffers: list[np.ndarray]) -> np.ndarray:
    elements = buffers[tensor.buffer][: tensor.end].view(f"i{tensor.element_bytes}")
    return elements.reshape(1, tensor.channels, tensor.rows, tensor.columns)


class NativeEngine(Engine):
    name = "native"

    def __init__(self, graph: Graph, threads: int | None) -> None:
        super().__init__(graph, threads)
        kernels = instruction_set()
        self.threads = min(threads or default_threads(graph), MAX_THREADS)
        planner = Planner(graph, kernels, self.threads)
        buffers = planner.memory.allocate()
        for name, array in graph.constants.items():
            _as_array(planner.inputs[name], buffers)[...] = array
        self._inputs = [_as_array(planner.inputs[name], buffers) for name in graph.inputs]
        self._outputs = [_as_array(tensor, buffers) for tensor in planner.outputs]
        self._layer_of_step = planner.layer_of_step
        self._plan = NativePlan(kernels, planner.steps, buffers, self.threads)

    def close(self) -> None:
        super().close()
        self._plan.close()

    def _run(self, inputs: list[np.ndarray], seconds: np.ndarray | None) -> list[np.ndarray]:
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer[...] = x
        step_seconds = self._plan.run(timed=seconds is not None)
        if seconds is not None and step_seconds is not None and len(seconds):
            np.add.at(seconds, self._layer_of_step, step_seconds)
        return [buffer.copy() for buffer in self._outputs]
