"""The numpy engine."""

import time

import numpy as np

from kneron_mdl.graph import evaluate_layer
from kneron_mdl.npu_sim.engines.base import Engine


class NumpyEngine(Engine):
    name = "numpy"

    def _run(self, inputs: list[np.ndarray], seconds: np.ndarray | None) -> list[np.ndarray]:
        arrays = {**self.graph.constants, **dict(zip(self.graph.inputs, inputs, strict=True))}
        for index, layer in enumerate(self.graph.layers):
            start = time.perf_counter()
            arrays[layer.outputs[0]] = evaluate_layer(layer, [arrays[n] for n in layer.inputs])
            if seconds is not None:
                seconds[index] = time.perf_counter() - start
        return [arrays[name].copy() for name in self.graph.outputs]
