"""Classify a picture on a Kneron KL520 module that is wired to a microcontroller's UART.

    import uart_module
    uart_module.main("frame.rgb565", 320, 240)

The model is in the module's flash (`kneron-mdl flash`). The module's firmware must answer KDP on a
UART, which stock firmware does not; see uart_board.py. The picture is sent piece by piece, so it
never has to fit the heap.
"""

import os
import struct

from machine import UART

from kneron_mdl.core import kdp, raw_output
from kneron_mdl.core.clock import elapsed_ms, now_ms
from kneron_mdl.core.errors import DeviceError

UART_ID = 1
REPLY_MS = 20000
ANY_MODEL = 3  # the ISI application that returns raw tensors
RESULT_BYTES = 32768
FORMAT = kdp.RGB565 | kdp.STRETCH | kdp.SUBTRACT_128 | kdp.RAW_OUTPUT


class Module:
    def __init__(self, uart: UART) -> None:
        self.uart = uart
        self.received = b""

    def read(self, limit: int) -> bytes:
        start = now_ms()
        while elapsed_ms(now_ms(), start) < REPLY_MS:
            data = self.uart.read(limit)  # waits for the UART's own timeout at most
            if data:
                return data
        raise DeviceError("the module does not answer")

    def reply(self, command: int) -> bytes:
        start = now_ms()
        while elapsed_ms(now_ms(), start) < REPLY_MS:
            found, self.received = kdp.find_reply(self.received)
            if found and found[0] == command:
                return kdp.check(command, found[1])
            if found:
                kdp.check(found[0], found[1])  # a refusal comes in place of "ready"
            else:
                self.received += self.read(max(16 - len(self.received), 4))
        raise DeviceError("the module sends something other than KDP")

    def call(self, command: int, body: bytes, file: object = None, size: int = 0) -> bytes:
        self.uart.write(kdp.request(command, body))
        for _ in range(0, size, kdp.UART_PIECE_BYTES):
            self.reply(kdp.READY)
            self.uart.write(file.read(kdp.UART_PIECE_BYTES))
        return self.reply(command)

    def bulk(self, size: int) -> bytearray:
        data = bytearray(size)
        done = len(self.received)
        data[:done], self.received = self.received, b""
        while done < size:
            piece = self.read(min(size - done, 512))
            data[done : done + len(piece)] = piece
            done += len(piece)
        return data


def main(path: str, width: int, height: int, model_id: "int | None" = None) -> None:
    module = Module(UART(UART_ID, baudrate=kdp.BAUD, rxbuf=4096, timeout=100))
    module.call(kdp.ISI_START, kdp.isi_start(ANY_MODEL, RESULT_BYTES, width, height, FORMAT))
    if model_id is not None:
        module.call(kdp.ISI_CONFIGURE, kdp.words(model_id, 0, 0))
    size = os.stat(path)[6]
    with open(path, "rb") as file:
        module.call(kdp.ISI_IMAGE, kdp.words(size, 1, 0), file, size)
    result = module.bulk(kdp.word(module.call(kdp.ISI_RESULT, kdp.words(1, 0)), 2))

    scores = raw_output.parse(memoryview(result), "KL520", 1)[0]
    # Each channel of a 1 x 1 output takes a row of 16 bytes.
    stored = [struct.unpack_from("b", scores.data, 16 * c)[0] for c in range(scores.shape[0])]
    best = stored.index(max(stored))
    print("class %d: %.4f" % (best, stored[best] / (scores.scale * 2**scores.radix)))
