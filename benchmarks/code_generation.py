"""The code generators beside the vendor's compiler, and what each preference trades.

Each real model is lifted and compiled again; the reference engine then runs both files. Last, a
network with the layers of YOLOv5s is compiled for the KL720 in a process of its own.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from _measuring import compile_apart
from _timing import CORPUS, best_times, report

from kneron_mdl import dram_formats, npu_sim, parser
from kneron_mdl.compiler.targets import PREFERENCES, find_target
from kneron_mdl.compiler.targets.emitting import ModelReport, model_space
from kneron_mdl.core.chips import KL720
from kneron_mdl.graph import Graph
from kneron_mdl.npu_sim.estimate import estimate_model
from kneron_mdl.npu_sim.lint import lint
from kneron_mdl.npu_sim.simulator import Simulator

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.compiler.targets.kl520 import checks, networks, vendor_listing
from tests.compiler.targets.kl720 import checks as kl720_checks
from tests.compiler.targets.kl720 import networks as kl720_networks

LIMIT = 1.1
TRAFFIC = {"KL520": vendor_listing.traffic, "KL720": kl720_checks.traffic}
BUILDERS = {"KL520": networks.Network, "KL720": kl720_networks.Network}


def beside_vendor(name: str, ours: ModelReport, theirs: tuple[int, ...], work: int) -> bool:
    """The vendor's traffic leaves out replayed weights, and counts compressed ones as stored."""
    read, written, fetched = theirs
    traffic = read + written + fetched
    print(f"\n{name}, ours / vendor's bytes:")
    print(f"  tensors moved {ours.read_bytes + ours.written_bytes} / {read + written}")
    print(f"  all traffic {ours.traffic_bytes} / {traffic}; work buffer {ours.work_bytes} / {work}")
    return all(
        [
            report("  DRAM traffic, times the vendor's", ours.traffic_bytes / traffic, LIMIT),
            report("  work buffer, times the vendor's", ours.work_bytes / max(work, 1), LIMIT),
        ]
    )


def recompile(name: str, theirs: parser.Model) -> bool:
    compiled = find_target(theirs.target).generate({1: npu_sim.lift(theirs)})
    ours, traffic = parser.load(compiled.nef).model(1), TRAFFIC[theirs.target](theirs.commands)
    picture = [np.random.default_rng(0).integers(-128, 128, theirs.inputs[0].shape, np.int8)]
    mine, other = (Simulator(model, "reference").run(picture) for model in (ours, theirs))
    different = sum(int((a != b).sum()) for a, b in zip(mine, other, strict=True))
    label = f"{name} model {theirs.id}"
    return all(
        [
            beside_vendor(label, compiled.reports[0], traffic, theirs.segments["work"].size),
            report("  outputs that differ", different, 0),
            report("  linter findings", len(lint(ours)), 0),
        ]
    )


def preferences(name: str, chip: str, graph: Graph) -> None:
    jobs = {each: partial(find_target(chip).generate, {1: graph}, each) for each in PREFERENCES}
    print(f"\n{name} on the {chip}:")
    for preference, seconds in best_times(jobs, rounds=2).items():
        compiled = jobs[preference]()
        sizes, model = compiled.reports[0], parser.load(compiled.nef).model(1)
        print(
            f"  {preference:13} {estimate_model(model, layers=False).milliseconds:7.2f} ms, "
            f"traffic {sizes.traffic_bytes:9}, work buffer {sizes.work_bytes:8}, "
            f"generated in {seconds:.2f} s"
        )


def large_detector() -> bool:
    import _networks
    import _yolov5

    pictures = _networks.crops(_networks.photographs(), 8, 640, seed=1)
    network = _yolov5.yolov5s(pictures[:2].transpose(0, 3, 1, 2) / np.float32(256) - 0.5)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number, picture in enumerate(pictures):
            dram_formats.write_picture(folder / "pictures" / f"{number}.png", picture)
        model = _networks.export(network, 640, folder / "yolov5s.onnx")
        measured = compile_apart(model, folder / "pictures", target="KL720")
    print(f"\nYOLOv5s shape at 640x640, compiled in {measured.seconds:.0f} s:")
    needed, space = measured.result.dram_bytes / 2**20, model_space(KL720) / 2**20
    return all(
        [
            report("  peak memory in GB", measured.megabytes / 1000, 2),
            report("  device memory in MiB", needed, space),
        ]
    )


def main() -> bool:
    warnings.filterwarnings("ignore", ".*of device memory")
    met = []
    if CORPUS.is_dir():
        for path in sorted(CORPUS.glob("kl[57]20_*/*.nef")):
            met += [recompile(path.parent.name, model) for model in parser.load(path).models]
        sizes = checks.compile_graph(networks.resnet((3, 4, 6, 3), bottleneck=True, classes=2))[1]
        traffic = vendor_listing.traffic(vendor_listing.stream(CORPUS))
        met.append(beside_vendor("ResNet-50 shape", sizes, traffic, vendor_listing.WORK_BYTES))
    else:
        print("The vendor's files are absent, so there is no comparison with them.")
    for chip, builder in BUILDERS.items():
        preferences("ResNet-18", chip, networks.resnet((2, 2, 2, 2), False, network=builder))
        preferences("ResNet-50", chip, networks.resnet((3, 4, 6, 3), True, network=builder))
    preferences("Tiny YOLOv3", "KL520", networks.tiny_yolo())
    return all([*met, large_detector()])


if __name__ == "__main__":
    sys.exit(not main())
