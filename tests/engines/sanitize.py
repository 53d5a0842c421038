"""Runs the kernel tests under ASan and UBSan: `python -m tests.engines.sanitize` (Linux, GCC)."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "kneron_mdl" / "native" / "src"
TESTS = ["test_equality.py", "test_planning.py", "test_pictures.py", "test_behaviour.py"]
COMPILER = os.environ.get("CC", "gcc")
FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-pthread", "-fPIC"]
FLAGS += ["-O1", "-g1", "-DKM_ROLLED", "-Wall", "-Wextra", "-Werror"]


def build(folder):
    def compile_one(source):
        target = folder / f"{source.stem}.o"
        subprocess.run([COMPILER, *FLAGS, "-c", source, "-o", target], check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.c"))))
    subprocess.run(
        [COMPILER, *FLAGS, "-shared", *objects, "-o", folder / "_kernels.so"], check=True
    )


def run_tests(folder):
    """Run the tests in this process, on the `_kernels.so` in `folder`."""
    import pytest

    from kneron_mdl.native import library

    library.STEM = str(Path(folder) / "_kernels")
    # Without capture, a sanitiser's report is still shown when it ends the process.
    return pytest.main(
        ["-q", "-x", "-s", "-p", "no:cacheprovider", *(str(HERE / t) for t in TESTS)]
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        runtime = subprocess.check_output([COMPILER, "-print-file-name=libasan.so"], text=True)
        environment = {
            **os.environ,
            "LD_PRELOAD": runtime.strip(),
            "ASAN_OPTIONS": "detect_leaks=0",
        }
        command = [sys.executable, "-m", "tests.engines.sanitize", folder]
        return subprocess.run(command, env=environment, cwd=HERE.parents[1]).returncode


if __name__ == "__main__":
    sys.exit(run_tests(sys.argv[1]) if sys.argv[1:] else main())
