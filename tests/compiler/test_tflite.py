"""Files from TensorFlow's converter, against what its own interpreter gave for them."""

from pathlib import Path

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.export import to_onnx
from tests.compiler.networks import run_onnx, snr

DATA = Path(__file__).parent / "data"
with np.load(DATA / "expected.npz") as archive:
    EXPECTED = dict(archive)
INPUTS = EXPECTED["pixels"] / np.float32(255)


def expected(name):
    return [array for key, array in EXPECTED.items() if key.rpartition("_")[0] == name]


@pytest.mark.parametrize(
    ("name", "least"), [("float", 100), ("float16", 100), ("miscellany", 100), ("int8", 24)]
)
def test_the_imported_graph_gives_the_interpreters_results(name, least):
    results = run_onnx(to_onnx(compiler.import_model(DATA / f"{name}.tflite")), INPUTS[:3])
    for got, wanted in zip(results, expected(name), strict=True):
        assert got.shape == wanted.shape
        assert snr(got, wanted) > least


@pytest.mark.parametrize("name", ["float", "int8"])
def test_the_compiled_model_follows_the_interpreter(name):
    result = compiler.compile_model(DATA / f"{name}.tflite", INPUTS[3:])
    (model,) = result.models.values()
    assert [verdict.op_type for verdict in model.cut] == ["SOFTMAX"]
    with km.Session(result.nef) as session:
        results = session.run(INPUTS[:3].transpose(0, 3, 1, 2))
    for got, wanted in zip(results, expected(name), strict=True):
        if wanted.ndim == 3:
            powers = np.exp(got.reshape(wanted.shape))
            assert snr(powers / powers.sum(axis=-1, keepdims=True), wanted) > 18
        else:
            assert snr(got.transpose(0, 2, 3, 1), wanted) > 18


def test_calibration_may_be_channels_first_or_last():
    layouts = (INPUTS, INPUTS.transpose(0, 3, 1, 2))
    first, second = (compiler.compile_model(DATA / "float.tflite", x).nef for x in layouts)
    assert first == second


def test_check_speaks_of_the_files_own_operations():
    verdicts = compiler.check(DATA / "float.tflite")
    assert [verdict.place for verdict in verdicts].count("knot") == 1
    places = {verdict.op_type: verdict.place for verdict in verdicts if verdict.place != "knot"}
    assert places.pop("SOFTMAX") == "host"
    assert {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "MEAN"} <= places.keys()
    assert set(places.values()) == {"npu"}


def test_a_file_that_is_cut_short_says_so():
    with pytest.raises(km.FormatError, match="cut short"):
        compiler.import_model((DATA / "float.tflite").read_bytes()[:5000])
