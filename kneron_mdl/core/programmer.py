"""Frames of the stubs, the small programs that are sent through the boot ROM."""

import struct

from kneron_mdl.core.checksums import crc_arc
from kneron_mdl.core.errors import InputError

BAUD = 921600
HEADER_BYTES = 16
MAX_DATA_BYTES = 4096
MAX_FRAME_BYTES = 5144  # the stub's buffer

MEMORY_READ = 0x0001
MEMORY_WRITE = 0x0002
NO_OP = 0x0005
MEMORY_CLEAR = 0x0006
INFO = 0x1000
ERASE_CHIP = 0x1001
ERASE_UNIT = 0x1002  # our own stub takes a length of several units
READ = 0x1003
WRITE = 0x1004
RUN = 0x1005
# Only our own stub has these.
IDENTIFY = 0x2000  # answers with its chip, its version and MAX_DATA_BYTES
STEPS = 0x2001  # takes `register_steps`, and answers how many were completed
CHECKSUM = 0x2002  # the CRC-32 of any length of DDR
NOTE = 0x2003  # keeps the address field unless it is 0, and answers with what it keeps
FLASH_ID = 0x2004
FLASH_CHECKSUMS = 0x2005  # a CRC-32 for each 4 KiB, of 16 at most
FLASH_TO_MEMORY = 0x2006  # takes the address in flash and the size

DATA = 1
ACK = 4
BAD_CRC = 7
REFUSED = 8
CHIP_ERASED = b"ERASE"

REQUEST_MARK = b"\x83\xa5"
REPLY_MARK = b"\x53\xa5"
_WITH_DATA = (WRITE, MEMORY_WRITE, STEPS, FLASH_TO_MEMORY)


def _frame(mark: bytes, code: int, address: int, length: int, data: bytes) -> bytes:
    body = struct.pack("<III", code, address, length) + data
    return mark + struct.pack("<H", crc_arc(body)) + body


def request(command: int, address: int = 0, length: int = 0, data: bytes = b"") -> bytes:
    """A host's frame. Send it in one write: the stub takes a pause for the end of a frame."""
    length = length or len(data)
    limit = 0xFFFFFFFF if command in (CHECKSUM, FLASH_CHECKSUMS, ERASE_UNIT) else MAX_DATA_BYTES
    if not 0 <= address <= 0xFFFFFFFF or not 0 <= length <= limit:
        raise InputError("a programmer frame cannot hold %d bytes at %#x" % (length, address))
    return _frame(REQUEST_MARK, command, address, length, bytes(data))


def loader_request(command: int, address: int, data: bytes = b"") -> bytes:
    """The frame for the KL720's USB loader: longer, and its CRC's span wraps at 64 KiB."""
    body = struct.pack("<III", command, address, len(data)) + bytes(data)
    return REQUEST_MARK + struct.pack("<H", crc_arc(body[: len(body) & 0xFFFF])) + body


def reply(code: int, data: bytes = b"") -> bytes:
    """A stub's frame."""
    return _frame(REPLY_MARK, code, 0, len(data), data)


def request_size(head: bytes) -> int:
    """The length that the request beginning with `head` announces."""
    if len(head) < HEADER_BYTES:
        return HEADER_BYTES
    command, _, length = struct.unpack("<III", head[4:HEADER_BYTES])
    return HEADER_BYTES + (length if command in _WITH_DATA else 0)


def parse_request(frame: bytes) -> "tuple[int, int, int, bytes] | None":
    """Command, address, length and data, or None for a bad CRC. The mark is not looked at."""
    if not HEADER_BYTES <= len(frame) <= MAX_FRAME_BYTES:
        return None
    crc, command, address, length = struct.unpack("<HIII", frame[2:HEADER_BYTES])
    if crc != crc_arc(frame[4:]):
        return None
    return command, address, length, frame[HEADER_BYTES:]


def find_reply(received: bytes) -> "tuple[tuple[int, bytes] | None, bytes]":
    """The first sound reply, as (code, data) or None, and the bytes to keep for the next call.

    Text and damaged replies are skipped. What is kept without a reply may be the start of one.
    """
    while True:
        start = received.find(REPLY_MARK)
        if start < 0:
            return None, received[-1:] if received[-1:] == REPLY_MARK[:1] else b""
        received = received[start:]
        if len(received) < HEADER_BYTES:
            return None, received
        crc, code, _, length = struct.unpack("<HIII", received[2:HEADER_BYTES])
        end = HEADER_BYTES + length
        if length <= (MAX_DATA_BYTES if code == DATA else 0):
            if len(received) < end:
                return None, received
            if crc == crc_arc(received[4:end]):
                return (code, received[HEADER_BYTES:end]), received[end:]
        received = received[2:]
