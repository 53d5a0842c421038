"""Our own stub, whose source is in `firmware_bridge/stub`: its image's header, and its client."""

import struct

from kneron_mdl.core import programmer as frames
from kneron_mdl.core.checksums import crc32
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.kdp import word, words
from kneron_mdl.core.line import Deadline, Link
from kneron_mdl.core.register_steps import STEP_BYTES, unpack
from kneron_mdl.core.stub_client import Programmer, wait_failed

VERSION = 1
BAUDS = (921600, 460800, 230400, 115200)  # the UART's divisor is 2, 4, 8 and 16
UNIT_BYTES, MAX_UNITS = 4096, 16  # of the flash, and how many one request may cover

_HEADER_AT = 32  # three words: the mark, the chip and the divisor
_MARK = b"KMDL"
_HELLO_WAIT_S = 1.1  # it gives a broken frame 0.5 s, and a wait for the NPU 1 s


def describe_image(image: bytes) -> "tuple[str, int] | None":
    """The chip and the baud rate of an image of our stub, or None for any other program."""
    if len(image) < _HEADER_AT + 12:
        return None
    mark, chip, divisor = struct.unpack_from("<4sII", image, _HEADER_AT)
    return ("KL%x" % chip, 2 * frames.BAUD // divisor) if mark == _MARK and divisor else None


def with_baud(image: bytes, baud: int) -> bytes:
    """The image, set to talk at another rate from its start."""
    if baud not in BAUDS:
        raise InputError("the stub talks at %s baud, not at %r" % (repr(BAUDS)[1:-1], baud))
    return image[: _HEADER_AT + 8] + words(2 * frames.BAUD // baud) + image[_HEADER_AT + 12 :]


def running_chip(link: Link, baud: int) -> "str | None":
    """The chip on which this version of our stub is running already, if it is."""
    link.set_baud(baud)
    for _ in range(3):  # it may first answer what an earlier host gave up
        link.write(frames.request(frames.IDENTIFY))
        heard, reply, deadline = b"", None, Deadline(link, _HELLO_WAIT_S)
        while not reply and not deadline.passed:
            reply, heard = frames.find_reply(heard + link.poll(deadline.left))
        if not reply:
            break
        if len(reply[1]) == 12 and reply[1][4:] == words(VERSION, frames.MAX_DATA_BYTES):
            return "KL%x" % word(reply[1], 0)
    return None


class OpenStub(Programmer):
    """Our stub, loaded at `idle_address`. It answers only once the work is done."""

    has_checksums = True
    units_in_an_erase = MAX_UNITS
    _idle_command = frames.MEMORY_READ
    _poll_s = 0.7  # it gives a broken frame 0.5 s

    def holds(self, address: int, data: bytes) -> bool:
        return not self.wrong_units(address, data)

    def wrong_units(self, address: int, data: bytes) -> "list[int]":
        """The address of each 4 KiB of `data` that the flash does not have."""
        wrong = []
        for start in range(0, len(data), MAX_UNITS * UNIT_BYTES):
            size = min(len(data) - start, MAX_UNITS * UNIT_BYTES)
            offsets = range(start, start + size, UNIT_BYTES)
            request = frames.request(frames.FLASH_CHECKSUMS, address + start, size)
            crcs = self._ask(request, 4 * len(offsets), "checksum")
            for index, at in enumerate(offsets):
                if word(crcs, index) != crc32(data[at : at + UNIT_BYTES]):
                    wrong.append(address + at)
        return wrong

    def erase(self, address: int, size: int = 1) -> None:
        request, work_s = frames.request(frames.ERASE_UNIT, address, size), size / UNIT_BYTES
        self._ask(request, 0, "erase at %#x" % address, work_s=work_s)  # it gives a unit 1 s

    def flash_id(self) -> int:
        """The flash chip's maker, type and size code, from the lowest byte up."""
        return self._word(frames.FLASH_ID, 0, 0, "request for the flash's id")

    def copy_flash(self, source: int, address: int, size: int) -> None:
        """Have the board copy whole words from its flash to its DDR."""
        request = frames.request(frames.FLASH_TO_MEMORY, address, data=words(source, size))
        self._ask(request, 0, "copy from the flash at %#x" % source)

    def memory_holds(self, address: int, data: bytes) -> bool:
        """Whether the DDR has `data` there."""
        return self._word(frames.CHECKSUM, address, len(data), "checksum") == crc32(data)

    def note(self, value: int = 0) -> int:
        """A number that the stub keeps until the next reset. 0 only reads it."""
        return self._word(frames.NOTE, value, 0, "request for the stub's note")

    def run_steps(self, steps: bytes, what: str, repeatable: bool = True) -> None:
        """Carry out `register_steps` in one frame, so that they keep their timing."""
        done = word(self._ask(frames.request(frames.STEPS, data=steps), 4, what, repeatable), 0)
        if done < len(steps) // STEP_BYTES:
            raise wait_failed(what, unpack(steps)[done])

    def _word(self, command: int, address: int, length: int, what: str) -> int:
        return word(self._ask(frames.request(command, address, length), 4, what), 0)
