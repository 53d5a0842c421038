"""What the fast engines have in common: the checks, batches and intermediate values."""

import dataclasses
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from kneron_mdl._support.arguments import whole_number
from kneron_mdl._support.threads import per_process
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Graph


class Engine(ABC):
    """Runs one graph in buffers of its own. Calls from several threads take turns."""

    name: str

    def __init__(self, graph: Graph, threads: int | None) -> None:
        self.graph = graph
        self.threads = None if threads is None else whole_number(threads, "threads")
        self._turn = per_process(threading.Lock)
        self._unfused: Engine | None = None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The graph's outputs, as new arrays, for integer (N, C, H, W) inputs."""
        self._check(inputs)
        with self._turn():
            return each_sample(lambda sample: self._run(sample, None), inputs)

    def run_all(self, inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Every value of the graph by name. Slower than `run`, as no layers are fused."""
        if self._unfused is None:
            made = [name for layer in self.graph.layers for name in layer.outputs]
            names = (*self.graph.inputs, *self.graph.constants, *made)
            self._unfused = self._like(dataclasses.replace(self.graph, outputs=names))
        return dict(zip(self._unfused.graph.outputs, self._unfused.run(inputs), strict=True))

    def profile(self, inputs: Sequence[np.ndarray], repeats: int = 5) -> list[float]:
        """Each layer's best time in seconds, in the graph's order; 0 for one fused into another."""
        self._check(inputs)
        rounds = np.zeros((max(repeats, 1), len(self.graph.layers)))
        with self._turn():
            for seconds in rounds:
                self._run([x[:1] for x in inputs], seconds)
        return rounds.min(axis=0).tolist()

    def close(self) -> None:
        """End the worker threads now rather than when the engine is collected."""
        if self._unfused:
            self._unfused.close()

    def _like(self, graph: Graph) -> "Engine":
        """An engine with the same settings for another graph."""
        return type(self)(graph, self.threads)

    @abstractmethod
    def _run(self, inputs: list[np.ndarray], seconds: np.ndarray | None) -> list[np.ndarray]:
        """Run one sample, and note each layer's time if `seconds` is given."""

    def _check(self, inputs: Sequence[np.ndarray]) -> None:
        if len(inputs) != len(self.graph.inputs):
            raise InputError(f"expected {len(self.graph.inputs)} inputs, got {len(inputs)}")
        for name, x in zip(self.graph.inputs, inputs, strict=True):
            value = self.graph.values[name]
            wanted = (max(len(inputs[0]), 1), *value.shape[1:])
            if x.shape != wanted or x.dtype != value.dtype:
                raise InputError(
                    f"input {name}: expected {value.dtype} {wanted}, got {x.dtype} {x.shape}"
                )


def each_sample(
    run: Callable[[list[np.ndarray]], list[np.ndarray]], batch: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Run a batch one sample at a time, and join the results."""
    count = len(batch[0]) if batch else 1
    if count <= 1:
        return run(list(batch))
    results = [run([x[i : i + 1] for x in batch]) for i in range(count)]
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
