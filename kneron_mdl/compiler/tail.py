"""What was cut off a network, as an ONNX model that finishes the NEF's outputs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kneron_mdl.compiler._names import Names
from kneron_mdl.compiler._onnx import element_type
from kneron_mdl.compiler.walker import pruned
from kneron_mdl.graph import Graph, Layer, Operator, Value


def tail_graph(whole: Graph, head: Graph, slots: Sequence[tuple[str, Value]]) -> Graph:
    """The layers from the NEF's outputs to those of the whole network.

    Each slot is the value of `whole` that an output holds, and the shape that it has in the NEF.
    After them come any inputs of the network that only the tail reads.
    """
    tail = _Tail(whole)
    inputs = [tail.take(f"nef_output_{index}", *slot) for index, slot in enumerate(slots)]
    for layer in reversed(head.layers):
        if isinstance(layer, Operator) and layer.outputs[0] in tail.known:
            tail.undo(layer)
    layers = [*tail.layers, *(x for x in whole.layers if tail.known.isdisjoint(x.outputs))]
    graph = pruned(Graph((), whole.outputs, tuple(layers), tail.values, tail.constants))
    others = (name for name in whole.inputs if name in graph.values and name not in tail.known)
    return pruned(replace(graph, inputs=(*inputs, *others), values=tail.values))


class _Tail:
    """The operators that give the network's own values back."""

    def __init__(self, whole: Graph) -> None:
        self.values, self.constants = dict(whole.values), dict(whole.constants)
        self.layers: list[Layer] = []
        self.known: set[str] = set()
        self._names = Names.beside(whole)
        hosted = (x.opset for x in whole.layers if isinstance(x, Operator) and not x.domain)
        self._opset = next(hosted, Operator.opset)

    def take(self, name: str, value: str, stored: Value) -> str:
        name = self._names.fresh(name)
        self.values[name] = Value(stored.shape)
        self._reshape(name, value)
        return name

    def undo(self, layer: Operator) -> None:
        """Rebuild the input of a conversion from its result, for a tail that reads the input."""
        source, result = layer.inputs[0], layer.outputs[0]
        if layer.op_type == "Transpose":
            order = layer.attributes.get("perm", range(len(self.values[source].shape))[::-1])
            self._add("Transpose", [result], source, perm=np.argsort(order).tolist())
        elif layer.op_type == "DequantizeLinear":
            self._add("QuantizeLinear", [result, *layer.inputs[1:]], source, **layer.attributes)
        elif layer.op_type == "Cast":
            self._add("Cast", [result], source, to=element_type(self.values[source].dtype))
        else:
            self._reshape(result, source)

    def _reshape(self, source: str, result: str) -> None:
        shape = self.values[result].shape
        if shape == self.values[source].shape:
            return self._add("Identity", [source], result)
        sizes = self._names.fresh(f"{result}/shape")
        self.constants[sizes] = np.array(shape, np.int64)
        self._add("Reshape", [source, sizes], result)

    def _add(self, op_type: str, inputs: list[str], result: str, **attributes: object) -> None:
        if result not in self.known:
            name = self._names.fresh(f"{result}/{op_type}")
            operator = Operator(
                name, tuple(inputs), (result,), op_type, attributes, "", self._opset
            )
            self.layers.append(operator)
            self.known.add(result)
