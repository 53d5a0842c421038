"""Flash 1 MiB, with read-back, to a virtual KL720 that is paced at the real baud rates.

Both ends are whole processes on a pseudo-terminal, and erasing takes no time. With `--cuts`, the
job is also cut at 200 seeded points in this process, at the full size.
"""

import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from _timing import report

from firmware_bridge import flash, plan_flash
from firmware_bridge.virtual import BoardOptions, DirectLink, Faults, VirtualBoard
from kneron_mdl import parser
from kneron_mdl.core.errors import DeviceError

PAYLOAD_BYTES = 1 << 20
STUB_BYTES = 16868  # as the vendor's NAND stub
LINE_LIMIT_S = 24.5  # the line time of every byte that the vendor's script moves for this job
KNERON_MDL = (sys.executable, "-m", "kneron_mdl")
STUB = struct.pack("<II", 0x1FFE8000, 0x1FFE0101).ljust(STUB_BYTES, b"\0")


def model_file(seed: int) -> bytes:
    """A NEF whose all_models.bin has 1 MiB, to within its alignment."""
    inputs = [parser.Tensor("", (1, 3, 4, 4), "4W4C8B", (7,), (1.0,))]
    outputs = [parser.Tensor("", (1, 2, 1, 1), "16W1C8B", (4,), (1.0,))]

    def build(size: int) -> bytes:
        weights = random.Random(seed).randbytes(size)
        return parser.build_nef([parser.new_model("KL720", bytes(16), weights, inputs, outputs)])

    overhead = len(parser.load(build(16)).all_models) - 16
    return build((PAYLOAD_BYTES - overhead) // 16 * 16)


def paced_seconds(folder: Path) -> float:
    (folder / "model.nef").write_bytes(model_file(0))
    (folder / "stub.bin").write_bytes(STUB)
    emulate = (*KNERON_MDL, "emulate", "--chip", "KL720", "--flash-file", "flash.img", "--paced")
    with subprocess.Popen(emulate, cwd=folder, stdout=subprocess.PIPE, text=True) as board:
        try:
            port = board.stdout.readline().strip()
            job = (*KNERON_MDL, "flash", "model.nef", "--port", port, "--stub", "stub.bin", "--yes")
            start = time.perf_counter()
            subprocess.run(job, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start
        finally:
            board.terminate()


def bad_cuts(count: int) -> int:
    """How many cuts end without an error, leave a mixture, or defeat the second attempt."""
    old, new = (plan_flash(model_file(seed), STUB) for seed in (1, 2))
    layout, rng, bad = new.flash_map, random.Random(0), 0

    def holds(board: VirtualBoard) -> bytes | None:
        if board.flash.read(layout.info_address, 4) == b"\xff" * 4:
            return None
        fw_info = board.flash.read(layout.info_address, len(new.image.fw_info))
        return fw_info + board.flash.read(layout.models_address, len(new.image.all_models))

    whole = [plan.image.fw_info + plan.image.all_models for plan in (old, new)]
    for _ in range(count):
        fault = {rng.choice(["power_cut", "silence", "unplug"]): rng.randrange(3 * PAYLOAD_BYTES)}
        board = VirtualBoard("KL720", options=BoardOptions(faults=Faults(**fault)))
        board.flash.install(old.image.fw_info, old.image.all_models)
        try:
            flash(new, DirectLink(board))
            bad += 1
        except DeviceError:
            left = holds(board)
            board.reset()
            flash(new, DirectLink(board))
            bad += left not in (None, *whole) or holds(board) != whole[1]
    return bad


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds = paced_seconds(Path(folder))
    print(f"1 MiB to paced KL720 NAND with read-back, whole process: {seconds:.2f} s")
    met = report(
        f"as a multiple of the line's limit ({LINE_LIMIT_S} s)", seconds / LINE_LIMIT_S, 1.12
    )
    if "--cuts" in sys.argv:
        met &= report("cuts out of 200 that went wrong", bad_cuts(200), 0)
    sys.exit(not met)


if __name__ == "__main__":
    main()
