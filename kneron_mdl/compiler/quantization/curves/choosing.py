"""Chooses the number of ramps for each curve of a graph, by its effect on the outputs."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kneron_mdl._support.progress import Progress
from kneron_mdl.compiler.float_layers import Curve
from kneron_mdl.compiler.fusion import fused
from kneron_mdl.compiler.quantization.calibrating import Calibrator
from kneron_mdl.compiler.quantization.curves.dithering import DitheringWalk
from kneron_mdl.compiler.quantization.curves.fitting import RAMP_COUNTS, Polyline
from kneron_mdl.compiler.quantization.curves.products import SquaresProfile, SquaringWalk
from kneron_mdl.compiler.quantization.curves.profiles import Profile
from kneron_mdl.compiler.quantization.curves.ramps import RampWalk
from kneron_mdl.compiler.quantization.curves.walking import Knowledge
from kneron_mdl.compiler.quantization.gradients import gradients
from kneron_mdl.compiler.quantization.margins import likely_ends
from kneron_mdl.compiler.quantization.noise import decibels, varying_energy
from kneron_mdl.compiler.quantization.statistics import Sample, Statistics, float_runs, scattered
from kneron_mdl.compiler.rewrites import EXACT_REWRITES, Fitting
from kneron_mdl.graph import Conv, Graph, Layer

# The constants were chosen with the networks of benchmarks/zoo.py.
# Samples differ a thousandfold in how sensitive they are, so as many are taken as time allows.
_GRADIENT_SAMPLES, _GRADIENT_VALUES = (8, 32), 1.5e8
_VALUES_OF_A_STEP = 15_000  # that take as long as a layer's calls do
# Decibels. In between, ramps may add a tenth of the noise of rounding. Tuned on the selfie network.
_USUAL_SNR, _SHARE_OF_ROUNDING = (23, 36), 0.1
# A curve may matter for other inputs than the samples. So this much of its own noise, divided by
# the number of curves, is taken to reach the outputs in any case.
_UNSEEN_EFFECT = 0.3
_NEGLIGIBLE = 1 / 4  # of a curve's even share of the budget; more ramps are then not tried
_NEAR_LEAST = 1.25  # times the least noise that ramps can reach; the last ones would buy nothing
_USUAL_STEPS = 110  # from 0 to a channel's peak, once it has its margin
_SHARE_OF_A_CHANNEL = 1 / 16  # of the noise budget, for its rounding; tuned on YOLOX-nano


@dataclass(frozen=True)
class Approximation:
    """A curve or a product that the chip builds from ramps. Ratios leave out all rounding."""

    name: str
    kind: str  # such as "SiLU" or "product"
    ramps: int  # for each channel
    snr: float  # of its own result, in decibels
    output_snr: float  # predicted for the model's outputs, if this alone were approximated
    multiply_accumulates: int  # that it adds to the network


def approximate(
    graph: Graph,
    known: Knowledge,
    calibrator: Calibrator,
    wanted_snr: float | None,
    progress: Progress,
) -> tuple[Graph, tuple[Approximation, ...]]:
    """The graph with the fewest ramps that keep the outputs at `wanted_snr` before rounding.

    `known` gains the statistics of the new values. Without samples, an error is taken to reach the
    outputs at the strength that it has.
    """
    calibrator.complete(graph)
    squaring = SquaringWalk(graph, known)
    graph = squaring.run()
    calibrator.complete(graph)
    curves = {layer.outputs[0]: layer for layer in graph.layers if isinstance(layer, Curve)}
    profiles: dict[str, Profile] = {}
    for name, curve in curves.items():
        seen = known.statistics[curve.inputs[0]]
        if name in squaring.origins:
            profiles[name] = SquaresProfile(curve, seen, squaring.ends[name])
        else:
            profiles[name] = Profile(curve, seen, likely_ends(seen))
    if calibrator.samples is not None:
        size = sum(math.prod(value.shape) + _VALUES_OF_A_STEP for value in graph.values.values())
        count = int(np.clip(_GRADIENT_VALUES / size, *_GRADIENT_SAMPLES))
        _observe(graph, known, profiles, scattered(calibrator.samples, count), progress)
    if wanted_snr is None:
        rounding = sum(noise.sum() for noise in known.noises.values()) or 1
        wanted_snr = float(np.clip(decibels(1, _SHARE_OF_ROUNDING * rounding), *_USUAL_SNR))
    budget = 10 ** (-wanted_snr / 10)
    seconds = [squaring.seconds_for_a_ramp(name) for name in curves]
    lines, known.noise_per_second = _fit(profiles, seconds, budget, progress)
    fits = {name: profiles[name].for_layer(line) for name, line in lines.items()}
    graph = RampWalk(graph, known, fits, squaring.origins).run()
    graph = DitheringWalk(graph, known, budget * _SHARE_OF_A_CHANNEL).run()
    parts: dict[Layer, list[str]] = defaultdict(list)
    for name, curve in curves.items():
        parts[squaring.origins.get(name, curve)].append(name)

    def account(layer: Layer, names: list[str]) -> Approximation:
        errors = [(profiles[x], lines[x](profiles[x].x) - profiles[x].y) for x in names]
        own = sum(profile.own_energy(error) for profile, error in errors) * len(layer.inputs)
        variance = np.square(known.statistics[layer.outputs[0]].deviation).sum()
        charged = {*names, *layer.outputs}
        return Approximation(
            name=layer.name,
            kind=layer.label if isinstance(layer, Curve) else "product",
            ramps=max(lines[x].segments for x in names) * len(layer.inputs),
            snr=decibels(variance, own),
            output_snr=decibels(1, sum(profile.noise(error) for profile, error in errors)),
            multiply_accumulates=sum(known.added_cost[name] for name in charged),
        )

    graph = fused(Fitting(graph, known.target, EXACT_REWRITES).run(), known.target)
    return graph, tuple(account(*part) for part in parts.items())


def _observe(
    graph: Graph,
    known: Knowledge,
    profiles: Mapping[str, Profile],
    samples: Sequence[Sample],
    progress: Progress,
) -> None:
    """Backpropagate random signs, scaled so that each output's variation counts the same."""
    outputs = list(dict.fromkeys(graph.outputs))
    runs = [[run[name] for name in outputs] for run in float_runs(graph, samples, outputs)]
    energies = [varying_energy(np.concatenate(own)) / len(runs) for own in zip(*runs, strict=True)]
    scales = [1 / math.sqrt(energy * len(outputs)) if energy else 0 for energy in energies]
    sources = {layer.outputs[0]: layer.inputs[0] for layer in graph.layers}
    rounded = {x.outputs[0] for x in graph.layers if isinstance(x, Conv | Curve)}
    random, signs = np.random.default_rng(0), np.array([-1, 1], np.float32)
    for number, values in enumerate(float_runs(graph, samples)):
        progress("Weighing curves", number, len(samples))
        seeds = {
            name: random.choice(signs, values[name].shape) * np.float32(scale)
            for name, scale in zip(outputs, scales, strict=True)
        }
        for name, gradient in gradients(graph, values, seeds):
            if name in profiles:
                profiles[name].observe(values[sources[name]], gradient)
            if name in rounded:
                noise = _rounding_noise(values[name], gradient, known.statistics[name])
                known.noises[name] = known.rounding_noise(name) + noise / len(samples)
    progress("Weighing curves", len(samples), len(samples))


def _rounding_noise(x: np.ndarray, gradient: np.ndarray, seen: Statistics) -> np.ndarray:
    """For each channel. On even parts of a picture, errors are alike and add up."""
    step = (np.maximum(seen.peak, 1e-20) / _USUAL_STEPS).astype(np.float32)
    steps = x.reshape(len(step), -1) / step[:, None]
    steps -= np.rint(steps)
    return np.square(np.einsum("cp,cp->c", steps, gradient.reshape(steps.shape)) * step)


def _fit(
    profiles: Mapping[str, Profile], seconds: Sequence[float], budget: float, progress: Progress
) -> tuple[dict[str, Polyline], float]:
    """For each curve the polyline that it gets when all share the noise `budget` at least cost.

    `seconds` are those of one ramp. Also returns the noise that the last second has saved.
    """
    noises = np.full((len(profiles), len(RAMP_COUNTS)), np.inf)
    candidates: list[list[Polyline]] = []
    for row, profile in enumerate(profiles.values()):
        progress("Fitting ramps", row, len(profiles))
        fitter = profile.fitter()
        candidates.append([])
        for column, count in enumerate(RAMP_COUNTS):
            line = fitter.fit(count)
            candidates[row].append(line)
            error = line(profile.x) - profile.y
            unseen = _UNSEEN_EFFECT * profile.own_noise(error) / len(profiles)
            noises[row, column] = max(profile.noise(error), unseen)
            if noises[row, column] < _NEGLIGIBLE * budget / len(profiles):
                break
    progress("Fitting ramps", len(profiles), len(profiles))
    choices, rate = _cheapest(noises, np.outer(seconds, RAMP_COUNTS), budget)
    return {
        name: profile.fitter().refined(lines[choice])
        for (name, profile), lines, choice in zip(
            profiles.items(), candidates, choices, strict=True
        )
    }, rate


def _cheapest(noises: np.ndarray, costs: np.ndarray, budget: float) -> tuple[np.ndarray, float]:
    """One column for each row. Takes the step that saves most for its cost, until all is within."""
    rows, choices = np.arange(len(noises)), np.zeros(len(noises), int)
    budget = max(budget, _NEAR_LEAST * noises.min(axis=1).sum())
    rate = math.inf
    while noises[rows, choices].sum() > budget:
        extra = costs - costs[rows, choices, None]
        savings = np.where(extra > 0, noises[rows, choices, None] - noises, -np.inf)
        rates = savings / extra.clip(1e-30)
        row, column = np.unravel_index(rates.argmax(), rates.shape)
        choices[row], rate = column, float(rates.max())
    return choices, rate
