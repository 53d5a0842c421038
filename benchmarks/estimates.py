"""`estimate` against the vendor's published times, and its own speed.

Each chip's three rates are fitted here; the fit is printed for npu_sim/CHIP/timing.py.
"""

import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from _published import NETWORKS, PUBLISHED
from _timing import CORPUS, best_times, report
from scipy.optimize import least_squares

import kneron_mdl as km
from kneron_mdl import analysis, compiler
from kneron_mdl.compiler.targets import find_target
from kneron_mdl.npu_sim.estimate import total_traffic
from kneron_mdl.npu_sim.lifting import Traffic
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.npu_sim.timing import Timing, find_timing

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.compiler.targets.kl520 import vendor_listing

RATES = ("window_macs_per_cycle", "point_macs_per_cycle", "values_per_cycle")
MULTIPLIERS = {"KL520": 576, "KL720": 1024}  # the advertised 0.35 and 1.4 TOPS at their clocks
MOBILENET, REGNET = (
    CORPUS / "kl520_mobilenet/models_520.nef",
    CORPUS / "kl720_regnetx/models_720.nef",
)


def vendor_streams() -> dict[str, dict[str, km.Model]]:
    return {
        "KL520": {
            "MobileNetV2": km.load(MOBILENET).model(),
            "ResNet-50": vendor_listing.model(CORPUS),
        },
        "KL720": {"RegNetX-400MF": km.load(REGNET).model()},
    }


def compiled(name: str, chip: str) -> km.Model:
    graph = NETWORKS[name]()
    ranges = dict.fromkeys(graph.values, (-4.0, 4.0))
    fixed = compiler.quantize_graph(graph, ranges=ranges, target=chip)
    return km.load(find_target(chip).generate({1: fixed}).nef).model()


def work(model: km.Model) -> Traffic:
    return total_traffic(decode(model).steps)


def milliseconds(traffic: Traffic, timing: Timing) -> float:
    return 1000 * sum(timing.seconds(traffic))


def fitted(chip: str, streams: Mapping[str, Traffic], names: Iterable[str]) -> Timing:
    shipped = find_timing(chip)

    def timing(logarithms: np.ndarray) -> Timing:
        return replace(shipped, **dict(zip(RATES, np.exp(logarithms).tolist(), strict=True)))

    def errors(logarithms: np.ndarray) -> np.ndarray:
        trial = timing(logarithms)
        return np.log([milliseconds(streams[x], trial) / PUBLISHED[chip][x] for x in names])

    # No rate can exceed the chip's multipliers, of which a depthwise result takes nine.
    highest = np.log(MULTIPLIERS[chip] / np.array([1, 1, 9]))
    return timing(least_squares(errors, highest - 1, bounds=(-np.inf, highest), ftol=1e-4).x)


def accuracy(chip: str, vendor: dict[str, Traffic], ours: dict[str, Traffic]) -> bool:
    streams, published = ours | vendor, PUBLISHED[chip]
    best = fitted(chip, streams, list(streams))
    print(f"\n{chip}:", ", ".join(f"{rate}={getattr(best, rate):.3g}" for rate in RATES))
    met = []
    for name in published:
        left_out = fitted(chip, streams, [other for other in streams if other != name])
        for whose, traffic, limit in (("the vendor's", vendor, 0.15), ("our", ours, 0.25)):
            if name in traffic:
                shipped, unseen = (
                    milliseconds(traffic[name], each) for each in (find_timing(chip), left_out)
                )
                print(
                    f"{name}, {whose} stream: published {published[name]} ms, estimated "
                    f"{shipped:.4g}, left out of the fit {unseen:.4g}"
                )
                judged = shipped if traffic is vendor else unseen
                met.append(report("  error", abs(judged / published[name] - 1), limit))
    return all(met)


def speed(path: Path) -> bool:
    jobs = {
        "estimate": lambda: analysis.estimate(path),
        "inspect": lambda: analysis.describe(path, True),
    }
    times = best_times(jobs, rounds=5)
    what = f"{path.parent.name}: estimate over inspect --layers"
    return report(what, times["estimate"] / times["inspect"], 1.5)


if __name__ == "__main__":
    warnings.simplefilter("ignore", km.KneronWarning)  # YOLOv3 exceeds a KL520's memory
    results = [speed(MOBILENET), speed(REGNET)]
    for chip, models in vendor_streams().items():
        if chip in sys.argv[1:] or not sys.argv[1:]:
            theirs = {name: work(model) for name, model in models.items()}
            results.append(accuracy(chip, theirs, {x: work(compiled(x, chip)) for x in NETWORKS}))
    sys.exit(not all(results))
