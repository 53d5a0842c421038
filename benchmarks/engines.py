"""The fast engines against ONNX Runtime, on the corpus and on networks that we compile.

    python benchmarks/engines.py [NAME ...] [--cache FOLDER] [--only-networks]

Each x86 instruction set that the processor has is timed, while ONNX Runtime uses the best that it
finds. Every result is first compared with the reference engine's. The first run compiles the
networks, which takes some ten minutes and two checkpoints from Hugging Face; empty the cache after
a change to the compiler. The two-core rates need an otherwise idle machine.
"""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from _compiled import PICTURE_NETWORKS, compiled
from _kernels import print_kernels
from _peer import open_peer, open_source
from _timing import CORPUS, best_times, report
from start_up import MODELS

import kneron_mdl as km
from kneron_mdl.compiler.targets import TARGETS
from kneron_mdl.engines import Engine, open_engine
from kneron_mdl.graph import Graph, multiply_accumulates
from kneron_mdl.native.library import CHOICE_VARIABLE, instruction_sets
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.parser import Model

MOBILENET, REGNET = list(MODELS)[:2]
SECONDS_A_NETWORK = 1.5
BURST = 10  # runs in a row, for rates

# A child's ru_maxrss would start at this process's size, so it reads its own high-water mark.
MEMORY_PROBE = """
import sys, numpy as np, kneron_mdl as km
with km.Session(sys.argv[1], engine=sys.argv[2]) as session:
    session.run(np.zeros(session.inputs[0].shape, np.float32))
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
Job = Callable[[], object]


class Network(NamedTuple):
    name: str
    model: Model
    sources: tuple[Callable[..., Job], ...] = ()  # each opens a form of the source network
    is_composed: bool = False


def networks(cache: Path, wanted: list[str]) -> Iterator[Network]:
    def is_wanted(name: str) -> bool:
        return any(part in name for part in wanted or [""])

    for name in filter(is_wanted, MODELS):
        yield Network(name, corpus_model(name))
    for stem, network in PICTURE_NETWORKS.items():
        for target in TARGETS:
            if is_wanted(name := f"{stem} ({target})"):
                nef, files, is_composed = compiled(stem, target, cache)
                sources = tuple(partial(open_source, path, network.shape) for path in files)
                yield Network(name, km.load(nef).model(), sources, is_composed)


def corpus_model(name: str) -> Model:
    path, model_id = MODELS[name]
    return km.load(CORPUS / path).model(model_id)


def load(name: str) -> Graph:
    return km.lift(corpus_model(name))


def noise(graph: Graph) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.integers(-128, 128, graph.values[name].shape, np.int8) for name in graph.inputs]


def inference(graph: Graph, engine: str, threads: int = 1) -> Job:
    return partial(open_engine(graph, engine, threads).run, noise(graph))


def open_native(graph: Graph, instruction_set: str) -> Engine:
    with mock.patch.dict(os.environ, {CHOICE_VARIABLE: instruction_set}):
        return open_engine(graph, "native", threads=1)


def reference_outputs(model: Model, inputs: list[np.ndarray], cache: Path) -> list[np.ndarray]:
    """They are kept, since the reference engine takes up to a minute."""
    path = cache / f"reference_{zlib.crc32(model.weights, zlib.crc32(model.commands)):08x}.npz"
    if not path.exists():
        np.savez(path, *Simulator(model, "reference").run(inputs))
    with np.load(path) as stored:
        return list(stored.values())


def warm_times(jobs: Mapping[str, Job]) -> dict[str, float]:
    """Each job runs twice in its turn, so that all find their own data in the caches.

    The jobs use one thread, whose own clock leaves out the time that other programs take.
    """
    twice = {f"{name}{suffix}": job for name, job in jobs.items() for suffix in (" (cold)", "")}
    rounds = SECONDS_A_NETWORK / sum(best_times(twice, 1, time.thread_time).values())
    return best_times(twice, min(max(int(rounds), 3), 200), time.thread_time)


def quickest(jobs: list[Job]) -> Job:
    trial = best_times(dict(enumerate(jobs)), 3, time.thread_time)
    return jobs[min(trial, key=trial.get)]


def one_thread(network: Network, sets: list[str], cache: Path) -> dict[str, float]:
    """Print a network's row. The peer of composed curves is the source, and else the quickest."""
    graph = km.lift(network.model)
    inputs = noise(graph)
    expected = reference_outputs(network.model, inputs, cache)
    jobs: dict[str, Job] = {}
    for name in sets:
        engine = open_native(graph, name)
        if not all(map(np.array_equal, engine.run(inputs), expected)):
            sys.exit(f"{network.name}: {name} differs from the reference engine")
        jobs[name] = partial(engine.run, inputs)
    floats = [open_one() for open_one in network.sources]
    if not network.is_composed:
        floats.append(open_peer(graph, quantized=False))
        # The source has none of the layers that only the chip needs.
        from_source = [open_one(quantized=True) for open_one in network.sources[:1]]
        jobs["int8"] = quickest([open_peer(graph, quantized=True), *from_source])
    times = warm_times({**jobs, "float": quickest(floats)})
    times["peer"] = min(times["float"], times.get("int8", np.inf))
    products = sum(multiply_accumulates(graph, layer) for layer in graph.layers)
    cells = [network.name, f"{products / 1e6:.0f}"]
    cells += [f"{times[key] * 1e3:.3g}" if key in times else "" for key in ("float", "int8")]
    cells += [f"{times[name] * 1e3:.3g} ({times[name] / times['peer']:.2f})" for name in sets]
    print(f"| {' | '.join(cells)} |", flush=True)
    return times


def against_the_peer(
    times: Mapping[str, Mapping[str, float]], composed: set[str], sets: list[str]
) -> Iterator[bool]:
    def ratios(names: list[str], instruction_set: str) -> dict[str, float]:
        return {name: times[name][instruction_set] / times[name]["peer"] for name in names}

    def worst(what: str, found: dict[str, float], target: float) -> bool:
        name = max(found, key=found.get)
        return report(
            f"{what}, from {min(found.values()):.2f} to that of {name}", found[name], target
        )

    plain, best = [name for name in times if name not in composed], sets[0]
    targets = {"avx2": (1.4, 1.1), best: (0.9, 0.7)}
    for name in sets if plain else ():
        found = ratios(plain, name)
        mean = statistics.geometric_mean(found.values())
        if name in targets:
            yield worst(f"{name} over ONNX Runtime", found, targets[name][0])
            yield report(f"{name}, geometric mean", mean, targets[name][1])
        else:
            print(f"{name}: up to {max(found.values()):.2f}, geometric mean {mean:.2f}")
    if composed:
        yield worst("composed curves over the source", ratios(sorted(composed), best), 1.5)
    if newer := [name for name in times if name.endswith(("(KL730)", "(KL630)"))]:
        yield worst("KL730 and KL630 over ONNX Runtime", ratios(newer, best), 1.25)


def growth(cache: Path, target: str) -> bool:
    nefs = {size: compiled(f"tiny_yolo_{size}", target, cache).nef for size in ("320", "640")}
    times = warm_times({size: inference(km.lift(nef), "native") for size, nef in nefs.items()})
    return report(
        f"Tiny YOLOv3 ({target}) at 640x640 over 320x320", times["640"] / times["320"], 4.4
    )


def two_cores(name: str) -> dict[str, float]:
    """The rates of two threads and of two sessions, relative to one thread's.

    On a shared host a core's speed drifts, and one core is at its best far more often than two are
    at once. So this is the median ratio of neighbouring bursts, not a ratio of best times.
    """
    graph = load(name)
    one, other = inference(graph, "native"), inference(graph, "native")
    two = inference(graph, "native", threads=2)

    def burst(job: Job) -> None:
        for _ in range(BURST):
            job()

    with ThreadPoolExecutor(2) as pool:
        jobs = {
            "one": lambda: burst(one),
            "threads": lambda: burst(two),
            "sessions": lambda: list(pool.map(burst, (one, other))),
        }
        rounds = [best_times(jobs, 1) for _ in range(25)]
    return {
        "threads": statistics.median(times["one"] / times["threads"] for times in rounds),
        "sessions": statistics.median(2 * times["one"] / times["sessions"] for times in rounds),
    }


def megabytes(name: str, engine: str) -> float:
    command = [sys.executable, "-c", MEMORY_PROBE, str(CORPUS / MODELS[name][0]), engine]
    return int(subprocess.check_output(command)) * 1024 / 1e6


def numpy_engine_and_threads() -> Iterator[bool]:
    for name in (MOBILENET, REGNET):
        graph = load(name)
        jobs = {"numpy": inference(graph, "numpy"), "load": partial(load, name)}
        times = warm_times(
            jobs | {kind: open_peer(graph, kind == "int8") for kind in ("float", "int8")}
        )
        peer = min(times["float"], times["int8"])
        yield report(f"{name}, numpy over ONNX Runtime", times["numpy"] / peer, 6)
        most = 10 if name == MOBILENET else 20
        yield report(f"{name}, load in numpy inferences", times["load"] / times["numpy"], most)
        for way, rate in two_cores(name).items():
            yield report(f"{name}, rate of two {way} over one", rate, 1.7, at_least=True)
        for engine in ("native", "numpy") if Path("/proc/self/status").exists() else ():
            yield report(f"{name}, MB for a {engine} run", megabytes(name, engine), 200)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("names", nargs="*", help="only the networks with these in their names")
    parser.add_argument(
        "--cache", type=Path, default=Path(tempfile.gettempdir(), "kneron_mdl_nefs")
    )
    parser.add_argument("--only-networks", action="store_true")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", km.KneronWarning)
    logging.disable(logging.WARNING)  # the advice of ONNX Runtime's quantiser
    best, *others = instruction_sets()
    sets = [best, *(name for name in others if name in ("avx512", "avx2"))]

    titles = ["Network", "Million MACs", "ONNX Runtime float", "ONNX Runtime int8", *sets]
    print("One thread; milliseconds, and in brackets the ratio to ONNX Runtime's faster build\n")
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    times, composed = {}, set()
    for network in networks(arguments.cache, arguments.names):
        times[network.name] = one_thread(network, sets, arguments.cache)
        composed.update([network.name] * network.is_composed)
    print()
    met = list(against_the_peer(times, composed, sets))
    if not (arguments.names or arguments.only_networks):
        met += [growth(arguments.cache, target) for target in TARGETS]
        print()
        if "avx2" in sets:
            print_kernels([name for name in instruction_sets() if name != "portable"], open_native)
        met += numpy_engine_and_threads()
        # In a process of its own, since a child's memory is counted from its parent's.
        sys.stdout.flush()
        met.append(not subprocess.call([sys.executable, Path(__file__).with_name("start_up.py")]))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
