"""How the outputs of a float graph follow each of its values: backpropagation in numpy."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.weights import own_finish
from kneron_mdl.cpu_ops import as_resample
from kneron_mdl.graph import (
    Add,
    Concat,
    Conv,
    Dense,
    Graph,
    MaxPool,
    Pass,
    Resample,
    Slice,
    SummingLayer,
)
from kneron_mdl.graph.dispatch import LayerTable
from kneron_mdl.graph.shapes import Pads, pad

Arrays = Sequence[np.ndarray]

# From a layer, its result's gradient, its operands and its result, to each operand's gradient.
_backward: LayerTable[Arrays] = LayerTable("the quantiser")
_STEP = np.float32(2**-12)  # of the peak, for a curve's slope; large against float32's own steps


def gradients(
    graph: Graph, values: Mapping[str, np.ndarray], seeds: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, np.ndarray]]:
    """The gradient of `sum(output * seed)` at each layer's result, from the last to the first.

    `values` holds every value of the graph for one input.
    """
    pending = dict(seeds)
    for layer in reversed(graph.layers):
        name = layer.outputs[0]
        if name not in pending:
            continue
        gradient = pending.pop(name)
        yield name, gradient
        operands = [values[x] for x in layer.inputs]
        parts = _backward(as_resample(layer, graph) or layer, gradient, operands, values[name])
        for x, part in zip(layer.inputs, parts, strict=True):
            pending[x] = pending[x] + part if x in pending else part


def _at_sums(layer: SummingLayer, g: np.ndarray, operands: Arrays, y: np.ndarray) -> np.ndarray:
    """The result tells where the activation was. An average hides that, and counts as linear."""
    finish = own_finish(layer)
    if finish.global_average:
        rows, columns = layer.result_shape([x.shape for x in operands])[1:]
        g = np.broadcast_to(g / np.float32(rows * columns), (*g.shape[:2], rows, columns))
    else:
        if finish.low is not None:
            g = g * (y > finish.low[:, None, None])
        if finish.high is not None:
            g = g * (y < finish.high[:, None, None])
        if finish.slope is not None:
            g = np.where(y < 0, g * finish.slope[:, None, None], g)
    return g if finish.scale is None else g * finish.scale[:, None, None]


def _taps(
    layer: Conv | MaxPool, result: np.ndarray
) -> Iterator[tuple[int, int, tuple[slice, ...]]]:
    """For each tap of the window, the part of the padded input that it reads."""
    (rows, columns), (down, across) = result.shape[2:], layer.strides
    for row, column in np.ndindex(*layer.kernel):
        last_row, last_column = row + (rows - 1) * down, column + (columns - 1) * across
        part = slice(row, last_row + 1, down), slice(column, last_column + 1, across)
        yield row, column, (slice(None), slice(None), *part)


def _unpadded(x: np.ndarray, pads: Pads) -> np.ndarray:
    top, left, bottom, right = pads
    return pad(x, (-top, -left, -bottom, -right))


@_backward.register(Conv)
def _conv(layer: Conv, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    g = _at_sums(layer, g, operands, y)
    total = np.zeros_like(pad(operands[0], layer.pads))
    by_group = g.reshape(layer.groups, len(layer.weights) // layer.groups, -1)
    for row, column, part in _taps(layer, g):
        tap = layer.weights[:, :, row, column].reshape(*by_group.shape[:2], -1).swapaxes(1, 2)
        share = tap * by_group if tap.shape[2] == 1 else tap @ by_group
        total[part] += share.reshape(1, -1, *g.shape[2:])
    return [_unpadded(total, layer.pads)]


@_backward.register(Dense)
def _dense(layer: Dense, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    return [(_at_sums(layer, g, operands, y).ravel() @ layer.weights).reshape(operands[0].shape)]


@_backward.register(Add, Pass)
def _unweighted(layer: Add | Pass, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    return [_at_sums(layer, g, operands, y)] * len(operands)


@_backward.register(MaxPool)
def _max_pool(layer: MaxPool, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    x = pad(operands[0], layer.pads, -np.inf)
    total = np.zeros_like(x)
    for _, _, part in _taps(layer, y):
        taken = g * (x[part] == y)
        total[part] += taken
        g = g - taken  # of equal values, the first one counts
    return [_unpadded(total, layer.pads)]


@_backward.register(Concat)
def _concat(layer: Concat, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    return np.split(g, np.cumsum([x.shape[1] for x in operands[:-1]], dtype=int), axis=1)


@_backward.register(Slice)
def _slice(layer: Slice, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    total = np.zeros_like(operands[0])
    total[:, layer.start : layer.stop] = g
    return [total]


@_backward.register(Resample)
def _resample(layer: Resample, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    rows, columns = (
        np.equal.outer(picks, np.arange(size)).astype(np.float32)
        for picks, size in zip((layer.rows, layer.columns), operands[0].shape[2:], strict=True)
    )
    return [rows.T @ g @ columns]


@_backward.register(Curve)
def _curve(layer: Curve, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    step = _STEP * (np.abs(operands[0]).max() or 1)
    return [g * (layer.evaluate([operands[0] + step]) - y) / step]


@_backward.register(Product)
def _product(layer: Product, g: np.ndarray, operands: Arrays, y: np.ndarray) -> Arrays:
    a, b = operands
    repeated = tuple(axis for axis, size in enumerate(b.shape) if size == 1)
    return [g * b, (g * a).sum(axis=repeated, keepdims=True)]
