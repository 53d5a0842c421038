"""Measuring a compiled model: each engine's speed and memory, and each layer's costs."""

import statistics
import time
import tracemalloc
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from kneron_mdl import dram_formats, npu_sim
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl._support.text import shape_text
from kneron_mdl.core.errors import UnsupportedError
from kneron_mdl.engines import available_engines
from kneron_mdl.graph import Conv, Graph, Layer, multiply_accumulates
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.parser import Model
from kneron_mdl.runtime.watching import Profile, Watching

FEWEST_RUNS = 3
MOST_PROFILES = 20


class EngineFigures(NamedTuple):
    engine: str
    runs: int
    open_seconds: float  # from the lifted graph, or for the reference engine from the model
    best_seconds: float
    median_seconds: float
    runs_per_second: float
    peak_bytes: int  # allocated while opening and running, beyond the model and its graph


class LayerFigures(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    multiply_accumulates: int
    read_bytes: int  # on the chip, between the NPU and DRAM
    written_bytes: int
    weight_bytes: int
    seconds: dict[str, float]  # the best time on each fast engine; 0 if fused into another layer


class Figures(NamedTuple):
    lift_seconds: float | None  # None if the model does not lift
    engines: list[EngineFigures]
    layers: list[LayerFigures]


def measure(
    model: Model,
    engines: Sequence[str] = (),
    threads: int | None = None,
    seconds: float = 1.0,
    progress: Progress = silent,
) -> Figures:
    """Run seeded noise for about `seconds` on each of `engines`; by default on all that serve."""
    start = time.perf_counter()
    graph = _lift(model, required=any(name != "reference" for name in engines))
    lift_seconds = time.perf_counter() - start if graph else None
    names = list(dict.fromkeys(engines)) or [*(available_engines() if graph else ()), "reference"]
    inputs = _noise(model)
    figures, profiles = [], {}
    for done, name in enumerate(names):
        progress("engines", done, len(names))
        start = time.perf_counter()
        with closing(Simulator(model, name, threads, lifted=graph)) as simulator:
            open_seconds = time.perf_counter() - start
            times = _run_times(simulator, inputs, seconds)
            if simulator.graph:
                rounds = min(len(times) // 4 + 1, MOST_PROFILES)
                profiles[name] = _best_layer_times(simulator, inputs, rounds)
        speed = min(times), statistics.median(times), len(times) / sum(times)
        peak = _peak_bytes(model, name, threads, graph, inputs)
        figures.append(EngineFigures(name, len(times), open_seconds, *speed, peak))
    progress("engines", len(names), len(names))
    return Figures(lift_seconds, figures, _layers(model, graph, profiles) if graph else [])


def _lift(model: Model, required: bool) -> Graph | None:
    try:
        return npu_sim.lift(model)
    except UnsupportedError as error:
        Simulator(model, "reference").close()  # has the better message for a model that cannot run
        if required:
            raise
        warn(f"{error}; so only the reference engine runs it, and no layers are shown")
        return None


def _noise(model: Model) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        rng.integers(-128, 128, tensor.shape).astype(dram_formats.stored_dtype(tensor))
        for tensor in model.inputs
    ]


def _run_times(simulator: Simulator, inputs: list[np.ndarray], seconds: float) -> list[float]:
    simulator.run(inputs)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < FEWEST_RUNS:
        simulator.run(inputs)
        times.append(time.perf_counter() - start)
    return times


def _best_layer_times(
    simulator: Simulator, inputs: list[np.ndarray], rounds: int
) -> dict[str, float]:
    best: dict[str, float] = {}
    for _ in range(rounds):
        profile = Profile()
        simulator.run(inputs, Watching([profile]))
        best.update((name, min(time, best.get(name, time))) for name, _, time in profile.layers)
    return best


def _peak_bytes(
    model: Model, engine: str, threads: int | None, graph: Graph | None, inputs: list[np.ndarray]
) -> int:
    """Measured on a simulator of its own, since tracing slows everything down."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        with closing(Simulator(model, engine, threads, lifted=graph)) as simulator:
            simulator.run(inputs)
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _layers(
    model: Model, graph: Graph, profiles: dict[str, dict[str, float]]
) -> list[LayerFigures]:
    traffic = npu_sim.dram_traffic(model)
    return [
        LayerFigures(
            layer.name,
            _kind(layer),
            graph.values[layer.outputs[0]].shape,
            multiply_accumulates(graph, layer),
            traffic[layer.name].read,
            traffic[layer.name].written,
            traffic[layer.name].weights,
            {engine: times.get(layer.name, 0.0) for engine, times in profiles.items()},
        )
        for layer in graph.layers
    ]


def _kind(layer: Layer) -> str:
    if not isinstance(layer, Conv):
        return layer.kind
    grouping = "" if layer.groups == 1 else " depthwise" if layer.is_depthwise else " grouped"
    return f"Conv {shape_text(layer.kernel)}{grouping}"
