"""A float graph to a fixed-point graph for a chip."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.quantization.factors import Factors, input_radix
from kneron_mdl.compiler.quantization.layers import LayerContext, quantize_layer
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.quantization.preparing import prepare
from kneron_mdl.compiler.quantization.statistics import Sample, Statistics, from_ranges, measure
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Graph, Layer, Value, build_graph, evaluate_layer

_ESTIMATE_INPUTS = 6


def quantize_graph(
    graph: Graph,
    samples: Iterable[Sample] | None = None,
    ranges: Mapping[str, tuple[Any, Any]] | None = None,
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
    options, progress = options or Quantization(), progress or silent
    own, target = graph.values, find_target(target)
    graph, repeats = prepare(graph, target)
    if samples is not None:
        listed = samples if isinstance(samples, Sequence) else list(samples)
        statistics = measure(graph, listed, options.tail_share, progress)
    elif ranges is not None:
        statistics = _completed(graph, from_ranges(graph, ranges), repeats, own)
    else:
        raise InputError("quantisation needs calibration samples or recorded ranges")
    radices = {x: input_radix(statistics[x]) if radix is None else radix for x in graph.inputs}
    factors = Factors(graph, statistics, radices, options, target.numbers)
    layers: list[Layer] = []
    for number, layer in enumerate(graph.layers):
        progress("Quantising", number, len(graph.layers))
        if finish := float_finish(layer):
            factors.finalize(layer)
            x, y = factors.signal(layer.inputs[0]), factors.signal(layer.outputs[0])
            context = LayerContext(x, y, target.numbers, options.bias_correction)
            layers += quantize_layer(layer, finish, context)
        else:
            layers.append(layer)
    progress("Quantising", len(graph.layers), len(graph.layers))
    made = (layer.outputs[0] for layer in graph.layers)
    known = {name: fixed_value(graph.values[name].shape, factors[name]) for name in made}
    inputs = {
        x: replace(graph.values[x], dtype="int8", scale=(1.0,), radix=(radices[x],))
        for x in radices
    }
    return build_graph(inputs, layers, graph.outputs, known)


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
