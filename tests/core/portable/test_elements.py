from binascii import unhexlify

from kneron_mdl.core import elements, kl520_knots
from kneron_mdl.core.chips import KL520, KL630, KL720, KL730
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.core.layouts import SlotMap, tensor_bytes
from kneron_mdl.core.program import Memory
from tests.core.portable.helpers import raised

TWELVE = ((1, 2, 2, 3), list(range(1, 13)))
WIDE = ((1, 1, 1, 3), [0x1234, -2, -32768])
# The start of each 16-byte entry; the rest is zero.
KNOWN = (
    ("16W1C8B", KL520, TWELVE, "010203 070809 040506 0a0b0c"),
    ("16W1C8B", KL720, TWELVE, "010203 040506 070809 0a0b0c"),
    ("4W4C8B", KL720, TWELVE, "01070000020800000309 040a0000050b0000060c"),
    ("4W4C8B", KL520, TWELVE, "01070000020800000309 00 00 00 040a0000050b0000060c 00 00 00"),
    ("1W16C8B", KL630, TWELVE, "0107 0208 0309 040a 050b 060c"),
    ("1W16C8B_CH_COMPACT", KL730, TWELVE, "0107 0208 0309 040a 050b 060c"),
    ("8W1C16B", KL720, WIDE, "3412feff0080"),
    ("16W1C8BHL", KL630, WIDE, "1a7f 12ff80"),
    ("4W4C8BHL", KL730, WIDE, "1a0000007f 12000000ff00000080"),
)


def test_known_bytes_in_both_directions():
    for layout, chip, (shape, numbers), text in KNOWN:
        expected = b"".join(unhexlify((entry + "0" * 32)[:32]) for entry in text.split())
        placement = SlotMap(layout, shape, chip)
        buffer = bytearray(placement.size_bytes)
        for index, number in zip(elements.indices(shape), numbers):
            elements.write(buffer, placement, index, number)
        assert buffer == expected
        assert [elements.read(expected, placement, i) for i in elements.indices(shape)] == numbers


def test_nothing_outside_the_tensor_the_buffer_or_the_range_is_touched():
    placement = SlotMap("16W1C8B", (1, 2, 2, 3), KL720)
    buffer = bytearray(64)
    for index in ((0, 0, 0, 3), (0, -1, 0, 0), (0, 0, 0)):
        raised(IndexError, elements.read, buffer, placement, index)
    raised(FormatError, elements.read, buffer[:40], placement, (0, 1, 1, 0))
    raised(InputError, elements.write, buffer, placement, (0, 0, 0, 0), 128)


def test_unknown_layouts_have_no_size():
    raised(UnsupportedError, SlotMap, "PS_1W16C24B", (1, 1, 1, 1), KL630)
    assert tensor_bytes("8W1C16B", (1, 1, 1, 1), KL520) is None
    assert tensor_bytes("16W1C8B", (1, 0, 1, 1), KL520) is None


def test_dequantising_gives_what_a_board_printed():
    scale = elements.float32(0.9795433)
    printed = ["%.6g" % elements.dequantize(q, scale, 6) for q in (-20, 27, -8, 83)]
    assert printed == ["-0.319026", "0.430685", "-0.12761", "1.32396"]
    assert elements.dequantize(3, 1.0, -2) == 12
    for scale, radix in ((0.0, 0), (float("nan"), 0), (1.0, 5000), (1e-38, -100)):
        raised(FormatError, elements.dequantize, 1, scale, radix)


def test_top_k():
    numbers = [float("nan"), 1, 7, 3, 7, -2]
    assert elements.top_k(iter(numbers), 3) == [(2, 7), (4, 7), (3, 3)]
    assert len(elements.top_k(numbers, 9)) == 5
    assert elements.top_k(numbers, 0) == []


def upsampled(op_type, rows, after):
    """The rows that a knot makes of one channel, over an output buffer full of old bytes."""
    source = b"".join(bytes(row) + bytes(16 - len(row)) for row in rows)
    memory = Memory(bytearray(source + b"\xee" * 16 * after[0]), 0x100)
    target = 0x100 + len(source)
    kl520_knots.run(op_type, memory, 0x100, (1, len(rows), len(rows[0])), target, (1,) + after)
    return [list(memory.read(target + 16 * row, after[1])) for row in range(after[0])]


def test_the_kl520_knots():
    rows = [[1, 2], [3, 4]]
    assert upsampled(100, rows, (4, 4)) == [[1, 1, 2, 2]] * 2 + [[3, 3, 4, 4]] * 2
    assert upsampled(100, rows, (3, 5)) == [[1, 1, 1, 2, 2]] * 2 + [[3, 3, 3, 4, 4]]
    assert upsampled(102, rows, (3, 3)) == [[1, 0, 2], [0, 0, 0], [3, 0, 4]]
    raised(UnsupportedError, upsampled, 101, rows, (4, 4))
