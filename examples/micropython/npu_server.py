"""Serve the NPU of a file's first model on a pseudo-terminal, for classify.py. Runs on the host.

python npu_server.py model.nef

A command is a letter and two little-endian words, an address and a size:

    W  the bytes follow; no reply
    R  replies "." and the bytes, or "!"
    S  start, and
    C  continue; each replies "." when the NPU stops, or "!"
    X  reset; replies "x"
"""

import os
import struct
import sys
import tty
from collections.abc import Iterator
from typing import BinaryIO

import kneron_mdl as km
from kneron_mdl import npu_sim

COMMAND = struct.Struct("<cII")


class Server:
    def __init__(self, model: km.Model) -> None:
        self.engine = npu_sim.reference_engine(model)
        self.dram = npu_sim.Dram(model)
        self.segments: Iterator[None] = iter(())
        self.failed = False

    def serve(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        while header := incoming.read(COMMAND.size):
            letter, address, size = COMMAND.unpack(header)
            data = incoming.read(size) if letter == b"W" else b""
            try:
                reply = self.answer(letter, address, size, data)
            except km.Error as error:
                print(error, file=sys.stderr)
                self.failed = True
                reply = b"" if letter == b"W" else b"!"
            outgoing.write(reply)
            outgoing.flush()

    def answer(self, letter: bytes, address: int, size: int, data: bytes) -> bytes:
        if letter == b"W":
            self.dram.view(address, size)[:] = memoryview(data)
            return b""
        if letter == b"X":
            self.failed = False
            return b"x"
        if self.failed or letter not in b"RSC":
            return b"!"
        if letter == b"R":
            return b"." + self.dram.view(address, size).tobytes()
        if letter == b"S":
            self.segments = self.engine.run(self.dram)
        next(self.segments, None)
        return b"."


def main(path: str) -> None:
    server = Server(km.load(path).models[0])
    near, far = os.openpty()
    tty.setraw(far)
    print(os.ttyname(far), flush=True)
    with open(near, "rb") as incoming, open(os.dup(near), "wb") as outgoing:
        server.serve(incoming, outgoing)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except KeyboardInterrupt:
        pass
