"""Schedule a model from MicroPython on the NPU that npu_server.py simulates, and rank the classes.

micropython classify.py model.nef input.bin /dev/pts/3

The scheduler, the CPU knots and the decoding all run here. Only NPU segments run on the host.
"""

import select
import struct
import sys

from kneron_mdl.core import elements
from kneron_mdl.core.container import Container
from kneron_mdl.core.errors import DeviceError, Error
from kneron_mdl.core.program import StoredProgram
from kneron_mdl.core.scheduler import Npu, Request, Scheduler

REPLY_MS = 10000


class RemoteNpu(Npu):
    """An NPU and its memory behind a byte stream, such as a `machine.UART`."""

    def __init__(self, stream: object) -> None:
        self.stream = stream
        self.poller = select.poll()
        self.poller.register(stream, select.POLLIN)

    def write(self, address: int, data: bytes) -> None:
        self._command(b"W", address, len(data))
        self._send(data)

    def read(self, address: int, size: int) -> bytes:
        self._command(b"R", address, size)
        self._check_status()
        return self._receive(size)

    def start(self, request: Request) -> None:
        self._command(b"S")

    def resume(self, request: Request) -> None:
        self._command(b"C")

    def wait(self, timeout_ms: int) -> bool:
        if not self.poller.poll(timeout_ms):
            return False
        self._check_status()
        return True

    def reset(self) -> None:
        self._command(b"X")
        while self._receive(1) != b"x":  # drop the status of the abandoned segment
            pass

    def _check_status(self) -> None:
        if self._receive(1) != b".":
            raise DeviceError("the NPU failed; the server says why")

    def _command(self, letter: bytes, address: int = 0, size: int = 0) -> None:
        self._send(letter + struct.pack("<II", address, size))

    def _send(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(rest):
            rest = rest[self.stream.write(rest) or 0 :]

    def _receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            more = self.poller.poll(REPLY_MS) and self.stream.read(size - len(data))
            if not more:
                raise DeviceError("the NPU server does not answer")
            data += more
        return data


def main(model_path: str, input_path: str, port: str) -> None:
    with open(input_path, "rb") as file:
        picture = file.read()
    with open(model_path, "rb") as file, open(port, "r+b", 0) as stream:
        container = Container(file)
        container.verify()
        npu = RemoteNpu(stream)
        program = StoredProgram(container.open(0), npu)
        for role, tensors in (("input", program.inputs), ("output", program.outputs)):
            for tensor in tensors:
                print(role, tensor.shape, tensor.layout)
        print("CPU knots:", program.knot_count)

        scheduler = Scheduler(npu, hang_ms=60000)
        scheduler.add_model("classifier", program)
        outputs = scheduler.run(scheduler.submit("classifier", [picture]))
        for number, score in elements.top_k(elements.values(outputs[0], program.outputs[0]), 5):
            print("class %d: %.6f" % (number, score))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        print("usage: classify.py MODEL.nef INPUT.bin PORT", file=sys.stderr)
        sys.exit(2)
    try:
        main(*sys.argv[1:])
    except (Error, OSError) as error:
        print("error:", error, file=sys.stderr)
        sys.exit(1)
