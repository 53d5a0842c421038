"""The memory of `kneron-mdl compile` with 1,000 calibration pictures, against that with 100."""

import shutil
import sys
import tempfile
from pathlib import Path

from _timing import CORPUS, report
from start_up import PROGRAM, run_process

MODEL = CORPUS.parent / "zoo/mobilenet_v1.tflite"
PICTURE = CORPUS / "kl520_mobilenet/cat.jpg"


def peak_megabytes(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copy(PICTURE, Path(folder, f"{number}.jpg"))
        output = Path(folder, "model.nef")
        _, size = run_process([PROGRAM, "compile", MODEL, "--calibration", folder, "-o", output])
    print(f"{count} pictures: {size:.0f} MB")
    return size


if __name__ == "__main__":
    ratio = peak_megabytes(1000) / peak_megabytes(100)
    sys.exit(int(not report("memory for 1,000 pictures, relative to 100", ratio, 1.5)))
