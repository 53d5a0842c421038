"""Finds nearest upsampling that is spelled as reshapes and repeats, as Keras exports it."""

import math

import numpy as np

from kneron_mdl import cpu_ops
from kneron_mdl.compiler.importing.lowering import Lowering
from kneron_mdl.compiler.importing.tracer import is_static
from kneron_mdl.compiler.importing.window_rules import resampled
from kneron_mdl.compiler.support import LAYOUT_OPERATORS, NotOnNpu
from kneron_mdl.graph import Operator

_REPEATS = ("Tile", "Expand")
_MOST_ELEMENTS = 1 << 24


class Repeats:
    """Follows each element of a layer's result, from the first operator that repeats it."""

    def __init__(self, state: Lowering) -> None:
        self.state = state
        self._places: dict[str, tuple[str, np.ndarray]] = {}  # the value, and positions in it

    def follow(self, node: Operator) -> bool:
        """Follow an operator that only moves elements, and say whether it was one."""
        state = self.state
        if node.domain or node.op_type not in (*LAYOUT_OPERATORS, *_REPEATS):
            return False
        source, result = node.inputs[0], state.values[node.outputs[0]]
        starts = node.op_type in _REPEATS and source in state.views
        constant = all(name in state.constants for name in node.inputs[1:] if name)
        small = is_static(result) and math.prod(result.shape) <= _MOST_ELEMENTS
        if not ((starts or source in self._places) and constant and small):
            return False
        value, places = self._places.get(source) or self._start(source)
        operands = [places, *(state.constants.get(name) for name in node.inputs[1:])]
        self._places[node.outputs[0]] = (value, cpu_ops.run_operator(node, operands)[0])
        return True

    def lower(self, state: Lowering, node: Operator) -> None:
        """The rule for a followed operator: an upsampling, if its result is the upsampled value."""
        value, places = self._places[node.outputs[0]]
        own = self._numbered(value)
        for last in (False, True) if places.ndim == 4 else ():
            image = places.transpose(0, 3, 1, 2) if last else places
            down, across = (image.shape[axis] // own.shape[axis] for axis in (2, 3))
            if np.array_equal(image, own.repeat(down, 2).repeat(across, 3)):
                rows, columns = (
                    np.arange(image.shape[2]) // down,
                    np.arange(image.shape[3]) // across,
                )
                return state.finish(node, resampled(state, node, value, rows, columns), last)
        raise NotOnNpu("the chip repeats elements only as a whole nearest upsampling")

    def _numbered(self, value: str) -> np.ndarray:
        shape = self.state.shape(value)
        return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)

    def _start(self, name: str) -> tuple[str, np.ndarray]:
        view = self.state.views[name]
        places = self._numbered(view.value)
        places = places.transpose(0, 2, 3, 1) if view.channels_last else places
        return view.value, places.reshape(self.state.shape(name))
