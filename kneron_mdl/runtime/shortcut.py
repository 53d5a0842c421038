"""The commonest call, in the fewest steps.

An engine's run pushes the interpreter out of the processor's caches, so each line around it costs
about ten times its usual time. One plain array for an idle model without knots leaves nothing to
schedule or convert, and goes straight to the engine. Every other call takes the general way.
"""

from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.engines import Engine
from kneron_mdl.native.quantizer import Quantizer
from kneron_mdl.parser import Model
from kneron_mdl.runtime.backends import Arrays

if TYPE_CHECKING:
    from kneron_mdl.runtime.calls import History
    from kneron_mdl.runtime.dispatcher import Dispatcher


class Shortcut:
    def __init__(self, model: Model, engine: Engine, history: "History") -> None:
        (tensor,) = model.inputs
        self._engine, self._history = engine, history
        self._quantizer = Quantizer(tensor.shape, dram_formats.factor(tensor).item())
        self._factors = [dram_formats.factor(output) for output in model.outputs]

    @staticmethod
    def serves(model: Model, engine: Engine) -> bool:
        if engine.name != "native" or len(model.inputs) != 1:
            return False
        (tensor,) = model.inputs
        is_plain = (
            dram_formats.stored_dtype(tensor) == np.int8 and dram_formats.factor(tensor).size == 1
        )
        return is_plain and all(output.layout != "RAW_FLOAT" for output in model.outputs)

    def run(self, x: Any, dispatcher: "Dispatcher") -> Arrays | None:
        """The outputs, or None if the call needs the general way, if only for its error message."""
        called = perf_counter()
        if type(x) is not np.ndarray or not dispatcher.turn.acquire(False):
            return None
        try:
            if not dispatcher.is_unused() or not self._quantizer.take(x):
                return None
            began = perf_counter()
            results = self._engine.run([self._quantizer.result])
            seconds = perf_counter() - began
        finally:
            dispatcher.turn.release()
        for index, factor in enumerate(self._factors):
            results[index] = real = results[index].astype(np.float32)
            real /= factor
        self._history.durations = (began - called, seconds, perf_counter() - called)
        return results
