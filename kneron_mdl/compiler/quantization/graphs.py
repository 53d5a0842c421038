"""A float graph to a fixed-point graph for a chip."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.quantization.calibrating import Calibrator, Ranges
from kneron_mdl.compiler.quantization.curves.choosing import Approximation, approximate
from kneron_mdl.compiler.quantization.curves.walking import Knowledge
from kneron_mdl.compiler.quantization.factors import Factors, input_radix
from kneron_mdl.compiler.quantization.layers import LayerContext, quantize_layer
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.compiler.quantization.preparing import prepare, require_npu, with_copied_operands
from kneron_mdl.compiler.quantization.statistics import Sample
from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets import DEFAULT_TARGET, Target, find_target
from kneron_mdl.core.errors import InputError
from kneron_mdl.graph import Graph, Layer, Value, build_graph

_LEAST_FACTOR = 1e-25  # leaves float32 room for the products with weights


@dataclass(frozen=True)
class Quantized:
    """A fixed-point graph, and the float one that has the same layers."""

    graph: Graph
    float_graph: Graph
    approximations: tuple[Approximation, ...]

    def limits(self) -> dict[str, np.ndarray]:
        """The upper limit of each value that has one, which fixed point merges into saturation."""
        finishes = {layer.outputs[0]: float_finish(layer) for layer in self.float_graph.layers}
        return {name: x.high for name, x in finishes.items() if x and x.high is not None}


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
    calibrator = Calibrator(graph, data, options.tail_share, progress)
    statistics, approximations = calibrator.statistics, tuple[Approximation, ...]()
    known = Knowledge(target, statistics)
    if any(isinstance(layer, Curve | Product) for layer in graph.layers):
        graph, approximations = approximate(graph, known, calibrator, options.ramp_snr, progress)
    graph, repeats = prepare(graph, target, free_edges)
    calibrator.complete(graph, repeats)
    radices = {
        name: input_radix(statistics[name]) if radix is None else radix
        for name in graph.inputs
        if name not in free_edges
    }
    factors = Factors(graph, statistics, radices, options, target.numbers, free_edges, repeats)
    if harmed := factors.harmed_operands():
        graph, more = with_copied_operands(graph, target, harmed)
        calibrator.complete(graph, more)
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
    return Quantized(fixed, graph, approximations)


def _check_size(layer: Layer, factor: np.ndarray) -> None:
    if not factor.min() > _LEAST_FACTOR:
        raise InputError(
            f"layer {layer.name}: its result would need a range of {127 / factor.min():.3g}, "
            "which fixed point cannot hold; look for huge weights in or before it"
        )


def fixed_value(shape: tuple[int, ...], factor: np.ndarray) -> Value:
    """An int8 value with these factors, each as a scale from 1 to 2 and a radix."""
    distinct = factor[:1] if (factor == factor[0]).all() else factor
    halves, exponents = np.frexp(distinct.astype(np.float32))
    return Value(shape, "int8", tuple((2 * halves).tolist()), tuple((exponents - 1).tolist()))
