"""Flash, load and run over the UART, on virtual boards that are paced at the real baud rates.

Each board is behind a pseudo-terminal, in real time, and erasing takes none. The line's limit is
the time of the bare payload, without any frame, plus that of the stub at the ROM's rate. The time
that the board spends on simulating its NPU is taken off, since a chip needs milliseconds. It
knows only registers and DDR, not the tensors that lifting needs, so it uses the reference engine.
Other model files can be named as arguments.
"""

import sys
import time
import warnings

import numpy as np
from _timing import CORPUS, report

import kneron_mdl as km
from firmware_bridge import flash, plan_flash
from firmware_bridge.stub import stub_image
from firmware_bridge.virtual import BoardOptions, BoardServer, VirtualBoard
from kneron_mdl.core.line import BITS_PER_BYTE, ROM_BAUD
from kneron_mdl.core.programmer import BAUD
from kneron_mdl.runtime.devices import find_provider

TARGET = 1.15
MODELS = ("kl520_mobilenet/models_520.nef", "kl720_fdfr/models_720.nef")
INFERENCES = 3


def paced_board(chip: str) -> BoardServer:
    return BoardServer(VirtualBoard(chip, options=BoardOptions(paced=True)))


def compare(what: str, seconds: float, payload_bytes: int, stub: bytes = b"") -> bool:
    limit = BITS_PER_BYTE * (payload_bytes / BAUD + len(stub) / ROM_BAUD)
    return report(f"{what}, {seconds:.2f} s over a limit of {limit:.2f} s", seconds / limit, TARGET)


def flashing(nef: km.Nef) -> bool:
    with paced_board(nef.target) as server:
        start = time.perf_counter()
        flash(plan_flash(nef), server.port_name)
        seconds = time.perf_counter() - start
    size = len(nef.fw_info) + len(nef.all_models)
    return compare(f"{nef.target}: flash and verify", seconds, size, stub_image(nef.target))


def running(nef: km.Nef) -> bool:
    model, rng = nef.models[0], np.random.default_rng(0)
    with paced_board(nef.target) as server, km.Session(nef, model.id) as simulator:
        start = time.perf_counter()
        with km.Session(nef, model.id, f"uart:{server.port_name}") as board:
            seconds, size = time.perf_counter() - start, len(model.commands) + len(model.weights)
            met = compare(f"{nef.target}: load", seconds, size, stub_image(nef.target))
            npu, size = server.board.bus.npu, sum(t.size for t in (*model.inputs, *model.outputs))
            for number in range(1, 1 + INFERENCES):
                inputs = [rng.integers(-128, 128, each.shape, np.int8) for each in model.inputs]
                start, npu.simulated_s = time.perf_counter(), 0
                outputs = board.run_raw(*inputs)
                seconds = time.perf_counter() - start - npu.simulated_s
                what = f"{nef.target}: inference {number} (less {npu.simulated_s:.2f} s simulating)"
                met &= compare(what, seconds, size)
                np.testing.assert_equal(outputs, simulator.run_raw(*inputs))
    return met


def main() -> None:
    warnings.filterwarnings("ignore", ".*experimental")
    find_provider("uart")  # a search of the installed packages, once in a process
    files = [km.load(path) for path in sys.argv[1:] or [CORPUS / name for name in MODELS]]
    results = [flashing(nef) for nef in files if nef.target == "KL520"]
    results += [running(nef) for nef in files]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
