import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl.dram_formats import as_stored, dequantize, quantize
from kneron_mdl.parser.model import Tensor

pytestmark = [pytest.mark.usefixtures("each_implementation"), pytest.mark.filterwarnings("error")]


def tensor(layout="RAW8B", radix=(2,), scale=(1.0,), shape=(1,), **fields):
    return Tensor("t", shape, layout, radix, scale, **fields)


def test_ties_and_limits():
    below_tie = np.nextafter(np.float32(0.125), np.float32(0))
    x = [0.625, -0.625, 0.875, below_tie, 40, -40, np.inf, -np.inf, 1e300, 3e38]
    limits = [127, -128, 127, -128, 127, 127]
    assert quantize(x, tensor()).tolist() == [2, -2, 4, 0, *limits]
    assert quantize(x, tensor(), "away").tolist() == [3, -3, 4, 0, *limits]


def test_16_bit_limits():
    x = [1e9, -1e9, -0.75]
    assert quantize(x, tensor("8W1C16B")).tolist() == [32767, -32768, -3]
    assert quantize(x, tensor("16W1C8BHL")).tolist() == [32766, -32768, -4]


@pytest.mark.parametrize("layout", ["RAW8B", "RAW16B", "RAW_FLOAT"])
def test_nan_is_refused_wherever_it_is(layout):
    for position in (0, 70_000, -1):
        x = np.zeros(140_001, np.float32)
        x[position] = np.nan
        with pytest.raises(km.InputError, match="NaN"):
            quantize(x, tensor(layout))


def test_factors_follow_their_axis_in_a_batch():
    described = tensor(radix=(0, 1, -1), scale=(3.0,), shape=(1, 2, 3, 2), quantized_axis=2)
    q = quantize(np.full((4, 2, 3, 2), 2.0), described)
    assert (q == np.array([6, 12, 3])[:, None]).all()
    assert (dequantize(q, described) == 2).all()
    with pytest.raises(km.InputError, match="shape"):
        quantize(np.zeros((1, 2, 2, 2)), described)


def test_a_real_board_s_printed_values():
    described = tensor(radix=(6,), scale=(0.9795433,))
    real = dequantize(np.array([-20, 27, -8, 83], np.int8), described)
    assert [f"{value:g}" for value in real] == ["-0.319026", "0.430685", "-0.12761", "1.32396"]


def test_raw_floats_are_unchanged():
    described = tensor("RAW_FLOAT")
    assert dequantize(quantize([-0.3], described), described) == np.float32(-0.3)


@pytest.mark.parametrize(
    "described",
    [tensor(scale=(0.0,)), tensor(scale=(np.nan,)), tensor(radix=(1 << 40,)), tensor(radix=(1, 2))],
)
def test_unsound_factors(described):
    with pytest.raises(km.FormatError):
        quantize([1.0], described)


@pytest.mark.parametrize("values", [[128], [-129], [0.5], ["1"]])
def test_integers_are_never_wrapped(values):
    with pytest.raises(km.InputError):
        as_stored(values, tensor())
