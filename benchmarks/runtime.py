"""What a session adds to its engine, a pipeline's rate, the cache, and memory under load."""

import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from _timing import CORPUS, best_times, report

import kneron_mdl as km
from kneron_mdl import dram_formats, npu_sim
from kneron_mdl.engines import open_engine
from kneron_mdl.runtime import Pipeline

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.runtime import networks, stress

MOBILENET = CORPUS / "kl520_mobilenet" / "models_520.nef"
PICTURE = networks.samples(1, (1, 3, 224, 224))


def session_overhead() -> bool:
    """Each round has a new pair, since where their buffers lie shifts a time by some percent."""
    model = km.load(MOBILENET).model()
    graph, q = npu_sim.lift(model), dram_formats.quantize(PICTURE, model.inputs[0])
    ratios, inside = [], []
    for _ in range(5):
        engine = open_engine(graph, threads=1)
        with km.Session(model, threads=1) as session:
            jobs = {"engine": partial(engine.run, [q]), "session": partial(session.run, PICTURE)}
            times = best_times(jobs, rounds=40)
            ratios.append(times["session"] / times["engine"])
            for _ in range(40):
                session.run(PICTURE)
                inside.append(session.last_timing.total / session.last_timing.device)
    print(f"MobileNetV2 on the {engine.name} engine, one thread: {times['engine'] * 1e3:.2f} ms")
    print(f"Session.run's own clock, % outside the engine: {100 * (np.median(inside) - 1):.2f}")
    return report("Session.run, % added to the engine", 100 * (np.median(ratios) - 1), 8)


def pipeline_rate() -> bool:
    first, second = (km.Session(MOBILENET, threads=1) for _ in range(2))
    stages = [first.run, lambda _: second.run(PICTURE)]
    items = [PICTURE] * 60
    with Pipeline(stages) as pipeline:
        jobs = {
            "first": lambda: [stages[0](item) for item in items],
            "second": lambda: [stages[1](item) for item in items],
            "pipeline": lambda: [outcome.result() for outcome in pipeline.map(items)],
        }
        times = best_times(jobs, rounds=5)
    share = 100 * max(times["first"], times["second"]) / times["pipeline"]
    return report("two equal stages, % of the slower one's rate", share, 85, at_least=True)


def split_network() -> onnx.ModelProto:
    """Eight 3x3 convolutions on 96x96 pixels, with a Tanh for the host in the middle."""
    net = networks.Net((1, 3, 96, 96))
    x, channels = "x", 3
    for number, width in enumerate([16, 32, 32, 64, 64, 96, 128, 128]):
        x = net.conv(f"conv{number}", x, channels, width)
        x, channels = net.node("Tanh" if number == 5 else "Relu", f"active{number}", x), width
        if number % 2:
            x = net.node("MaxPool", f"pool{number}", x, kernel_shape=[2, 2], strides=[2, 2])
    return net.model(x)


def cache_speed() -> bool:
    samples = networks.samples(32, (1, 3, 96, 96))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(split_network(), path := Path(folder) / "model.onnx")
        jobs = {
            "compile": lambda: km.Session(path, calibration=samples).close(),
            "hit": lambda: km.Session(path, calibration=samples, cache_dir=folder).close(),
        }
        times = best_times(jobs, rounds=5)
    print(f"compiling: {times['compile'] * 1e3:.0f} ms; a cache hit: {times['hit'] * 1e3:.1f} ms")
    return report("compiling / cache hit", times["compile"] / times["hit"], 10, at_least=True)


def memory_under_load() -> bool:
    source, held = networks.compiled(), []
    began = time.perf_counter()
    tracemalloc.start()
    tally = stress.run(source, 10_000, lambda: held.append(tracemalloc.get_traced_memory()[0]))
    tracemalloc.stop()
    print(
        f"8 threads, {time.perf_counter() - began:.0f} s: {tally.correct} correct, "
        f"{tally.cancelled} cancelled, {tally.late} late"
    )
    sound = report("results wrong or lost", tally.wrong + 10_000 - tally.ended, 0)
    growth = (min(held[-3:]) - min(held[:3])) / 1024
    return report("memory gained from the first runs to the last, KiB", growth, 256) and sound


if __name__ == "__main__":
    parts = [session_overhead, pipeline_rate, cache_speed, memory_under_load]
    chosen = [part for part in parts if part.__name__ in sys.argv[1:]] or parts
    sys.exit(0 if all([part() for part in chosen]) else 1)  # noqa: C419
