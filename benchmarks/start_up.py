"""The process of `kneron-mdl run` on each corpus model and a JPEG, against importing numpy."""

import compileall
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from _timing import CORPUS, best_times, report

import kneron_mdl

MODELS = {
    "MobileNetV2 (KL520)": ("kl520_mobilenet/models_520.nef", None),
    "RegNetX-400MF (KL720)": ("kl720_regnetx/models_720.nef", None),
    "kungbill (KL520)": ("kl520_kungbill/models_520.nef", None),
    "face detector (KL520)": ("kl520_ssd_fd_lm/models_520.nef", 32),
    "landmarks (KL520)": ("kl520_ssd_fd_lm/models_520.nef", 5),
    "face detector (KL720)": ("kl720_fdfr/models_720.nef", 3),
    "landmarks (KL720)": ("kl720_fdfr/models_720.nef", 5),
    "face recognition (KL720)": ("kl720_fdfr/models_720.nef", 10),
    "BlazeFace (KL730)": ("kl730_faces/blazeface.nef", None),
    "PFLD (KL730)": ("kl730_faces/pfld.nef", None),
    "emotion (KL630)": ("kl630_emotion/emotion.nef", None),
}
PROGRAM = Path(sysconfig.get_path("scripts")) / "kneron-mdl"


def run_process(command: list) -> tuple[float, float]:
    """Run to the end; return the processor seconds, and the largest resident size in MB."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * unit_bytes / 1e6


def measure() -> Iterator[bool]:
    compileall.compile_dir(Path(kneron_mdl.__file__).parent, quiet=1)  # as pip install does
    commands = {"numpy": [sys.executable, "-c", "import numpy"]}
    for name, (path, model_id) in MODELS.items():
        chosen = [] if model_id is None else ["--model", str(model_id)]
        commands[name] = [
            PROGRAM,
            "run",
            CORPUS / path,
            CORPUS / "kl520_mobilenet/cat.jpg",
            *chosen,
        ]
    usage: dict[str, list] = {name: [] for name in commands}
    jobs = {name: lambda n=name: usage[n].append(run_process(commands[n])) for name in commands}
    times = best_times(jobs, rounds=7)
    busy = {name: min(runs)[0] for name, runs in usage.items()}  # steadier on a shared machine
    print(f"import numpy: {times['numpy'] * 1e3:.0f} ms, {busy['numpy'] * 1e3:.0f} ms of processor")
    for name in MODELS:
        cost = f"{times[name] * 1e3:.0f} ms; {busy[name] / busy['numpy']:.2f} by processor time"
        what = f"run {name} ({cost}), over importing numpy"
        yield report(what, times[name] / times["numpy"], 4)
    yield report("run, most MB", max(size for name in MODELS for _, size in usage[name]), 150)


if __name__ == "__main__":
    sys.exit(not all(list(measure())))
