"""Opening and checking a NEF, against `zlib.crc32` of it, and the cost of refusing a bad one."""

import struct
import sys
import tempfile
import tracemalloc
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from _timing import CORPUS, best_times, report

import kneron_mdl as km
from kneron_mdl import parser
from kneron_mdl.core import flatbuffer, setup_schema

MEGABYTE = 1_000_000


def made_up_nef(size: int) -> bytes:
    picture = parser.Tensor("", (1, 3, 224, 224), "4W4C8B", (8,), (1.0,))
    scores = parser.Tensor("", (1, 1000, 1, 1), "16W1C8B", (3,), (1.0,))
    weights = np.random.default_rng(0).bytes(size)
    return parser.build_nef([parser.new_model("KL720", bytes(16), weights, [picture], [scores])])


def open_and_check(source: Path | bytes) -> None:
    """What `validate --quick` does: every checksum, bound, overlap and limit."""
    parser.check(parser.load(source, verify=False))


def peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def opening(path: Path, label: str) -> list[bool]:
    data = path.read_bytes()
    jobs = {"load": partial(km.load, path), "load and check": partial(open_and_check, path)}
    times = best_times({"crc32": partial(zlib.crc32, data), **jobs})
    print(f"{label}: {len(data)} bytes, zlib.crc32 takes {1000 * times['crc32']:.2f} ms")
    allowed_ms = 2000 * times["crc32"] + 5
    results = [report(f"  {job} from a path, ms", 1000 * times[job], allowed_ms) for job in jobs]
    copied = peak_bytes(partial(open_and_check, data)) / len(data)
    return [*results, report("  allocated, as a share of the file", copied, 0.05)]


def growth(small: Path, large: Path) -> list[bool]:
    results = []
    for label, source in (("a path", Path), ("bytes", Path.read_bytes)):
        jobs = {path.name: partial(open_and_check, source(path)) for path in (small, large)}
        times = best_times(jobs)
        ratio = times[large.name] / times[small.name]
        results.append(report(f"ten times the size, from {label}, times as long", ratio, 12))
    return results


def refusing() -> list[bool]:
    """A setup.bin of 4 MB whose million inputs are all one and the same table."""
    picture = parser.Tensor("x", (1, 3, 8, 8), "4W4C8B", (8,), (1.0,))
    model = parser.new_model("KL630", bytes(16), b"", [picture], [replace(picture, name="y")])
    setup = bytes(parser.load(parser.build_nef([model])).model().setup)
    root = flatbuffer.root(setup, setup_schema.TABLES)
    count, tensor = MEGABYTE, root.get("inputs")[0].start
    # The vector goes between two copies of the file, and points into the second.
    offsets = 4 * (count - np.arange(count, dtype="<u4")) + tensor
    data = bytearray(setup + struct.pack("<I", count) + offsets.tobytes() + setup)
    struct.pack_into("<I", data, root.position("inputs"), len(setup) - root.position("inputs"))

    def refuse() -> None:
        try:
            km.load(data)
        except km.FormatError:
            return
        sys.exit("the file was accepted")

    return [
        report("refusing repeated offsets, s", best_times({"job": refuse}, 3)["job"], 1),
        report("  allocated, MB", peak_bytes(refuse) / MEGABYTE, 200),
    ]


def main() -> None:
    results = []
    real = CORPUS / "kl520_mobilenet" / "models_520.nef"
    if real.exists():
        results += opening(real, "MobileNetV2")
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.nef"), Path(folder, "large.nef")
        small.write_bytes(made_up_nef(4 * MEGABYTE))
        large.write_bytes(made_up_nef(40 * MEGABYTE))
        results += opening(small, "made-up NEF") + growth(small, large)
    results += refusing()
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
