"""Side-by-side timing and reporting for the benchmarks."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"


def best_times(
    jobs: Mapping[str, Callable[[], object]],
    rounds: int = 30,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each job's best time in seconds. The jobs take turns, so that noise hits them alike."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for name, job in jobs.items():
            start = clock()
            job()
            best[name] = min(best[name], clock() - start)
    return best


def report(what: str, measured: float, target: float, at_least: bool = False) -> bool:
    """Print one figure beside its target, and return whether it is met."""
    met = measured >= target if at_least else measured <= target
    bound = "at least" if at_least else "at most"
    print(f"{what}: {measured:.3g} (target: {bound} {target:g}) {'met' if met else 'MISSED'}")
    return met
