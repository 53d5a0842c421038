"""KDP messages, which first-generation firmware speaks on USB and rebuilt firmware on a UART.

The commands that write keys or the second-stage loader are left out on purpose.
"""

import struct

from kneron_mdl.core.checksums import crc_arc
from kneron_mdl.core.errors import DeviceError, InputError

BAUD = 921600
UART_PIECE_BYTES = 4096  # of bulk data, each asked for by a "ready" frame

MEMORY_READ = 0x01
MEMORY_WRITE = 0x02
READY = 0x04  # from the device; from the host it fetches a DME result
MEMORY_CLEAR = 0x06
ECHO = 0x08
MEMORY_WRITE_BULK = 0x09
RESET = 0x20
STATUS = 0x21
UPDATE_FIRMWARE = 0x22
UPDATE_MODEL = 0x23
KN_NUMBER = 0x25
MODEL_LIST = 0x26
MODEL_CRC = 0x28
DME_START = 0x118
DME_CONFIGURE = 0x119
DME_IMAGE = 0x11A
DME_POLL = 0x11B
ISI_START = 0x138
ISI_IMAGE = 0x139
ISI_RESULT = 0x13A
ISI_CONFIGURE = 0x13B

RESET_PROTOCOL = 1
REBOOT = 255

# Bits of the format word, whose low byte names the pixels.
SUBTRACT_128 = 1 << 31
RAW_OUTPUT = 1 << 28
HALVE = 1 << 22
PAD_BOTH_SIDES = 1 << 21
STRETCH = 1 << 20
SKIP_PREPROCESSING = 1 << 19
RGBA8888 = 0x00
RGB565 = 0x60

BAD_CRC = 7
NOT_LOADED = 100
BAD_MODE = 245
BAD_PARAMETER = 248
OUT_OF_MEMORY = 250
BAD_CHECKSUM = 251
FLASH_FAILED = 252
TRANSFER_FAILED = 253
NO_ROOM = 254
NOT_STARTED = 255
BAD_IMAGE = 256
UNKNOWN_COMMAND = 0xFFFF

_ERRORS = (
    (BAD_CRC, "the request arrived damaged"),
    (NOT_LOADED, "the application or its model is not loaded"),
    (BAD_MODE, "bad mode"),
    (BAD_PARAMETER, "bad parameter"),
    (OUT_OF_MEMORY, "out of memory"),
    (BAD_CHECKSUM, "authentication or checksum failure"),
    (FLASH_FAILED, "flash failure"),
    (TRANSFER_FAILED, "data transfer failure"),
    (NO_ROOM, "no room in the flash"),
    (NOT_STARTED, "no start command yet"),
    (BAD_IMAGE, "bad image"),
    (UNKNOWN_COMMAND, "the firmware does not know this command"),
)

REQUEST_MARK = b"\x83\xa5"
REPLY_MARK = b"\x35\x8a"
_FROM_HOST = 0x8000
_HAS_CRC = 0x4000
_LENGTH = 0x1FFF
_MAX_LENGTH = 4095
_IS_REPLY = 0x8000


def words(*values: int) -> bytes:
    """Little-endian 32-bit fields."""
    for value in values:
        if not 0 <= value <= 0xFFFFFFFF:
            raise InputError("%d does not fit a 32-bit field" % value)
    return struct.pack("<%dI" % len(values), *values)


def word(body: bytes, index: int) -> int:
    """The `index`-th 32-bit field of a message."""
    if len(body) < 4 * index + 4:
        raise DeviceError("a message of %d bytes ends before its word %d" % (len(body), index))
    return struct.unpack_from("<I", body, 4 * index)[0]


def _frame(mark: bytes, flags: int, command: int, body: bytes) -> bytes:
    length = 4 + len(body) + (4 if flags & _HAS_CRC else 0)
    if length > _MAX_LENGTH:
        raise InputError("a KDP frame cannot hold %d bytes" % len(body))
    frame = mark + struct.pack("<HHH", flags | length, command, len(body)) + body
    return frame + words(crc_arc(frame)) if flags & _HAS_CRC else frame


def request(command: int, body: bytes = b"") -> bytes:
    """A host's frame. On a UART, send it in one write."""
    return _frame(REQUEST_MARK, _FROM_HOST | _HAS_CRC, command, body)


def usb_request(command: int, body: bytes) -> bytes:
    """A request as the vendor sends it on USB, where two commands go without length or CRC."""
    if command not in (DME_START, READY):
        return request(command, body)
    field = 4 if command == READY else 0
    return REQUEST_MARK + struct.pack("<HHH", field, command, len(body)) + body


def reply(command: int, body: bytes, with_crc: bool) -> bytes:
    """A device's frame. It has a CRC on a UART only."""
    return _frame(REPLY_MARK, _HAS_CRC if with_crc else 0, command | _IS_REPLY, body)


def ready(on_uart: bool, refusal: int = 0) -> bytes:
    """The frame by which the device asks for bulk data."""
    return _frame(REPLY_MARK, 0, READY | (_IS_REPLY if on_uart else 0), words(refusal, 0))


def request_size(head: bytes) -> int:
    """The length that the request beginning with `head` announces."""
    if len(head) < 8:
        return 8
    field, _, body_bytes = struct.unpack("<HHH", head[2:8])
    return 4 + (field & _LENGTH) if field & _HAS_CRC else 8 + body_bytes


def parse(frame: bytes) -> "tuple[int, bytes | None]":
    """The command and body of a frame of 8 bytes or more. A bad CRC makes the body None."""
    field, command, body_bytes = struct.unpack("<HHH", frame[2:8])
    command &= ~_IS_REPLY
    if not field & _HAS_CRC:
        return command, frame[8 : 8 + body_bytes]
    if len(frame) != 4 + (field & _LENGTH) or frame[-4:] != words(crc_arc(frame[:-4])):
        return command, None
    return command, frame[8:-4]


def find_reply(received: bytes) -> "tuple[tuple[int, bytes] | None, bytes]":
    """The first sound reply, as (command, body) or None, and the bytes to keep.

    Log text and damaged replies are skipped. After a reply, what is kept may be bulk data.
    """
    while True:
        start = received.find(REPLY_MARK)
        if start < 0:
            return None, received[-1:] if received[-1:] == REPLY_MARK[:1] else b""
        received = received[start:]
        if len(received) < 8:
            return None, received
        field = struct.unpack("<H", received[2:4])[0]
        end = 4 + (field & _LENGTH)
        if not field & _FROM_HOST and 8 <= end <= 4 + _MAX_LENGTH:
            if len(received) < end:
                return None, received
            command, body = parse(received[:end])
            if body is not None:
                return (command, body), received[end:]
        received = received[2:]


def check(command: int, body: bytes) -> bytes:
    """`body`, unless its first word is an error code."""
    code = word(body, 0)
    if code:
        meaning = dict(_ERRORS).get(code, "unknown error")
        raise DeviceError("the board refused KDP command %#x: %s (%d)" % (command, meaning, code))
    return body


def dme_configuration(
    model_id: int, outputs: int, width: int, height: int, channels: int, format_word: int
) -> bytes:
    """The body of DME_CONFIGURE, with no crop, padding or post-processing parameters."""
    return words(model_id, outputs, width, height, channels, format_word) + bytes(192)


def dme_image(size: int, model_id: int, mode: int = 0) -> bytes:
    """The body of DME_IMAGE. Mode 0 waits for the result; mode 1 gives a ticket to poll."""
    if not 0 <= model_id <= 0xFFFF:
        raise InputError("KDP has 16 bits for a model id, too few for %d" % model_id)
    return words(size, model_id << 16 | mode)


def isi_start(application: int, result_bytes: int, width: int, height: int, fmt: int) -> bytes:
    """The body of ISI_START."""
    if not (0 <= width <= 0xFFFF and 0 <= height <= 0xFFFF):
        raise InputError("KDP cannot describe a picture of %d x %d" % (width, height))
    return words(application, result_bytes, height << 16 | width, fmt)
