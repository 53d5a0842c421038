"""A float graph to a fixed-point graph for a chip."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.quantization.curves.choosing import Approximation, approximate
from kneron_mdl.compiler.quantization.curves.walking import Knowledge
from kneron_mdl.compiler.quantization.factors import Factors, input_radix
from kneron_mdl.compiler.quantization.layers import LayerContext, quantize_layer
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.quantization.preparing import prepare, require_npu, with_copied_operands
from kneron_mdl.compiler.quantization.statistics import (
    Sample,
    Statistics,
    from_ranges,
    measure,
    survey,
)
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.calibration import evenly
from kneron_mdl.graph import Graph, Layer, Value, build_graph, evaluate_layer

Ranges = Mapping[str, tuple[Any, Any]]

_LEAST_FACTOR = 1e-25  # leaves float32 room for the products with weights
_ESTIMATE_INPUTS = 6
_SAMPLES_FOR_RAMPS = 8


@dataclass(frozen=True)
class Quantized:
    """A fixed-point graph, and the float one that has the same layers."""

    graph: Graph
    float_graph: Graph
    approximations: tuple[Approximation, ...]
    inputs: Mapping[str, Statistics]


def quantize_graph(
    graph: Graph,
    samples: Iterable[Sample] | None = None,
    ranges: Ranges | None = None,
    options: Quantization | None = None,
    radix: int | None = None,
    progress: Progress | None = None,
    *,
    target: str | Target = DEFAULT_TARGET,
) -> Graph:
    """The fixed-point form of a float graph that has no host operators, with the same names.

    Calibration comes from `samples`, each a list with an array for every input, or from `ranges`,
    the (min, max) of every value as numbers or per-channel arrays. `radix` is for the inputs.
    """
    if samples is not None and not isinstance(samples, Sequence):
        samples = list(samples)
    data = ranges if samples is None else samples
    if data is None:
        raise InputError("quantisation needs calibration samples or recorded ranges")
    options, target = options or Quantization(), find_target(target)
    return quantize(graph, target, data, options, radix, progress or silent).graph


def quantize(
    graph: Graph,
    target: Target,
    data: Sequence[Sample] | Ranges,
    options: Quantization,
    radix: int | None = None,
    progress: Progress = silent,
    free_edges: Collection[str] = (),
) -> Quantized:
    """`quantize_graph`, with what happened on the way.

    The inputs and outputs in `free_edges` get a factor for each channel, which no NEF can state.
    """
    require_npu(graph, target)
    source = _Source(graph, data, options, progress)
    known, approximations = Knowledge(target, {}), tuple[Approximation, ...]()
    if any(isinstance(layer, Curve | Product) for layer in graph.layers):
        known.statistics = source.known = source.survey(graph, graph.values)
        graph, approximations = approximate(
            graph, known, source.survey, source.samples, options.ramp_snr, progress
        )
    graph, repeats = prepare(graph, target, free_edges)
    statistics = source.measure(graph, repeats)
    radices = {
        name: input_radix(statistics[name]) if radix is None else radix
        for name in graph.inputs
        if name not in free_edges
    }
    factors = Factors(graph, statistics, radices, options, target.numbers, free_edges, repeats)
    if harmed := factors.harmed_operands():
        graph, more = with_copied_operands(graph, target, harmed)
        statistics |= {copy: statistics[name] for copy, name in more.items()}
        repeats |= more
        factors = Factors(graph, statistics, radices, options, target.numbers, free_edges, repeats)
    layers: list[Layer] = []
    for number, layer in enumerate(graph.layers):
        progress("Quantising", number, len(graph.layers))
        if finish := float_finish(layer):
            factors.finalize(layer)
            x, y = factors.signal(layer.inputs[0]), factors.signal(layer.outputs[0])
            _check_size(layer, y.factor)
            if layer.outputs[0] in known.dither:
                bias = 0 if finish.bias is None else finish.bias
                finish = replace(finish, bias=bias + known.dither[layer.outputs[0]] / y.factor)
            context = LayerContext(x, y, target.numbers, options.bias_correction)
            layers += quantize_layer(layer, finish, context)
        else:
            layers.append(layer)
    progress("Quantising", len(graph.layers), len(graph.layers))
    names = (*graph.inputs, *(layer.outputs[0] for layer in graph.layers))
    values = {name: fixed_value(graph.values[name].shape, factors[name]) for name in names}
    fixed = build_graph(
        {name: values[name] for name in graph.inputs}, layers, graph.outputs, values
    )
    return Quantized(fixed, graph, approximations, {x: statistics[x] for x in graph.inputs})


def _check_size(layer: Layer, factor: np.ndarray) -> None:
    if not factor.min() > _LEAST_FACTOR:
        raise InputError(
            f"layer {layer.name}: its result would need a range of {127 / factor.min():.3g}, "
            "which fixed point cannot hold; look for huge weights in or before it"
        )


class _Source:
    """Statistics from samples, or from recorded ranges. `known` ones are not found again."""

    def __init__(
        self,
        graph: Graph,
        data: Sequence[Sample] | Ranges,
        options: Quantization,
        progress: Progress,
    ) -> None:
        self.samples = None if isinstance(data, Mapping) else data
        if self.samples is not None and not len(self.samples):
            raise InputError("there are no calibration samples")
        self._ranges, self._own = data if isinstance(data, Mapping) else {}, graph.values
        self._tail_share, self._progress = options.tail_share, progress
        self.known: dict[str, Statistics] = {}

    def survey(self, graph: Graph, names: Container[str]) -> dict[str, Statistics]:
        if self.samples is None:
            return self.measure(graph, {})
        return survey(graph, self.samples, names, self._tail_share, self._progress)

    def measure(self, graph: Graph, repeats: Mapping[str, str]) -> dict[str, Statistics]:
        if self.samples is None:
            recorded = from_ranges(graph, self._ranges) | self.known
            return _completed(graph, recorded, repeats, self._own)
        # Ramps take long to run, and their ranges are known by now.
        some = evenly(self.samples, _SAMPLES_FOR_RAMPS) if self.known else self.samples
        statistics = measure(graph, some, self._tail_share, self._progress)
        for name, seen in statistics.items():
            if (original := repeats.get(name, name)) in self.known:
                statistics[name] = _merged(self.known[original], seen)
        return statistics


def _merged(known: Statistics, sampled: Statistics) -> Statistics:
    """The range of all samples, with what only a few of them have shown."""
    if known.count:
        return replace(known, covariance=sampled.covariance)
    return replace(sampled, low=known.low, high=known.high, tail=None)


def fixed_value(shape: tuple[int, ...], factor: np.ndarray) -> Value:
    """An int8 value with these factors, each as a scale from 1 to 2 and a radix."""
    distinct = factor[:1] if (factor == factor[0]).all() else factor
    halves, exponents = np.frexp(distinct.astype(np.float32))
    return Value(shape, "int8", tuple((2 * halves).tolist()), tuple((exponents - 1).tolist()))


def _completed(
    graph: Graph, recorded: dict[str, Statistics], repeats: Mapping[str, str], own: Container[str]
) -> dict[str, Statistics]:
    """Add the values that preparing has made, of which the caller cannot have a range."""
    statistics = dict(recorded)
    makers = {layer.outputs[0]: layer for layer in graph.layers}
    for name in (*graph.inputs, *makers):
        original = repeats.get(name, name)
        if original in statistics:
            statistics[name] = statistics[original]
        elif original in own:
            raise InputError(f"no range was recorded for {original!r}")
        else:
            statistics[name] = _estimated(graph, makers[name], statistics)
    return statistics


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
