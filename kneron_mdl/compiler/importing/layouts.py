"""Which of a model's inputs and outputs have their channels last. Everything else asks here."""

from kneron_mdl.data.arrays import looks_channels_last
from kneron_mdl.graph import Graph, Layer, Operator

_TO_NCHW, _TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
_CHANNELS_FIRST = (
    *("Conv", "ConvTranspose", "QLinearConv", "FusedConv", "BatchNormalization"),
    *("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"),
)


def channels_last(graph: Graph, by_convention: bool = False) -> frozenset[str]:
    """The inputs and outputs that are NHWC.

    The nearest operator that tells decides. Where none does, the file format's convention decides,
    and for an input its sizes.
    """
    images = {name for name, value in graph.values.items() if len(value.shape) == 4}
    last = {}
    for name in images.intersection(graph.inputs):
        last[name] = is_read_channels_last(graph, name, by_convention)
    for layer in graph.layers:
        if layer.kind == "Transpose":
            order = _order(layer)
            result = order == _TO_NHWC or (order != _TO_NCHW and by_convention)
        elif _is_channels_first(layer):
            result = False
        else:
            source = next((name for name in layer.inputs if name in last), None)
            reshapes = source is None or layer.kind == "Reshape"
            result = by_convention if reshapes else last[str(source)]
        last.update(dict.fromkeys(images.intersection(layer.outputs), result))
    return frozenset(name for name in (*graph.inputs, *graph.outputs) if last.get(name))


def is_read_channels_last(graph: Graph, name: str, by_convention: bool = False) -> bool:
    """Whether the operators that follow take a tensor for NHWC."""
    shape, reached = graph.values[name].shape, {name}
    if len(shape) != 4:
        return False
    for layer in graph.layers:
        if reached.intersection(layer.inputs):
            if layer.kind == "Transpose":
                return _order(layer) == _TO_NCHW
            if _is_channels_first(layer):
                return False
            if layer.kind in ("Reshape", "Flatten"):
                break
            reached.update(filter(None, layer.outputs))
    return by_convention or looks_channels_last(shape)


def _order(transpose: Layer) -> list[int]:
    return list(transpose.attributes.get("perm", ())) if isinstance(transpose, Operator) else []


def _is_channels_first(layer: Layer) -> bool:
    return not isinstance(layer, Operator) or layer.op_type in _CHANNELS_FIRST
