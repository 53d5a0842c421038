"""Files from TensorFlow's converter, against what its own interpreter gave for them."""

from pathlib import Path

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.export import to_onnx
from tests.compiler.networks import run_onnx, snr
from tests.compiler.tflite_files import one_operation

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


def test_open_sizes_are_asked_for():
    model = one_operation("RELU", (1, 1, 1, 3), signature=(-1, -1, -1, 3))
    with pytest.raises(km.InputError, match=r"\?x\?x\?x3.*--input-shape.*1x224x224x3"):
        compiler.compile_model(model, INPUTS)
    nef = compiler.compile_model(model, INPUTS, compiler.CompileOptions(INPUTS[:1].shape)).nef
    assert km.load(nef).model().inputs[0].shape == (1, 3, *INPUTS.shape[1:3])


@pytest.mark.parametrize(("approximate", "at_2"), [(False, 1.9544997), (True, 1.9545977)])
def test_gelu_in_both_forms(approximate, at_2):
    model = one_operation("GELU", (1, 2), Approximate=approximate)
    (got,) = km.Session(model, device="cpu").run(np.float32([[2, -2]]))
    np.testing.assert_allclose(got, [[at_2, at_2 - 2]], atol=1e-6)


def test_a_range_from_zero_after_a_transposed_convolution_is_a_relu():
    builder, taps = compiler.Builder(), np.float32([1, -1, 0.5, 9]).reshape(1, 2, 2, 1)
    x = builder.add_operand((1, 1, 1, 1))
    y = builder.add_operand((1, 2, 2, 1), "int8", scale=2 / 255, zero_point=-128)
    operands = [builder.add_constant(np.array([1, 2, 2, 1])), builder.add_constant(taps), x]
    builder.add_operation("TRANSPOSE_CONV", operands, [y], strides=(2, 2))
    builder.identify_inputs_and_outputs([x], [y])
    (got,) = run_onnx(to_onnx(builder.finish()), np.ones((1, 1, 1, 1), np.float32))
    np.testing.assert_allclose(got.ravel(), [1, 0, 0.5, 2], rtol=1e-6)


def test_bytes_that_are_cast_and_scaled_stay_channels_last():
    """As in MoveNet, whose decoder also divides integers and gathers by them."""
    builder = compiler.Builder()
    pixels = builder.add_operand((1, 4, 5, 3), "uint8")
    x = builder.apply("SUB", builder.apply("CAST", pixels), np.float32([100, 110, 120]))
    heat = builder.apply("CONV_2D", x, np.ones((1, 1, 1, 3), np.float32))
    best, row, column = (builder.add_operand((1,), "int32") for _ in range(3))
    flat = builder.apply("RESHAPE", heat, shape=(1, 20))
    builder.add_operation("ARG_MAX", [flat, builder.add_constant(np.int32(1))], [best])
    for kind, result in (("FLOOR_DIV", row), ("FLOOR_MOD", column)):
        builder.add_operation(kind, [best, builder.add_constant(np.int32(5))], [result])
    place = builder.apply("PACK", row, column, axis=1)
    peak = builder.apply("GATHER_ND", builder.apply("RESHAPE", heat, shape=(4, 5)), place)
    builder.identify_inputs_and_outputs([pixels], [place, peak])
    picture = np.zeros((1, 4, 5, 3), np.uint8)
    picture[0, 2, 3] = 200
    results = km.Session(builder.finish(), device="cpu").run(picture)
    assert [array.tolist() for array in results] == [[[2, 3]], [270]]
    assert compiler.check_model(builder).problem is None
