"""The fast engines against ONNX Runtime on the corpus models, with load time and memory.

KNERON_MDL_INSTRUCTION_SET=avx2 measures another build of the native kernels. ONNX Runtime still
uses the best instruction set that it finds. The two-core rates need an otherwise idle machine.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from _peer import open_peer
from _timing import CORPUS, best_times, report

import kneron_mdl as km
from kneron_mdl.engines import describe_engines, open_engine
from kneron_mdl.graph import Graph, multiply_accumulates

MODELS = {
    "MobileNetV2 (KL520)": ("kl520_mobilenet/models_520.nef", None),
    "RegNetX-400MF (KL720)": ("kl720_regnetx/models_720.nef", None),
    "kungbill (KL520)": ("kl520_kungbill/models_520.nef", None),
    "face detector (KL520)": ("kl520_ssd_fd_lm/models_520.nef", 32),
    "landmarks (KL520)": ("kl520_ssd_fd_lm/models_520.nef", 5),
    "face detector (KL720)": ("kl720_fdfr/models_720.nef", 3),
    "landmarks (KL720)": ("kl720_fdfr/models_720.nef", 5),
    "face recognition (KL720)": ("kl720_fdfr/models_720.nef", 10),
}
MOBILENET, REGNET = list(MODELS)[:2]
BURST = 10  # runs in a row, for rates

# A child's ru_maxrss would start at this process's size, so it reads its own high-water mark.
MEMORY_PROBE = """
import sys, numpy as np, kneron_mdl as km
with km.Session(sys.argv[1], engine=sys.argv[2]) as session:
    session.run(np.zeros(session.inputs[0].shape, np.float32))
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
Job = Callable[[], object]


def load(name: str) -> Graph:
    path, model_id = MODELS[name]
    return km.lift(km.load(CORPUS / path).model(model_id))


def inference(graph: Graph, engine: str, threads: int = 1) -> Job:
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-128, 128, graph.values[name].shape, np.int8) for name in graph.inputs]
    opened = open_engine(graph, engine, threads)
    return lambda: opened.run(inputs)


def warm_times(jobs: Mapping[str, Job], rounds: int) -> dict[str, float]:
    """Each job runs twice in its turn, so that all find their own data in the caches."""
    twice = {f"{name}{suffix}": job for name, job in jobs.items() for suffix in (" (cold)", "")}
    return best_times(twice, rounds)


def one_thread(name: str) -> dict[str, float]:
    graph = load(name)
    jobs = {
        "float": open_peer(graph, quantized=False),
        "int8": open_peer(graph, quantized=True),
        "native": inference(graph, "native"),
        "numpy": inference(graph, "numpy"),
    }
    times = warm_times(jobs, 30 if name in (MOBILENET, REGNET) else 8)
    others = {
        "load": lambda: load(name),
        "open native": lambda: open_engine(graph, "native"),
        "open numpy": lambda: open_engine(graph, "numpy"),
    }
    times |= best_times(others, 4)
    times["peer"] = min(times["float"], times["int8"])
    products = sum(multiply_accumulates(graph, layer) for layer in graph.layers)
    figures = " | ".join(f"{times[key] * 1e3:.2f}" for key in (*jobs, *others))
    ratios = f"{times['native'] / times['peer']:.2f} | {times['numpy'] / times['peer']:.1f}"
    print(f"| {name} | {products / 1e6:.0f} | {figures} | {ratios} |", flush=True)
    return times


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


def main() -> int:
    print(f"{describe_engines()}; one thread; milliseconds\n")
    titles = ["Model", "Million MACs", "ONNX Runtime float", "ONNX Runtime int8", "Native", "Numpy"]
    titles += ["Parse and lift", "Open native", "Open numpy", "Native ratio", "Numpy ratio"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    times = {name: one_thread(name) for name in MODELS}
    print()
    met = []
    for name in (MOBILENET, REGNET):
        for engine, target in (("native", 1.25), ("numpy", 6)):
            ratio = times[name][engine] / times[name]["peer"]
            met.append(report(f"{name}, {engine} time over ONNX Runtime's", ratio, target))
        for way, rate in two_cores(name).items():
            met.append(report(f"{name}, rate of two {way} over one", rate, 1.7, at_least=True))
    cost = times[MOBILENET]["load"] / times[MOBILENET]["numpy"]
    met.append(report(f"{MOBILENET}, load in numpy inferences", cost, 10))
    cost = max(times[name]["load"] for name in MODELS if "KL720" in name) / times[REGNET]["numpy"]
    met.append(report("slowest KL720 load, in numpy inferences of RegNetX", cost, 20))
    if Path("/proc/self/status").exists():
        for name in (MOBILENET, REGNET):
            for engine in ("native", "numpy"):
                met.append(report(f"{name}, MB for a {engine} run", megabytes(name, engine), 200))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
