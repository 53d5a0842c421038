"""Where the network proper ends: nothing after its last trained layer has to be on the chip."""

from collections.abc import Container, Iterable, Iterator, Mapping

import numpy as np

from kneron_mdl.graph import Conv, Dense, Graph, Layer, Operator

_WEIGHTED = (
    *("Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "Gemm", "LSTM", "GRU", "RNN"),
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"),
)
_WEIGHTED_IF_CONSTANT = ("MatMul", "MatMulInteger", "QLinearMatMul", "BATCH_MATMUL")


def has_trained_weights(op_type: str, constants: Iterable[np.ndarray]) -> bool:
    """Whether an operator with these constant operands is part of the network proper.

    Box decoders, such as YOLOv8's, take the mean of a distribution by a convolution or a product
    whose weights are just the evenly spaced bins.
    """
    weights = next(iter(constants), None)
    if weights is None:
        return op_type in _WEIGHTED
    return op_type in (*_WEIGHTED, *_WEIGHTED_IF_CONSTANT) and not _are_bins(weights)


def _are_bins(weights: np.ndarray) -> bool:
    if weights.size < 4 or weights.size not in weights.shape:
        return False
    steps = np.diff(weights.ravel().astype(np.float64))
    # A quantised model has rounded them.
    return weights.flat[0] == 0 and steps[0] > 0 and np.allclose(steps, steps.mean(), rtol=0.15)


def is_trained(layer: Layer, constants: Mapping[str, np.ndarray]) -> bool:
    """`has_trained_weights` for a layer of a graph."""
    if not isinstance(layer, Operator):
        return isinstance(layer, Conv | Dense)
    return has_trained_weights(
        layer.op_type, (constants[x] for x in layer.inputs if x in constants)
    )


def decodes_by_bins(traced: Graph) -> bool:
    """Whether the model has a box decoder like YOLOv8's."""
    weighted = (x for x in traced.layers if x.kind in (*_WEIGHTED, *_WEIGHTED_IF_CONSTANT))
    constants = (traced.constants.get(name) for layer in weighted for name in layer.inputs)
    return any(x is not None and _are_bins(x) for x in constants)


def joined_for_decoding(traced: Graph, tail: Container[str]) -> Iterator[str]:
    """The Concats of the tail whose result is reshaped and then taken apart again.

    They join a detector's boxes and classes, which as outputs of their own get their own scales.
    """
    split: set[str] = set()  # the tensors from which something is taken later
    reshaped: set[str] = set()  # those that are reshaped before that
    for layer in (layer for layer in reversed(traced.layers) if layer.name in tail):
        if layer.kind in ("Split", "Slice") or not split.isdisjoint(layer.outputs):
            flattens = layer.kind == "Reshape" and len(traced.values[layer.outputs[0]].shape) == 3
            if flattens or not reshaped.isdisjoint(layer.outputs):
                reshaped.update(layer.inputs)
                if layer.kind == "Concat":
                    yield layer.name
            split.update(layer.inputs)


def tail_of(traced: Graph) -> frozenset[str]:
    """The names of the operators on which no trained one depends; none if nothing is trained."""
    needed: set[str] = set()
    tail = set()
    for layer in reversed(traced.layers):
        if is_trained(layer, traced.constants) or not needed.isdisjoint(layer.outputs):
            needed.update(filter(None, layer.inputs))
        else:
            tail.add(layer.name)
    return frozenset(tail if needed else ())
