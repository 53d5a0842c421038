"""Computes the operators that do not depend on a model's inputs, within an overall limit."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from kneron_mdl.compiler._onnx import model_proto, node_proto, open_session
from kneron_mdl.core.errors import FormatError, UnsupportedError
from kneron_mdl.graph import Operator

# In elements. Exporters compute masks and anchor grids, and convert each weight a few times.
FREE_ELEMENTS, ELEMENTS_FOR_EACH_STORED = 1 << 25, 8
_READS_FOR_AN_ELEMENT, _PRODUCTS_FOR_AN_ELEMENT = 8, 1024  # what takes about as long as making one


class Folder:
    """Keeps count of the constants that a file holds and of those that are computed."""

    def __init__(self) -> None:
        self._allowed, self._used = FREE_ELEMENTS, 0

    def note_stored(self, elements: int) -> None:
        """A larger file may compute more."""
        self._allowed += ELEMENTS_FOR_EACH_STORED * elements

    def spend(self, elements: int, place: object) -> None:
        """Count elements before they are made."""
        self._used += elements
        if self._used > self._allowed:
            raise UnsupportedError(
                f"{place}: the model computes too many constants; the limit for a file of this "
                f"size is {self._allowed:,} elements"
            )

    def compute(
        self,
        operator: Operator,
        operands: Mapping[str, np.ndarray],
        shapes: Iterable[tuple[int, ...]],
        place: object,
    ) -> list[np.ndarray]:
        """The results of an operator, which have these shapes as far as those are known."""
        made = sum(abs(math.prod(shape)) for shape in shapes)
        reads = sum(array.size for array in operands.values()) // _READS_FOR_AN_ELEMENT
        products = made * _terms(operator, operands) // _PRODUCTS_FOR_AN_ELEMENT
        self.spend(made + reads + products, place)
        outputs = dict.fromkeys(filter(None, operator.outputs))
        model = model_proto([node_proto(operator)], {}, outputs, operands, {"": operator.opset})
        try:
            arrays = [np.asarray(array) for array in open_session(model, 1).run(None, {})]
        except UnsupportedError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise FormatError(f"{place}: its constant inputs do not fit: {error}") from error
        self.spend(max(sum(array.size for array in arrays) - made, 0), place)
        return arrays


def _terms(operator: Operator, operands: Mapping[str, np.ndarray]) -> int:
    """At most how many terms one element of the result has, for an operator that sums."""
    if operator.op_type in ("MatMul", "Gemm", "Einsum"):
        return max(max(array.shape, default=1) for array in operands.values())
    if operator.op_type in ("Conv", "ConvTranspose"):
        return operands[operator.inputs[1]].size
    return math.prod(operator.attributes.get("kernel_shape", ()))
