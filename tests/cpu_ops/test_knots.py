"""Knots of a FlatBuffers setup.bin or a KNE, from DRAM bytes to DRAM bytes."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import cpu_ops, dram_formats
from kneron_mdl.core.chips import KL720
from tests.cpu_ops.knots import knot, tensor
from tests.cpu_ops.runtimes import onnx_runtime

SHAPE = (1, 4, 3, 6)
GAIN = np.array([0.5, -1, 2, 1.5], np.float32).reshape(4, 1, 1)
POOL = {"kernel_shape": (1, 2), "strides": (1, 2), "pads": (), "ceil_mode": 0}
RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.25)


def softmax(x, axes):
    return np.exp(x) / np.exp(x).sum(axes, keepdims=True)


# Operator, options as the parser gives them, constant operands, and what it must compute.
CASES = [
    ("Add", {}, [GAIN], lambda x: x + GAIN),
    ("Sub", {}, [GAIN], lambda x: x - GAIN),
    ("Mul", {}, [GAIN], lambda x: x * GAIN),
    ("Div", {}, [GAIN], lambda x: x / GAIN),
    ("Exp", {}, [], np.exp),
    ("Sqrt", {}, [], np.sqrt),
    ("Cast", {"to": 6}, [], lambda x: x),
    ("Reshape", {}, [], lambda x: x.reshape(1, 12, 6, 1)),
    ("Expand", {}, [], lambda x: x.repeat(2, 0)),
    ("Softmax", {"axis": 1}, [], lambda x: softmax(x, (1, 2, 3))),
    ("Softmax", {"axis": -1}, [], lambda x: softmax(x, 3)),
    ("Gather", {"axis": 3}, [[5, 0, -2]], lambda x: x[..., [5, 0, 4]]),
    ("Transpose", {"perm": (0, 3, 1, 2)}, [], lambda x: x.transpose(0, 3, 1, 2)),
    (
        "InstanceNormalization",
        {"epsilon": 0.25},
        [GAIN.ravel(), [1, 1, 1, 1]],
        lambda x: standardized(x, (2, 3)) * GAIN + 1,
    ),
    ("LpNormalization", {"axis": 1, "p": 1}, [], lambda x: x / x.sum(1, keepdims=True)),
    ("Clip", {"min": 0.0, "max": 2.0}, [], lambda x: x.clip(0, 2)),
    ("Clip", {"min": 0.0, "max": 0.0}, [1, 3], lambda x: x.clip(1, 3)),
    ("HardSigmoid", {"alpha": 0.25, "beta": 0.0}, [], lambda x: (x / 4).clip(0, 1)),
    ("HardSwish", {}, [], lambda x: x * (x + 3).clip(0, 6) / 6),
    ("Dropout", {"ratio": 0.5}, [], lambda x: x),
    ("Flatten", {"axis": 1}, [], lambda x: x.reshape(1, 72, 1, 1)),
    (
        "Pad",
        {"pads": (0, 0, 1, 0, 0, 0, 0, 2), "value": 1.0},
        [],
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 0), (0, 2)], constant_values=1),
    ),
    (
        "Slice",
        {"axes": (3,), "starts": (1,), "ends": (6,), "steps": (2,)},
        [],
        lambda x: x[..., 1::2],
    ),
    ("Slice", {}, [[1], [9.223372e18], [1]], lambda x: x[:, 1:]),
    ("Concat", {"axis": 2}, [np.ones(SHAPE)], lambda x: np.concatenate([x, np.ones(SHAPE)], 2)),
    ("Split", {}, [], lambda x: (x[:, :1], x[:, 1:])),
    ("Upsample", {"mode": "nearest", "vscale": 2.0, "hscale": 1.0}, [], lambda x: x.repeat(2, 2)),
    ("Resize", RESIZE | {"cubic_coeff_a": 0.0}, [], lambda x: x[..., ::2]),
    ("MaxPool", POOL | {"storage_order": 0}, [], lambda x: np.maximum(x[..., ::2], x[..., 1::2])),
    ("AveragePool", POOL, [], lambda x: (x[..., ::2] + x[..., 1::2]) / 2),
    ("ReduceMean", {"axes": (2, 3), "keepdims": 1}, [], lambda x: x.mean((2, 3), keepdims=True)),
    ("ReduceSum", {"axes": (1,), "keepdims": 1}, [], lambda x: x.sum(1, keepdims=True)),
    ("ReduceMax", {"keepdims": 1, "noop_with_empty_axes": 1}, [], lambda x: x),
    ("MatMul", {}, [np.eye(6)[::-1]], lambda x: x[..., ::-1]),
    ("ArgMax", {}, [], lambda x: x.argmax(1, keepdims=True)),
    ("TopK", {}, [], lambda x: (-np.sort(-x)[..., :2], np.argsort(-x, kind="stable")[..., :2])),
    (
        "SpaceToDepth",
        {"blocksize": 3},
        [],
        lambda x: np.concatenate([x[..., h::3, w::3] for h in range(3) for w in range(3)], 1),
    ),
    (
        "LayerNormalization",
        {"axis": 3, "epsilon": 0.25, "stash_type": 0},
        [np.ones(6)],
        lambda x: standardized(x, 3),
    ),
]
SOURCE = tensor(SHAPE, "1W16C8B", radix=(4, 5, 4, 6), scale=(1.25, 1, 0.75, 1))
STORED = np.random.default_rng(0).integers(1, 128, SHAPE).astype(np.int8)


def case_knot(operator, options, weights, function):
    x = dram_formats.dequantize(STORED, SOURCE)
    expected = function(x.astype(np.float64))
    expected = expected if isinstance(expected, tuple) else (expected,)
    outputs = [tensor(y.shape, "RAW_FLOAT") for y in expected]
    return knot(operator, [SOURCE], outputs, options, weights), x, expected


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_a_knot_computes_its_operator_and_so_does_its_onnx_form(case):
    made, x, expected = case_knot(*case)
    buffers = cpu_ops.run_knot(made, "KL720", [dram_formats.pack(STORED, SOURCE, "KL720")])
    form = cpu_ops.knot_operator(made, "KL720")
    operands = [x if isinstance(operand, int) else operand for operand in form.operands]
    exported = onnx_runtime(form.op_type, operands, form.attributes, form.opset, len(expected))
    for buffer, other, wanted in zip(buffers, exported, expected, strict=True):
        np.testing.assert_allclose(np.frombuffer(buffer, "<f4"), wanted.ravel(), 1e-5, 1e-6)
        np.testing.assert_allclose(other, wanted, 1e-5, 1e-6)
    assert cpu_ops.firmware_supports("KL720", made) == (case[0] in KL720.knot_operators.split())
    assert cpu_ops.firmware_supports("KL630", made) is None


def test_the_cases_cover_the_kl720_firmware():
    assert len(KL720.knot_operators.split()) == 14
    assert set(KL720.knot_operators.split()) <= {case[0] for case in CASES}


def row(*values, dtype=np.int8):
    return np.array(values, dtype).reshape(1, 1, 1, -1)


def whole(count, **more):
    return tensor((1, 1, 1, count), radix=(0,), scale=(1.0,), **more)


def test_results_round_ties_to_even_and_saturate():
    made = knot("Div", [whole(6), whole(6)], [whole(6)])
    result = cpu_ops.run_knot_arrays(
        made, "KL720", [row(1, 3, -5, 9, -9, 7), row(2, 2, 2, 0, 0, 1)]
    )
    assert result[0].ravel().tolist() == [0, 2, -2, 127, -128, 7]


def test_a_kne_states_the_order_of_its_operands():
    made = knot("Sub", [whole(2)], [whole(2)], weights=[10], operand_order=("weight", "input"))
    assert cpu_ops.run_knot_arrays(made, "KL730", [row(1, 2)])[0].ravel().tolist() == [9, 8]


@pytest.mark.parametrize(
    ("onnx_shape", "axis_map", "axis"),
    [((1, 3, 6, 4), (0, 3, 1, 2), 1), ((1, 3, 6, 4), (0, 2, 3, 1), 1), ((12, 6), None, 3)],
)
def test_axes_are_those_of_the_source_network(onnx_shape, axis_map, axis):
    ends = [
        tensor(SHAPE, layout, onnx_shape=onnx_shape, onnx_to_npu_axes=axis_map)
        for layout in ("16W1C8B", "RAW_FLOAT")
    ]
    made = knot("Softmax", ends[:1], ends[1:], {"axis": -1})
    expected = softmax(dram_formats.dequantize(STORED, ends[0]), axis)
    np.testing.assert_allclose(cpu_ops.run_knot_arrays(made, "KL720", [STORED])[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("operator", "options", "output", "error", "message"),
    [
        ("KneronResize", {}, SHAPE, km.UnsupportedError, r"register\('KneronResize'"),
        ("LogSoftmax", {}, SHAPE, km.UnsupportedError, "which axis"),
        ("Relu", {}, (1, 4, 6, 3), km.FormatError, "gives the shape"),
        ("Pad", {}, SHAPE, km.FormatError, "make no sense"),
        ("Pad", {"pads": (1 << 20,) * 8}, SHAPE, km.UnsupportedError, "exceeds"),
        ("Expand", {}, (1 << 30, 4, 3, 6), km.UnsupportedError, "exceeds"),
        ("Transpose", {"perm": (0, 1)}, SHAPE, km.InputError, "failed on operands"),
        ("Acos", {}, SHAPE, km.InputError, "Acos knot 'k'.*NaN"),
    ],
)
def test_a_knot_that_cannot_run_says_why(operator, options, output, error, message):
    with pytest.raises(error, match=message):
        cpu_ops.run_knot_arrays(
            knot(operator, [SOURCE], [tensor(output)], options), "KL720", [STORED]
        )


@given(st.data())
def test_damaged_options_raise_only_our_errors(data):
    numbers = st.sampled_from([0, -1, 1, 7, 2**31 - 1, -(2**31)])
    cases = st.sampled_from([case for case in CASES if case[1]])
    for operator, options, weights, function in data.draw(st.lists(cases, min_size=5, max_size=5)):
        made = case_knot(operator, dict(options), weights, function)[0]
        name = data.draw(st.sampled_from(sorted(options)))
        vectors = st.lists(numbers, min_size=2, max_size=2).map(tuple)
        made.options[name] = data.draw(vectors if isinstance(options[name], tuple) else numbers)
        with suppress(km.Error):
            results = cpu_ops.run_knot_arrays(made, "KL720", [STORED])
            assert [result.shape for result in results] == [t.shape for t in made.outputs]


def test_the_knots_of_a_file_that_the_vendors_reader_accepts(shared):
    model = km.load(shared / "oracle/synthetic/kl720_flatbuffers.nef").model(102)
    functions = (
        lambda x: np.where(x < 0, x / 8, x),
        lambda x: x * GAIN[:3],
        lambda x: x.repeat(2, 2).repeat(2, 3),
        lambda x: softmax(x, (1, 2, 3)),
    )
    for made, function in zip(model.cpu_knots, functions, strict=True):
        buffer = np.random.default_rng(0).bytes(made.inputs[0].size)
        expected = function(dram_formats.decode(buffer, made.inputs[0], "KL720"))
        result = cpu_ops.run_knot(made, "KL720", [buffer])
        assert result == [dram_formats.encode(expected, made.outputs[0], "KL720")]
