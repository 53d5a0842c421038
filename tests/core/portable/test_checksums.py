import io

from kneron_mdl.core import checksums
from kneron_mdl.core.errors import FormatError
from tests.core.portable.helpers import raised, ticks

CRCS = (
    (checksums.crc32, 0xCBF43926),
    (checksums.crc_arc, 0xBB3D),
    (checksums.crc_xmodem, 0x31C3),
)


def noise(count):
    numbers = ticks(count)
    return bytes(next(numbers) & 255 for _ in range(count))


def test_the_published_check_values():
    for crc, expected in CRCS:
        assert crc(b"123456789") == expected
        assert crc(memoryview(b"6789"), crc(bytearray(b"12345"))) == expected
        assert crc(b"") == 0


def test_crc_arc_equals_its_definition_at_every_length():
    for length in list(range(56, 130)) + [239, 240, 241, 4108]:
        data = noise(length)
        expected = length
        for byte in data:
            expected ^= byte
            for _ in range(8):
                expected = (expected >> 1) ^ (0xA001 if expected & 1 else 0)
        assert checksums.crc_arc(data, length) == expected


def test_crc32_without_the_optional_built_in():
    built_in = checksums.binascii
    checksums.binascii = None
    try:
        assert checksums.crc32(b"6789", checksums.crc32(b"12345")) == 0xCBF43926
    finally:
        checksums.binascii = built_in


def test_streaming_a_range_of_a_file():
    data = noise(1500)
    assert checksums.crc32_stream(io.BytesIO(data), 7, 1300) == checksums.crc32(data[7:1307])
    assert "cut short" in raised(FormatError, checksums.crc32_stream, io.BytesIO(data), 7, 1500)
