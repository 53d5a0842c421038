"""Outputs whose channels should not share the one scale that a NEF gives each output."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.compiler.quantization.statistics import Sample, float_runs, scattered
from kneron_mdl.graph import Concat, Graph

_UNEVEN = 10  # the smaller part would have under ten steps
_SAMPLES = 8


def uneven_concats(graph: Graph, samples: Sequence[Sample]) -> set[str]:
    """The outputs that join tensors of very different sizes, such as boxes and class scores.

    A Concat that is itself a part of such an output counts too.
    """
    concats = {x.outputs[0]: x.inputs for x in graph.layers if isinstance(x, Concat)}
    joined = set(graph.outputs).intersection(concats)
    for name in reversed(concats):
        joined.update(concats.keys() & concats[name] if name in joined else ())
    if not joined:
        return set()
    peaks = dict.fromkeys((part for name in joined for part in concats[name]), 0.0)
    for values in float_runs(graph, scattered(samples, _SAMPLES), peaks):
        peaks = {name: max(peak, np.abs(values[name]).max()) for name, peak in peaks.items()}
    uneven: set[str] = set()
    for name in filter(joined.__contains__, concats):
        sizes = [peaks[part] for part in concats[name] if peaks[part]] or [0]
        if max(sizes) > _UNEVEN * min(sizes) or uneven.intersection(concats[name]):
            uneven.add(name)
    return uneven
