"""Calibration streams: ten times the pictures take hardly more memory."""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

from _measuring import compile_apart
from _timing import report
from _zoo import ZOO

from kneron_mdl import compiler


def megabytes(count: int) -> float:
    pictures = itertools.cycle(sorted((ZOO / "pictures" / "test").iterdir()))
    options = compiler.CompileOptions(mean=0, std=1, bgr=True)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shutil.copyfile(next(pictures), Path(folder) / f"{number}.jpg")
        return compile_apart(ZOO / "yunet.onnx", folder, options, target="KL520").megabytes


def main() -> int:
    few, many = megabytes(100), megabytes(1000)
    what = f"YuNet: peak memory with 1,000 pictures ({many:.0f} MB) over that with 100"
    return 0 if report(what, many / few, 1.5) else 1


if __name__ == "__main__":
    sys.exit(main())
