"""How much each layer loses against the float network."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.compiler.quantization.factors import rectified_operands
from kneron_mdl.compiler.quantization.statistics import Sample, float_runs, scattered
from kneron_mdl.dram_formats import factor
from kneron_mdl.dram_formats.fixed_point import POOR_SNR
from kneron_mdl.engines import open_engine
from kneron_mdl.graph import Graph, Value

MAX_DECIBELS = 99.0  # stands for no noise at all
POOR_VARYING_SNR = 6.0  # a correlation under 0.9 with the float model
_NOISE_SAMPLES = 4

AnySample = TypeVar("AnySample", bound=Sample)


@dataclass(frozen=True)
class LayerNoise:
    """Signal-to-noise ratios, in decibels. Each bit is worth 6; below about 10 little is left."""

    name: str
    kind: str
    output: str
    shape: tuple[int, ...]
    snr: float  # of the layer's result, with every layer before it quantised
    own_snr: float  # when the layer alone is quantised, its inputs included
    varying_snr: float | None = None  # of an output's part that differs from input to input


def to_fixed(x: np.ndarray, value: Value) -> np.ndarray:
    """Real values as the int8 that a value of a fixed-point graph stores."""
    return np.rint(x * factor(value)).clip(-128, 127).astype(np.int8)


def noise_samples(samples: Sequence[AnySample]) -> Sequence[AnySample]:
    """The few samples on which noise is measured."""
    return scattered(samples, _NOISE_SAMPLES)


def measure_noise(
    graph: Graph, fixed: Graph, samples: Sequence[Sample], progress: Progress | None = None
) -> list[LayerNoise]:
    """Compare a float graph with what `quantize_graph` made of it, layer by layer."""
    progress = progress or silent
    layers = [layer for layer in graph.layers if layer.outputs[0] in fixed.values]
    names = tuple(layer.outputs[0] for layer in layers)
    alone, sources = _detached(fixed, {*names, *graph.inputs})
    rectified = rectified_operands(graph).intersection(names)
    energies = np.zeros((len(names), 3))
    outputs: dict[str, list[np.ndarray]] = {name: [] for name in graph.outputs}
    with open_engine(replace(fixed, outputs=names)) as together, open_engine(alone) as apart:
        for number, exact in enumerate(float_runs(graph, samples)):
            progress("Measuring noise", number, len(samples))
            for name in rectified:
                exact[name] = np.maximum(exact[name], -128 / factor(fixed.values[name]))
            stored = {x: to_fixed(exact[x], fixed.values[x]) for x in {*fixed.inputs, *sources}}
            whole = together.run([stored[name] for name in fixed.inputs])
            own = dict(zip(alone.outputs, apart.run([stored[x] for x in sources]), strict=True))
            for row, name in enumerate(names):
                step = 1 / factor(fixed.values[name])
                real = whole[row] * step
                errors = (exact[name], real - exact[name], own[name] * step - exact[name])
                energies[row] += list(map(_energy, errors))
                if name in outputs:
                    outputs[name].append(np.stack([exact[name], real]))
            del stored, whole, own
    progress("Measuring noise", len(samples), len(samples))
    return [
        LayerNoise(
            layer.name,
            layer.kind,
            name,
            graph.values[name].shape,
            decibels(signal, whole),
            decibels(signal, own),
            signal_to_noise(*np.hstack(outputs[name]))[1] if name in outputs else None,
        )
        for layer, name, (signal, whole, own) in zip(layers, names, energies, strict=True)
    ]


def signal_to_noise(exact: np.ndarray, got: np.ndarray) -> tuple[float, float | None]:
    """For two batches: in all, and for what differs from input to input, if anything does."""
    error, varying = got - exact, None
    if np.ptp(exact, axis=0).any():
        varying = decibels(_energy(exact - exact.mean(0)), _energy(error - error.mean(0)))
    return decibels(_energy(exact), _energy(error)), varying


def _energy(x: np.ndarray) -> float:
    return float(np.einsum("i,i->", x.ravel(), x.ravel()))


def poor_result(snr: float, varying_snr: float | None) -> str | None:
    """For a warning: what is wrong with a result that has these ratios; None if nothing."""
    if snr < POOR_SNR:
        return f"keeps a signal-to-noise ratio of only {snr} dB"
    if varying_snr is not None and varying_snr < POOR_VARYING_SNR:
        return f"keeps a signal-to-noise ratio of only {varying_snr} dB in the part that varies"
    return None


def advice(layers: Sequence[LayerNoise]) -> str:
    """For a warning: where to look for the cause of a poor result."""
    worst = min(layers, key=lambda layer: layer.own_snr)
    return (
        f"layer {worst.name} loses most. Check that the calibration data is normalised as in "
        "training"
    )


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies, within plus and minus `MAX_DECIBELS`."""
    ratio = 10 * math.log10(max(signal, 1e-30) / noise) if noise else MAX_DECIBELS
    return round(min(max(ratio, -MAX_DECIBELS), MAX_DECIBELS), 1)


def varying_energy(batch: np.ndarray) -> float:
    """The energy of what differs from input to input; all of it, if the inputs show nothing."""
    varying = batch.var(axis=0, dtype=np.float64).sum() * len(batch) ** 2 / max(len(batch) - 1, 1)
    return float(varying or np.square(batch, dtype=np.float64).sum())


def _detached(fixed: Graph, known: set[str]) -> tuple[Graph, list[str]]:
    """The same layers, each reading inputs of the graph; and the value behind each input."""
    prefix = "\0"  # no file's name starts so
    layers = tuple(
        replace(layer, inputs=tuple(prefix + x if x in known else x for x in layer.inputs))
        for layer in fixed.layers
    )
    sources = {prefix + x: x for layer in fixed.layers for x in layer.inputs if x in known}
    values = {**fixed.values, **{name: fixed.values[x] for name, x in sources.items()}}
    outputs = tuple(layer.outputs[0] for layer in layers if layer.outputs[0] in known)
    return Graph(tuple(sources), outputs, layers, values), list(sources.values())
