"""The code generator beside the vendor's compiler, and what each preference trades.

Each real KL520 model is lifted and compiled again; the reference engine then runs both files.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from _timing import CORPUS, best_times, report

from kneron_mdl import npu_sim, parser
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.graph import Graph
from kneron_mdl.npu_sim.lint import lint
from kneron_mdl.npu_sim.simulator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.compiler.targets.kl520 import checks, networks, vendor_listing

LIMIT = 1.1


def beside_vendor(name: str, ours: codegen.ModelReport, commands: bytes, work: int) -> bool:
    """The vendor's traffic leaves out the weights that it replays from the chip's queue."""
    read, written, fetched = vendor_listing.traffic(commands)
    traffic = read + written + fetched
    print(f"\n{name}, ours / vendor's bytes:")
    print(f"  tensors moved {ours.read_bytes + ours.written_bytes} / {read + written}")
    print(f"  all traffic {ours.traffic_bytes} / {traffic}; work buffer {ours.work_bytes} / {work}")
    return all(
        [
            report("  DRAM traffic, times the vendor's", ours.traffic_bytes / traffic, LIMIT),
            report("  work buffer, times the vendor's", ours.work_bytes / work, LIMIT),
        ]
    )


def recompile(name: str, theirs: parser.Model) -> bool:
    ours, sizes = checks.compile_graph(npu_sim.lift(theirs))
    picture = [np.random.default_rng(0).integers(-128, 128, theirs.inputs[0].shape, np.int8)]
    mine, other = (Simulator(model, "reference").run(picture) for model in (ours, theirs))
    different = sum(int((a != b).sum()) for a, b in zip(mine, other, strict=True))
    label = f"{name} model {theirs.id}"
    return all(
        [
            beside_vendor(label, sizes, bytes(theirs.commands), theirs.segments["work"].size),
            report("  outputs that differ", different, 0),
            report("  linter findings", len(lint(ours)), 0),
        ]
    )


def preferences(name: str, graph: Graph) -> None:
    jobs = {each: partial(codegen.generate, {1: graph}, each) for each in codegen.PREFERENCES}
    print(f"\n{name}:")
    for preference, seconds in best_times(jobs, rounds=3).items():
        sizes = jobs[preference]().reports[0]
        print(
            f"  {preference:13} traffic {sizes.traffic_bytes:9}, "
            f"work buffer {sizes.work_bytes:8}, generated in {seconds:.2f} s"
        )


def main() -> bool:
    warnings.filterwarnings("ignore", ".*default memory map")
    resnet50 = networks.resnet((3, 4, 6, 3), bottleneck=True, classes=2)
    graphs = {
        "ResNet-18": networks.resnet((2, 2, 2, 2), bottleneck=False),
        "ResNet-50": resnet50,
        "Tiny YOLOv3": networks.tiny_yolo(),
    }
    met = []
    if CORPUS.is_dir():
        for path in sorted(CORPUS.glob("kl520_*/*.nef")):
            met += [recompile(path.parent.name, model) for model in parser.load(path).models]
        sizes, listing = checks.compile_graph(resnet50)[1], vendor_listing.stream(CORPUS)
        met.append(beside_vendor("ResNet-50 shape", sizes, listing, vendor_listing.WORK_BYTES))
        mobilenet = parser.load(CORPUS / "kl520_mobilenet" / "models_520.nef").models[0]
        graphs["MobileNetV2"] = npu_sim.lift(mobilenet)
    else:
        print("The vendor's files are absent, so there is no comparison with them.")
    for name, graph in graphs.items():
        preferences(name, graph)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
