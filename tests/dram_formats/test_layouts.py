import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import dram_formats
from kneron_mdl.core.chips import CHIPS
from kneron_mdl.dram_formats.layouts import LAYOUTS, PARTIAL_SUMS
from kneron_mdl.parser.model import Tensor

ALL = [(chip.name, name) for chip in CHIPS for _, name in chip.formats if name != PARTIAL_SUMS]


def tensor(layout, shape, **fields):
    return Tensor("t", shape, layout, **{"radix": (0,), "scale": (1.0,), **fields})


def slot(chip, name, shape, n, c, h, w):
    _, channels, height, width = shape
    align, group = LAYOUTS[name].columns, LAYOUTS[name].channels
    align = 16 if chip == "KL520" else align
    width, groups = -(-width // align) * align, -(-channels // group)
    if "COMPACT" in name:
        return ((n * height + h) * width + w) * groups * group + c
    if chip == "KL520":
        line = (n * height + h) * groups + c // group
    elif chip == "KL730" and group == 16:
        line = (c // group * shape[0] + n) * height + h
    else:
        line = (n * groups + c // group) * height + h
    return (line * width + w) * group + c % group


def store(buffer, name, position, value):
    if "HL" in name:
        offset = position // 16 * 32 + position % 16
        buffer[offset], buffer[offset + 16] = value >> 1 & 0x7F, value >> 8 & 0xFF
    else:
        data = np.array(value, LAYOUTS[name].dtype).tobytes()
        buffer[position * len(data) : (position + 1) * len(data)] = data


@pytest.mark.parametrize(("chip", "name"), ALL)
def test_each_element_is_where_the_formula_says(chip, name):
    rng = np.random.default_rng(0)
    channels = (1, 3, 4) if chip == "KL730" and LAYOUTS[name].channels == 4 else (3, 16, 21)
    for shape in zip((1, 1, 2), channels, (9, 2, 2), (17, 2, 3), strict=True):
        described = tensor(name, shape)
        dtype = dram_formats.stored_dtype(described)
        q = (
            rng.integers(-128, 128, shape)
            if dtype == "i1"
            else rng.integers(-16384, 16384, shape) * 2
        )
        expected = bytearray(dram_formats.packed_size(described, chip))
        for index in np.ndindex(shape):
            store(expected, name, slot(chip, name, shape, *index), int(q[index]))
        assert dram_formats.pack(q, described, chip) == expected
        found = dram_formats.unpack(bytes(expected) + b"more", described, chip)
        np.testing.assert_array_equal(found, q.astype(dtype), strict=True)


def test_hl_keeps_seven_low_bits_so_that_values_are_not_halved():
    described = tensor("16W1C8BHL", (1, 1, 1, 3))
    data = dram_formats.pack([[[[0x1234, -1, -32768]]]], described, "KL630")
    assert data[:3] + data[16:19] == bytes.fromhex("1a7f00 12ff80")
    data[0] |= 0x80
    assert dram_formats.decode(data, described, "KL630").ravel().tolist() == [0x1234, -2, -32768]


@pytest.mark.parametrize(("chip", "expected"), [("KL720", -3), ("KL730", -4)])
def test_bit_0_of_plain_16_bit_values(chip, expected):
    described = tensor("8W1C16B", (1, 1, 1, 1))
    assert dram_formats.unpack(b"\xfd\xff" * 8, described, chip).item() == expected
    assert dram_formats.pack([[[[-3]]]], described, chip)[0] == expected & 0xFF


@pytest.mark.parametrize(
    ("described", "chip", "message"),
    [
        (tensor(PARTIAL_SUMS, (1, 1, 1, 1)), "KL730", "byte order is not public"),
        (tensor("2W8C8B", (1, 1, 1, 1)), "KL720", "unknown layout"),
        (tensor("1W16C8B", (1, 1, 1, 1)), "KL520", "KL520 has no layout"),
        (tensor("16W1C8B", (1, 1, 1, 1)), "KL540", "none that is public"),
        (tensor("16W1C8B", (1, 0, 1, 1)), "KL520", "positive length"),
        (tensor("16W1C8B", (4, 4)), "KL520", "N, C, H, W"),
        (tensor("16W1C8B", (1, 9999, 9999, 9999)), "KL520", "the limit"),
        (tensor("16W1C8B", (1, 2, 2, 2)), "KL520", "only 32"),
        (tensor("4W4C8B", (1, 5, 2, 2)), "KL730", "needs strides"),
        (tensor("RAW8B", (1 << 20, 1 << 20), strides=(0, 0)), "KL730", "overlap"),
        (tensor("RAW8B", (2, 2), strides=(1,)), "KL730", "do not suit"),
        (tensor("1W16C8B", (2, 2), strides=(4, 2)), "KL730", "no channel axis"),
    ],
)
def test_refusals(described, chip, message):
    with pytest.raises(km.Error, match=message):
        dram_formats.unpack(bytes(32), described, chip)


@given(
    st.sampled_from(sorted(LAYOUTS)),
    st.lists(st.tuples(st.integers(1, 18), st.integers(0, 3)), min_size=1, max_size=3),
    st.randoms(use_true_random=False),
)
def test_any_strides_round_trip(name, axes, random):
    shape, strides, reach = [length for length, _ in axes], [0] * len(axes), 1
    for axis in random.sample(range(len(axes)), len(axes)):
        strides[axis], reach = reach, reach * (shape[axis] + axes[axis][1] + (shape[axis] == 1))
    described = tensor(name, tuple(shape), strides=tuple(strides))
    q = (np.arange(np.prod(shape)) * 2).reshape(shape).astype(dram_formats.stored_dtype(described))
    data = dram_formats.pack(q, described, "KL730")
    np.testing.assert_array_equal(dram_formats.unpack(data, described, "KL730"), q)
