"""Old opsets and odd geometry, which ONNX's own cases leave out, against ONNX Runtime."""

from importlib.metadata import version

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.cpu_ops.runtimes import onnx_runtime, ours

X = np.random.default_rng(0).normal(size=(2, 4, 7, 9)).astype(np.float32)
SCALES = np.array([1, 1, 2, 3], np.float32)


def agree(op_type, operands, attributes, opset=13, count=1):
    case = (op_type, operands, attributes, opset, count)
    for result, expected in zip(ours(*case), onnx_runtime(*case), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, 1e-4, 2e-5)


@pytest.mark.parametrize(
    ("op_type", "constants", "attributes", "opset"),
    [
        ("Softmax", [], {}, 11),
        ("Softmax", [], {"axis": -2}, 11),
        ("LogSoftmax", [], {"axis": 2}, 11),
        ("Hardmax", [], {}, 11),
        ("Clip", [], {"min": -0.5}, 10),
        ("Pad", [], {"pads": [0, 0, 1, -2, 0, 0, 3, 1], "value": 1.5}, 10),
        ("Slice", [], {"starts": [1, -4], "ends": [3, 99], "axes": [1, 3]}, 9),
        ("Slice", [[-99], [-999], [3], [-1]], {}, 13),
        ("Unsqueeze", [], {"axes": [0, -1]}, 11),
        ("ReduceSum", [], {"axes": [1, -1], "keepdims": 0}, 11),
        ("Upsample", [SCALES], {"mode": "linear"}, 9),
        ("Upsample", [], {"scales": SCALES.tolist()}, 7),
        ("Resize", [SCALES], {}, 10),
        ("GlobalLpPool", [], {"p": 3}, 13),
        ("LRN", [], {"size": 3, "alpha": 0.5}, 13),
    ],
)
def test_older_forms(op_type, constants, attributes, opset):
    agree(op_type, [X, *map(np.asarray, constants)], attributes, opset)


OLDER_RUNTIME = pytest.mark.xfail(
    tuple(map(int, version("onnxruntime").split(".")[:2])) < (1, 24),
    reason="the last ONNX Runtime for Python 3.10 differs from later ones in padding and ties",
)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@OLDER_RUNTIME
@given(pairs(2, 3), pairs(1, 3), pairs(1, 2), pairs(0, 1), pairs(0, 1), pairs(0, 1))
def test_windows(kernel, strides, dilations, before, after, flags):
    geometry = {"strides": strides, "dilations": dilations, "pads": before + after}
    pool = geometry | {"kernel_shape": kernel, "ceil_mode": flags[0]}
    agree("MaxPool", [X], pool, 19, count=2)
    agree("AveragePool", [X], pool | {"count_include_pad": flags[1]}, 19)
    weights = np.random.default_rng(1).normal(size=(4, 2, *kernel)).astype(np.float32)
    for op_type in ("Conv", "ConvTranspose"):
        agree(op_type, [X, weights, X[0, :, 0, 0]], geometry | {"group": 2})


@OLDER_RUNTIME
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    pairs(2, 30),
)
@example("nearest", "asymmetric", "round_prefer_ceil", [2, 2])
def test_resize(mode, transform, rounding, size):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    agree(
        "Resize", [X, None, None, np.array([2, 4, *size])], attributes | {"nearest_mode": rounding}
    )
