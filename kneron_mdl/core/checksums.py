"""The CRCs of model files and board protocols. Pass a result back as `crc` to continue it."""

import binascii

from kneron_mdl.core.errors import FormatError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Bytes = bytes | bytearray | memoryview

_FOLD_FROM_BYTES = 64


def _nibble_table(reflected_polynomial: int) -> "list[int]":
    table = []
    for value in range(16):
        for _ in range(4):
            value = (value >> 1) ^ (reflected_polynomial if value & 1 else 0)
        table.append(value)
    return table


def _reflected(table: "list[int]", data: "Bytes", crc: int) -> int:
    for byte in data:
        crc ^= byte
        crc = (crc >> 4) ^ table[crc & 15]
        crc = (crc >> 4) ^ table[crc & 15]
    return crc


_ARC_TABLE = _nibble_table(0xA001)


def crc32(data: "Bytes", crc: int = 0) -> int:
    """The CRC-32 of zlib."""
    if hasattr(binascii, "crc32"):  # optional in MicroPython
        return binascii.crc32(data, crc)
    return _reflected(_nibble_table(0xEDB88320), data, crc ^ 0xFFFFFFFF) ^ 0xFFFFFFFF


def crc32_stream(file: "Any", offset: int, size: int, crc: int = 0, chunk_bytes: int = 512) -> int:
    """The CRC-32 of a range of a file that has `seek` and `readinto`, one chunk at a time."""
    chunk = memoryview(bytearray(min(chunk_bytes, size)))
    file.seek(offset)
    end = offset + size
    while offset < end:
        part = chunk if end - offset >= len(chunk) else chunk[: end - offset]
        count = file.readinto(part)
        if not count:
            raise FormatError("the file ends at %#x, before %#x; is it cut short?" % (offset, end))
        crc = crc32(part if count == len(part) else part[:count], crc)
        offset += count
    return crc


def crc_xmodem(data: "Bytes", crc: int = 0) -> int:
    """CRC-16 with the polynomial 0x1021, not reflected."""
    if hasattr(binascii, "crc_hqx"):
        return binascii.crc_hqx(data, crc)
    for byte in data:
        top = (crc >> 8) ^ byte
        top ^= top >> 4
        crc = ((crc << 8) ^ (top << 12) ^ (top << 5) ^ top) & 0xFFFF
    return crc


def crc_arc(data: "Bytes", crc: int = 0) -> int:
    """CRC-16 with the polynomial 0x8005, reflected."""
    if len(data) >= _FOLD_FROM_BYTES and hasattr(int, "bit_count"):
        return _reflected(_ARC_TABLE, _fold_arc(data, crc), 0)
    return _reflected(_ARC_TABLE, data, crc)


def _fold_arc(data: "Bytes", crc: int) -> bytes:
    """Fifteen bytes with the same CRC-ARC as `data`, found with a few big-integer operations.

    The polynomial is (x + 1) * T, with T = x^15 + x + 1. For m a power of two, T^m is
    x^15m + x^m + 1, so modulo T a bit may be replaced by the two that come 14m and 15m later.
    Modulo x + 1 only the parity counts, and adding T itself corrects that.
    """
    message = int.from_bytes(data, "little") ^ crc
    parity = message.bit_count() & 1
    length = 8 * len(data)
    m = 1 << (length // 15).bit_length()
    while m >= 8:
        count = min(14 * m, length - 15 * m)
        if count <= 0:
            m >>= 1
            continue
        head = message & ((1 << count) - 1)
        message = (message >> count) ^ ((head ^ (head << m)) << (14 * m - count))
        length -= count
    if message.bit_count() & 1 != parity:
        message ^= 0xC001 << (length - 16)
    return message.to_bytes(length // 8, "little")
