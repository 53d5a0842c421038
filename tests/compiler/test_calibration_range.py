"""Arrays for calibration, held against the pre-processing that a model is compiled for."""

import pytest

import kneron_mdl as km
from kneron_mdl.compiler import CompileOptions, compile_model
from kneron_mdl.dram_formats import Preprocessing
from tests.compiler.networks import classifier

pytestmark = pytest.mark.filterwarnings("error::kneron_mdl.KneronWarning")


def input_radix(low, high, **options):
    net = classifier()
    samples = (net.samples(4) + 1) / 2 * (high - low) + low
    compiled = compile_model(net.model(), samples, CompileOptions(**options))
    return km.load(compiled.nef).model().inputs[0].radix[0]


def test_the_radix_fits_the_data_or_it_is_an_error():
    assert input_radix(0, 1) == 7
    assert input_radix(0, 1, preprocessing=Preprocessing(resize="corner", normalize="yolo")) == 7
    with pytest.raises(km.InputError, match=r"outside the -0.5 to 0.5 .* give --normalize yolo"):
        input_radix(0, 1, preprocessing=Preprocessing(resize="corner"))
    with pytest.raises(km.InputError, match="--mean and --std"):
        input_radix(0, 255, preprocessing=Preprocessing())


def test_values_that_no_picture_gives_are_named():
    with pytest.warns(km.KneronWarning, match="give --normalize kneron"):
        input_radix(-0.5, 0.5, preprocessing=Preprocessing(normalize="yolo"))
    with pytest.warns(km.KneronWarning, match="check --mean and --std"):
        input_radix(-0.2, 1, mean=0, std=255)
