"""Moves a 1x1 convolution's strides into the layers before it, which then skip the unread pixels.

A chip whose strides must be equal gets one along the rows alone in three layers: it computes every
row, repeats the columns, and leaves out rows and columns alike.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from kneron_mdl.graph import Conv, Graph, Layer, Resample


def with_early_strides(graph: Graph) -> tuple[Graph, list[int]]:
    """The graph with such strides moved, and each of its layers' places in the old one."""
    if not any(map(_skips_pixels, graph.layers)):
        return graph, list(range(len(graph.layers)))
    layers, values = dict(enumerate(graph.layers)), dict(graph.values)
    readers = Counter(name for layer in graph.layers for name in layer.inputs)
    readers.update(graph.outputs)
    # The places of the layers that may change, since only one other reads them.
    private = {layer.outputs[0]: i for i, layer in layers.items() if readers[layer.outputs[0]] == 1}

    for index, layer in enumerate(graph.layers):
        if not _skips_pixels(layer) or (name := layer.inputs[0]) not in private:
            continue
        resample = layers[private[name]]
        if not isinstance(resample, Resample):
            continue
        assert isinstance(layer, Conv)
        (down, across), (source,) = layer.strides, resample.inputs
        resample = replace(resample, rows=resample.rows[::down], columns=resample.columns[::across])
        layers[private[name]], layers[index] = resample, replace(layer, strides=(1, 1))
        values[name] = resample.infer([values[source]])

        maker = layers[private[source]] if source in private else None
        if type(maker) is Conv and (step := _row_step(resample, values[source].shape)):
            strides = maker.strides[0] * step, maker.strides[1]
            layers[private[source]] = replace(maker, outputs=(name,), strides=strides)
            del layers[private[name]]
    return replace(graph, layers=tuple(layers.values()), values=values), list(layers)


def _skips_pixels(layer: Layer) -> bool:
    if type(layer) is not Conv:
        return False
    return max(layer.strides) > 1 and layer.kernel == (1, 1) and not any(layer.pads)


def _row_step(layer: Resample, shape: tuple[int, ...]) -> int | None:
    """The distance between the rows that it takes, if it only takes whole rows, evenly."""
    step = max(int(layer.rows[1]), 1) if len(layer.rows) > 1 else shape[2]
    is_even = np.array_equal(layer.rows, np.arange(0, shape[2], step))
    return step if is_even and np.array_equal(layer.columns, np.arange(shape[3])) else None
