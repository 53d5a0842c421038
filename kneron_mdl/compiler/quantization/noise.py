"""How much each layer loses against the float network."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.quantization.factors import rectified_operands
from kneron_mdl.compiler.quantization.statistics import Sample, float_runs
from kneron_mdl.compiler.targets.kl520.knots import knot_number
from kneron_mdl.core import kl520_knots
from kneron_mdl.dram_formats import factor
from kneron_mdl.engines import open_engine
from kneron_mdl.graph import Graph, Layer, Operator, Value, split_at_operators

MAX_DECIBELS = 99.0  # stands for no noise at all


@dataclass(frozen=True)
class LayerNoise:
    """Signal-to-noise ratios, in decibels. Each bit is worth 6; below about 10 little is left."""

    name: str
    kind: str
    output: str
    shape: tuple[int, ...]
    snr: float  # of the layer's result, with every layer before it quantised
    own_snr: float  # when the layer alone is quantised, its inputs included


class FixedRunner:
    """Runs a fixed-point graph with its upsampling knots, and gives every value."""

    def __init__(self, graph: Graph, stack: ExitStack) -> None:
        self.graph = graph
        segments, self._knots = split_at_operators(graph)
        self._segments = [(part, open_engine(part) if part.layers else None) for part in segments]
        for _, engine in self._segments:
            if engine:
                stack.callback(engine.close)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = dict(inputs)
        for (part, engine), knot in zip(self._segments, [*self._knots, None], strict=True):
            if engine:
                arrays.update(engine.run_all([arrays[name] for name in part.inputs]))
            if knot:
                x, shape = arrays[knot.inputs[0]], self.graph.values[knot.outputs[0]].shape
                number = knot_number(knot, (1, *x.shape[1:]), shape)
                rows, columns = kl520_knots.sources(number, x.shape[1:], shape[1:])
                x = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)])  # a source of -1 is a zero
                arrays[knot.outputs[0]] = x[:, :, rows].take(columns[: shape[3]], axis=3)
        return arrays


def to_fixed(x: np.ndarray, value: Value) -> np.ndarray:
    return np.rint(x * factor(value)).clip(-128, 127).astype(np.int8)


def measure_noise(
    graph: Graph, fixed: Graph, samples: Sequence[Sample], progress: Progress | None = None
) -> list[LayerNoise]:
    """Compare a float graph with what `quantize_graph` made of it, layer by layer."""
    progress = progress or silent
    layers = [layer for layer in graph.layers if layer.outputs[0] in fixed.values]
    names = [layer.outputs[0] for layer in layers]
    alone, sources = _detached(fixed, {*names, *graph.inputs})
    rectified = rectified_operands(graph)
    energies = np.zeros((len(names), 3))
    with ExitStack() as stack:
        run_whole, run_alone = FixedRunner(fixed, stack), FixedRunner(alone, stack)
        for number, exact in enumerate(float_runs(graph, samples)):
            progress("Measuring noise", number, len(samples))
            for name in rectified:
                exact[name] = np.maximum(exact[name], -128 / factor(fixed.values[name]))
            stored = {x: to_fixed(exact[x], fixed.values[x]) for x in sources.values()}
            whole = run_whole({name: stored[name] for name in fixed.inputs if name in stored})
            own = run_alone({name: stored[source] for name, source in sources.items()})
            for row, name in enumerate(names):
                step = 1 / factor(fixed.values[name])
                errors = (
                    exact[name],
                    whole[name] * step - exact[name],
                    own[name] * step - exact[name],
                )
                energies[row] += [np.einsum("i,i->", e.ravel(), e.ravel()) for e in errors]
    progress("Measuring noise", len(samples), len(samples))
    return [
        LayerNoise(layer.name, _kind(layer), name, graph.values[name].shape, *_decibels(*energy))
        for layer, name, energy in zip(layers, names, energies, strict=True)
    ]


def _kind(layer: Layer) -> str:
    return layer.op_type if isinstance(layer, Operator) else type(layer).__name__


def _decibels(signal: float, *noises: float) -> list[float]:
    ratios = (10 * math.log10(max(signal, 1e-30) / n) if n else MAX_DECIBELS for n in noises)
    return [round(min(max(ratio, -MAX_DECIBELS), MAX_DECIBELS), 1) for ratio in ratios]


def _detached(fixed: Graph, known: set[str]) -> tuple[Graph, dict[str, str]]:
    """The same layers, each reading inputs of the graph; and the value behind each input."""
    prefix = "\0"  # no file's name starts so
    layers = tuple(
        replace(layer, inputs=tuple(prefix + x if x in known else x for x in layer.inputs))
        for layer in fixed.layers
    )
    sources = {prefix + x: x for layer in fixed.layers for x in layer.inputs if x in known}
    values = {**fixed.values, **{name: fixed.values[x] for name, x in sources.items()}}
    outputs = tuple(layer.outputs[0] for layer in layers if layer.outputs[0] in known)
    return Graph(tuple(sources), outputs, layers, values), sources
