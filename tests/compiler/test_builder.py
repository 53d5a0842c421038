import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler import Builder
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.graph import Operator
from tests.compiler.networks import run_onnx, snr

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.integers(-127, 128, (4, 1, 1, 3), np.int8)
SCALES = np.array([0.01, 0.02, 0.002, 0.005])
SAMPLES = RANDOM.uniform(-1, 1, (8, 5, 6, 3)).astype(np.float32)
PRODUCTS = SAMPLES @ (WEIGHTS[:, 0, 0].T * SCALES)


def pointwise(set_weights, **result):
    builder = Builder()
    x, weights = (
        builder.add_operand((1, 5, 6, 3), name="x"),
        builder.add_operand((4, 1, 1, 3), "int8"),
    )
    builder.set_per_channel_quantization(weights, SCALES)
    set_weights(builder, weights)
    bias = builder.add_constant(np.array([10, 20, 30, 40], np.int32), scale=0.01, zero_point=20)
    y = builder.add_operand((1, 5, 6, 4), **result)
    builder.add_operation("CONV_2D", [x, weights, bias], [y], padding="same")
    builder.identify_inputs_and_outputs([x], [y])
    return builder


def from_array(builder, operand):
    builder.set_value(operand, WEIGHTS)


def test_quantised_constants_from_an_array_a_path_and_a_descriptor(tmp_path):
    (tmp_path / "weights").write_bytes(b"abc" + WEIGHTS.tobytes())
    with open(tmp_path / "weights", "rb") as file:
        sources = [
            from_array,
            lambda builder, operand: builder.set_value_from_file(operand, tmp_path / "weights", 3),
            lambda builder, operand: builder.set_value_from_file(operand, file.fileno(), 3),
        ]
        for source in sources:
            got = run_onnx(to_onnx(pointwise(source).finish()), SAMPLES)
            assert snr(got, PRODUCTS + np.array([-0.1, 0, 0.1, 0.2])) > 100
    with pytest.raises(km.InputError, match="bytes 4 to 16"):
        pointwise(lambda builder, x: builder.set_value_from_file(x, tmp_path / "weights", 4))


def test_a_range_from_zero_is_a_relu_and_the_result_compiles():
    builder = pointwise(from_array, dtype="uint8", scale=1 / 255)
    graph = builder.finish()
    wanted = (PRODUCTS + np.array([-0.1, 0, 0.1, 0.2])).clip(0, 1).transpose(0, 3, 1, 2)
    for source in (graph, builder):
        with km.Session(compiler.compile_model(source, SAMPLES).nef) as session:
            assert snr(session.run(SAMPLES.transpose(0, 3, 1, 2)), wanted) > 35


def test_operations_may_come_in_any_order():
    builder = Builder()
    x, between, y = builder.add_operand((1, 5, 6, 3)), builder.add_operand(), builder.add_operand()
    builder.add_operation("MAX_POOL_2D", [between], [y], kernel=(5, 6))
    builder.add_operation("MUL", [x, builder.add_constant(0.1)], [between], activation="relu")
    builder.identify_inputs_and_outputs([x], [y])
    got = run_onnx(to_onnx(builder.finish(relax_to_float16=True)), SAMPLES)
    assert snr(got, SAMPLES.max(axis=(1, 2)) * float(np.float16(0.1))) > 120


def test_a_custom_operation_keeps_its_options_and_data():
    builder = Builder()
    x = builder.add_operand((1, 5, 6, 3))
    builder.set_extension_data(x, b"\1\2")
    builder.identify_inputs_and_outputs([x], [builder.apply("com.example.Warp", x, strength=3)])
    (layer,) = builder.finish().layers
    assert isinstance(layer, Operator)
    assert (layer.domain, layer.op_type, layer.attributes["strength"]) == ("com.example", "Warp", 3)
    assert layer.attributes["operand_0_data"].tolist() == [1, 2]


def test_calls_in_the_wrong_state():
    with pytest.raises(km.StateError, match="identify"):
        Builder().finish()
    builder = pointwise(from_array)
    with pytest.raises(km.StateError, match="finish"):
        compiler.import_model(builder)
    builder.finish()
    with pytest.raises(km.StateError, match="finished"):
        builder.add_operand()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.add_operand((1,), "text"), "unknown type"),
        (lambda b: b.add_operand((1,), "float32", scale=1), "only integers"),
        (lambda b: b.add_operand((1,), "int8", scale=0), "positive"),
        (lambda b: b.add_operand((1,), "int8", scale=1, zero_point=200), "zero point"),
        (lambda b: b.set_value(1, np.zeros(5)), "shape"),
        (lambda b: b.set_value(1, np.full(12, 300)), "does not fit"),
        (lambda b: b.set_value(99, 0), "no operand 99"),
        (lambda b: b.set_per_channel_quantization(1, [1, 2]), "2 scales"),
        (lambda b: b.apply("CONVOLVE", 0), "unknown operation"),
        (lambda b: b.apply("CONV_2D", 0, stride=2), "no option 'stride'"),
        (lambda b: [b.apply("CONV_2D", 0, name="lonely"), b.finish()], "lonely"),
        (lambda b: [b.apply("RELU", b.add_operand(name="unset")), b.finish()], "unset"),
        (lambda b: [b.add_operation("RELU", [0], [b.add_operand((1, 2))]), b.finish()], "declared"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(km.InputError, match=message):
        call(pointwise(from_array))


GRID = np.float32([[3, -7, 5], [-1, 4, 9]])


@pytest.mark.parametrize(
    ("kind", "operands", "expected"),
    [
        ("FLOOR_DIV", [np.float32([2])], GRID // 2),
        ("FLOOR_MOD", [np.float32([2])], GRID % 2),
        ("REVERSE_V2", [np.array([1])], GRID[:, ::-1]),
        ("BROADCAST_TO", [np.array([2, 2, 3])], [GRID, GRID]),
        ("ZEROS_LIKE", [], 0 * GRID),
        ("ARG_MIN", [np.array([1])], [1, 0]),
        ("SIGN", [], np.sign(GRID)),
    ],
)
def test_the_operations_of_decoders(kind, operands, expected):
    builder = Builder()
    x = builder.add_operand(GRID.shape)
    builder.identify_inputs_and_outputs([x], [builder.apply(kind, x, *operands)])
    (got,) = run_onnx(to_onnx(builder.finish()), [GRID], batched=True)
    np.testing.assert_array_equal(got[0], expected)
