import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kneron_mdl import native
from kneron_mdl.core.errors import InputError
from tests.graphs import seeds


def test_quantize_rounds_ties_and_saturates(instruction_set):
    below_half = np.nextafter(np.float32(0.125), np.float32(0))
    x = np.tile(np.float32([0.625, 0.875, -0.625, below_half, 40, -40, np.inf, -np.inf]), 11)
    factor = np.float32([4])
    assert native.quantize(x, factor).tolist() == [2, 4, -2, 0, 127, -128, 127, -128] * 11
    away = native.quantize(x, factor, ties_away=True)
    assert away.tolist() == [3, 4, -3, 0, 127, -128, 127, -128] * 11


def test_quantize_takes_a_factor_for_each_channel(instruction_set):
    x = np.random.default_rng(0).normal(0, 30, (2, 3, 9, 37)).astype(np.float32)[..., ::-1]
    factors = np.float32([0.5, 1.7, 3.1])
    expected = np.clip(np.rint(x * factors[:, None, None]), -128, 127).astype(np.int8)
    np.testing.assert_array_equal(native.quantize(x, factors), expected, strict=True)
    with pytest.raises(InputError, match="3 factors"):
        native.quantize(x, factors, axis=2)


def test_quantize_finds_a_nan_anywhere(instruction_set):
    for position in range(150):
        x = np.zeros(150, np.float32)
        x[position] = np.nan
        assert native.quantize(x, np.float32([1])) is None


def _blend(x, samples, axis):
    index, fraction = samples
    x = np.moveaxis(x.astype(np.int32), axis, -1)
    following = x[..., np.minimum(index + 1, x.shape[-1] - 1)]
    return np.moveaxis((x[..., index] * (4096 - fraction) + following * fraction) >> 12, -1, axis)


@given(seed=seeds, channels=st.sampled_from([1, 3, 4, "rgb565"]), shift=st.integers(0, 1))
def test_resize_equals_its_formula(seed, channels, shift):
    rng = np.random.default_rng(seed)
    size, result = rng.integers(1, 50, (2, 2))
    masks = (0xF8, 0xFC, 0xF8) if seed % 2 else (255, 255, 255)
    if channels == "rgb565":
        source = rng.integers(0, 65536, size, np.uint16)
        rgb = np.stack([source >> 11 << 3, (source >> 5 & 63) << 2, (source & 31) << 3], axis=2)
    else:
        source = rng.integers(0, 256, (*size, channels), np.uint8)[::-1]
        rgb = source[:, :, :3] & np.array(masks)
    rows, columns = (
        (rng.integers(0, n, m), rng.integers(0, 4097, m)) for n, m in zip(size, result, strict=True)
    )
    canvas = np.zeros((3, result[0] + 2, result[1] + 2), np.int8)
    native.resize(source, rows, columns, canvas[:, 1:-1, 1:-1], masks, 128, shift)
    expected = (_blend(_blend(rgb, columns, 1), rows, 0).transpose(2, 0, 1) - 128) >> shift
    np.testing.assert_array_equal(canvas, np.pad(expected, ((0, 0), (1, 1), (1, 1))))


@pytest.mark.parametrize(
    ("index", "fraction", "shape"),
    [(4, 0, (3, 1, 1)), (-1, 0, (3, 1, 1)), (0, 4097, (3, 1, 1)), (0, 0, (3, 2, 1))],
)
def test_resize_checks_sizes_before_c_sees_them(index, fraction, shape):
    samples = np.array([index]), np.array([fraction])
    with pytest.raises(InputError):
        native.resize(np.zeros((4, 4, 3), np.uint8), samples, samples, np.zeros(shape, np.int8))
