"""Time and memory of `kneron-mdl eval` at 1,000 and 10,000 pictures."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from _timing import CORPUS, report
from PIL import Image
from start_up import PROGRAM, run_process

DISTINCT = 50  # the other files are links to these
CLASSES = 10


def make_data(folder: Path, count: int, with_boxes: bool) -> None:
    """JPEGs of ImageNet's usual size, in class folders. The labels are arbitrary."""
    photo = Image.open(CORPUS / "kl520_ssd_fd_lm" / "a_woman_640x480.bmp")
    paths = [folder / str(n % CLASSES) / f"{n}.jpg" for n in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT:
            photo.crop((2 * number, number, 500 + 2 * number, 375 + number)).save(path, quality=90)
        else:
            os.link(paths[number % DISTINCT], path)
        if with_boxes:
            path.with_suffix(".txt").write_text("0 0.5 0.45 0.3 0.45\n")


def measure(count: int, options: argparse.Namespace, *more: str) -> tuple[float, float]:
    model = [CORPUS / "kl520_mobilenet" / "models_520.nef"]
    if options.detector:
        model = [CORPUS / "kl520_ssd_fd_lm" / "models_520.nef", "--model", "32", "--post", "ssd"]
    with tempfile.TemporaryDirectory() as name:
        data, out = Path(name, "data"), Path(name, "out")
        make_data(data, count, options.detector)
        start = time.perf_counter()
        processor, megabytes = run_process([PROGRAM, "eval", *model, data, "--out", out, *more])
        seconds = time.perf_counter() - start
    print(
        f"{count:>6} pictures, {' '.join(more) or 'all cores'}: {seconds:.1f} s "
        f"({count / seconds:.0f} a second, {processor:.1f} s of processor), "
        f"{megabytes:.0f} MB in the largest process"
    )
    return seconds, megabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detector", action="store_true", help="the face detector, with mAP")
    parser.add_argument("--scheduler", help="the address of a running Dask cluster")
    parser.add_argument("--pictures", type=int, default=1000, help="the smaller count")
    options = parser.parse_args()
    where = ("--scheduler", options.scheduler) if options.scheduler else ()
    measure(options.pictures, options, "--jobs", "1")
    small, large = (measure(n * options.pictures, options, *where) for n in (1, 10))
    linear = report("time for ten times the pictures", large[0] / small[0], 11)
    flat = report("memory for ten times the pictures", large[1] / small[1], 1.15)
    return int(not (linear and flat))


if __name__ == "__main__":
    sys.exit(main())
