"""Runs the frozen layers on the fast engine, once for each input."""

import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache

import numpy as np

from kneron_mdl.compiler.training.split import Split
from kneron_mdl.engines import open_engine

IN_MEMORY_BYTES = 256 << 20  # larger tables of features go to a temporary file

Features = Mapping[str, np.ndarray]  # int8 batches, by the name of the value


class FrozenLayers:
    """Gives what the layers that learn, and the losses, need from those that do not."""

    def __init__(self, split: Split, stack: ExitStack) -> None:
        self._stack, self._graph = stack, split.frozen
        (self._input,) = split.inputs
        values = {**split.inputs, **split.frozen.values}
        needed = (*split.learning.inputs, *(n for n in split.outputs if n in values))
        self.values = {name: values[name] for name in needed}
        self._sample_bytes = sum(math.prod(value.shape) for value in self.values.values())
        self.runs, shape = 0, values[self._input].shape
        kept = IN_MEMORY_BYTES // (self._sample_bytes + math.prod(shape) + 1024)
        self._run_bytes = lru_cache(kept)(
            lambda x: self.run(np.frombuffer(x, np.int8).reshape(shape))
        )
        self._engine = stack.enter_context(open_engine(self._graph)) if self._graph.layers else None

    def run(self, x: np.ndarray) -> Features:
        """For one int8 input of shape (1, C, H, W)."""
        self.runs += 1
        arrays = {self._input: x}
        if self._engine:
            arrays.update(zip(self._graph.outputs, self._engine.run([x]), strict=True))
        return {name: arrays[name] for name in self.values}

    def remembered(self, batch: np.ndarray) -> Features:
        """For a batch of int8 inputs, of which those seen lately are not run again."""
        found = [self._run_bytes(x.tobytes()) for x in batch]
        return {name: np.concatenate([own[name] for own in found]) for name in self.values}

    def table(self, count: int) -> dict[str, np.ndarray]:
        """Room for the features of a whole data set."""
        shapes = {name: (count, *value.shape[1:]) for name, value in self.values.items()}
        if count * self._sample_bytes <= IN_MEMORY_BYTES:
            return {name: np.zeros(shape, np.int8) for name, shape in shapes.items()}
        return {
            name: np.memmap(
                self._stack.enter_context(tempfile.TemporaryFile()), np.int8, "w+", shape=shape
            )
            for name, shape in shapes.items()
        }
