"""Runs the frozen layers on the fast engine, once for each input."""

import hashlib
import math
import tempfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack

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
        self._recent: OrderedDict[bytes, Features] = OrderedDict()
        self._sample_bytes = sum(math.prod(value.shape) for value in self.values.values())
        self.runs = 0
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
        found = []
        for x in batch:
            key = hashlib.blake2b(x.tobytes(), digest_size=16).digest()
            found.append(self._recent.pop(key) if key in self._recent else self.run(x[None]))
            self._recent[key] = found[-1]
            if len(self._recent) * (self._sample_bytes + 1024) > IN_MEMORY_BYTES:
                self._recent.popitem(last=False)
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
