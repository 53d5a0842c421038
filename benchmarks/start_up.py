"""The whole process of `kneron-mdl run` on MobileNetV2 and a JPEG, against importing numpy."""

import compileall
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from _timing import CORPUS, best_times, report

import kneron_mdl

PROGRAM = Path(sysconfig.get_path("scripts")) / "kneron-mdl"


def run_process(command: list) -> tuple[float, float]:
    """Run to the end; return the processor seconds, and the largest resident size in MB."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit_bytes / 1e6


def main() -> int:
    compileall.compile_dir(Path(kneron_mdl.__file__).parent, quiet=1)  # as pip install does
    folder = CORPUS / "kl520_mobilenet"
    commands = {
        "numpy": [sys.executable, "-c", "import numpy"],
        "run": [PROGRAM, "run", folder / "models_520.nef", folder / "cat.jpg"],
    }
    usage: dict[str, list] = {name: [] for name in commands}
    jobs = {name: lambda n=name: usage[n].append(run_process(commands[n])) for name in commands}
    times = best_times(jobs, rounds=15)
    for name, seconds in times.items():
        print(f"{name}: {seconds * 1e3:.0f} ms, {min(usage[name])[0] * 1e3:.0f} ms of processor")
    quick = report("run, relative to importing numpy", times["run"] / times["numpy"], 4)
    small = report("run, MB", max(size for _, size in usage["run"]), 150)
    return int(not (quick and small))


if __name__ == "__main__":
    sys.exit(main())
