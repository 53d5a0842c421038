"""Statistics for the values of a graph, which rewrites go on adding to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.quantization.statistics import Sample, Statistics, from_ranges, measure
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Concat, Graph, Layer, Operator, Resample, Slice, evaluate_layer

Ranges = Mapping[str, tuple[Any, Any]]

_ESTIMATE_INPUTS = 6


class Calibrator:
    """Finds `statistics` from samples, or from the ranges recorded for the values of `source`."""

    def __init__(
        self, source: Graph, data: Sequence[Sample] | Ranges, tail_share: float, progress: Progress
    ) -> None:
        self.samples = None if isinstance(data, Mapping) else data
        if self.samples is not None and not len(self.samples):
            raise InputError("there are no calibration samples")
        self.statistics = from_ranges(source, data) if isinstance(data, Mapping) else {}
        self._source, self._tail_share, self._progress = source, tail_share, progress

    def complete(self, graph: Graph, repeats: Mapping[str, str] | None = None) -> None:
        """Add the values that are not known yet. `repeats` has the original of each copy.

        Samples are run only for what does not follow from known values, since ramps are slow.
        """
        statistics, repeats, missing = self.statistics, repeats or {}, []
        makers = {layer.outputs[0]: layer for layer in graph.layers}
        for name in (*graph.inputs, *makers):
            original, maker = repeats.get(name, name), makers.get(name)
            if original in statistics:
                statistics[name] = statistics[original]
            elif self.samples is None and (original in self._source.values or not maker):
                raise InputError(f"no range was recorded for {original!r}")
            elif maker and _moves_values(maker) and statistics.keys() >= set(maker.inputs):
                statistics[name] = _moved(maker, [statistics[x] for x in maker.inputs])
            elif maker and self.samples is None:
                statistics[name] = _estimated(graph, maker, statistics)
            else:
                missing.append(name)
        if missing and self.samples is not None:
            statistics |= measure(graph, self.samples, missing, self._tail_share, self._progress)


def _moves_values(layer: Layer) -> bool:
    return isinstance(layer, Concat | Slice | Resample | Operator)


def _moved(layer: Layer, operands: Sequence[Statistics]) -> Statistics:
    if isinstance(layer, Concat):
        return Statistics.joined(operands)
    if isinstance(layer, Slice):
        return operands[0].of_channels(np.arange(layer.start, layer.stop))
    return replace(operands[0], excerpt=None)  # its places are no longer those of other values


def _estimated(graph: Graph, layer: Layer, statistics: Mapping[str, Statistics]) -> Statistics:
    """A layer's range on inputs that are all lowest, all highest, or either at random."""
    random, operands = np.random.default_rng(0), []
    for name in layer.inputs:
        picks = random.random((_ESTIMATE_INPUTS, *graph.values[name].shape[1:])) < 0.5
        picks[0], picks[1] = False, True
        low, high = statistics[name].low[:, None, None], statistics[name].high[:, None, None]
        operands.append(np.where(picks, high, low).astype(np.float32))
    result = evaluate_layer(layer, operands).astype(np.float64)
    return Statistics.from_range(result.min(axis=(0, 2, 3)), result.max(axis=(0, 2, 3)))
