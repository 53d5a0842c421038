"""The blocks of XMODEM-CRC, by which a boot ROM takes a program."""

import struct

from kneron_mdl.core.checksums import crc_xmodem

SOH = b"\x01"  # a block of 128 bytes
STX = b"\x02"  # a block of 1024 bytes; we never send one
EOT = b"\x04"
ACK = b"\x06"
NAK = b"\x15"
CAN = b"\x18"
START = b"C"

DATA_BYTES = 128
_FILL = b"\x1a"


def block_count(image: bytes) -> int:
    """How many blocks carry `image`."""
    return (len(image) + DATA_BYTES - 1) // DATA_BYTES


def block(image: bytes, index: int) -> bytes:
    """The block that carries the `index`-th 128 bytes of `image`, counted from 0."""
    data = bytes(image[index * DATA_BYTES : (index + 1) * DATA_BYTES])
    data += _FILL * (DATA_BYTES - len(data))
    number = (index + 1) & 0xFF
    return SOH + bytes((number, 255 - number)) + data + struct.pack(">H", crc_xmodem(data))


def block_size(first: bytes) -> int:
    """The length on the wire of a block that begins with this byte, or 0 if none does."""
    if first == SOH:
        return DATA_BYTES + 5
    return 1024 + 5 if first == STX else 0


def parse_block(frame: bytes) -> "tuple[int, bytes] | None":
    """A whole block's number and data, or None if it is damaged."""
    if frame[1] + frame[2] != 255 or crc_xmodem(frame[3:]) != 0:
        return None
    return frame[1], frame[3:-2]
