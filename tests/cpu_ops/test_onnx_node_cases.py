"""Every built-in operator against the node test cases that ship with ONNX."""

import importlib
import pkgutil
import warnings
from functools import cache
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

from kneron_mdl import cpu_ops
from kneron_mdl.graph import Operator

# Checked against ONNX Runtime instead.
WITHOUT_CASES = {"GlobalLpPool"}
MODULES = {"Range": "rangeop", "BatchNormalization": "batchnorm"}
MODULES |= {"InstanceNormalization": "instancenorm"}
MODULES |= {"GreaterOrEqual": "greaterequal", "LessOrEqual": "lessequal"}
LEFT_OUT = (
    "training",
    # Counts what ceil_mode adds as padding, against ONNX's other cases and ONNX Runtime.
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):  # ONNX has corrected these since
    LEFT_OUT += ("l2normalization_axis_0", "scales_linear_align", "scales_cubic_align")


def module_of(op_type):
    wanted = MODULES.get(op_type), op_type.lower()  # their names differ between releases
    for module in pkgutil.iter_modules(node_cases.__path__):
        if module.name.replace("_", "") in wanted:
            return f"{node_cases.__name__}.{module.name}"
    return None


@cache
def recorded_cases():
    """Run ONNX's generators for our operators only, without building a model for each case."""
    cases = {}

    def record(node, inputs, outputs, name, opset_imports=None, **tolerances):
        opset = opset_imports[0].version if opset_imports else None
        opset = opset or onnx.defs.get_schema(node.op_type).since_version
        arrays = [list(map(plain_array, values)) for values in (inputs, outputs)]
        if all(x is not None for xs in arrays for x in xs):
            case = (name, type(node).FromString(node.SerializeToString()), opset, *arrays)
            cases.setdefault(node.op_type, []).append(case)

    with mock.patch.object(node_cases, "expect", record), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in filter(None, map(module_of, cpu_ops.operator_names())):
            importlib.import_module(name)
    return cases


def plain_array(x):
    """A copy, or None for a sequence, a string, or a type that numpy lacks."""
    if isinstance(x, onnx.TensorProto):
        x = onnx.numpy_helper.to_array(x)
    if isinstance(x, np.ndarray | np.generic) and x.dtype.type.__module__ == "numpy":
        return np.array(x) if x.dtype.kind in "biuf" else None
    return None


def operator_of(node, opset):
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    for name, value in attributes.items():
        if isinstance(value, onnx.TensorProto):
            attributes[name] = onnx.numpy_helper.to_array(value)
    return Operator(
        "node", tuple(node.input), tuple(node.output), node.op_type, attributes, "", opset
    )


@pytest.mark.parametrize("op_type", sorted(set(cpu_ops.operator_names()) - WITHOUT_CASES))
def test_operator_passes_the_onnx_cases(op_type):
    cases = [c for c in recorded_cases().get(op_type, []) if not any(w in c[0] for w in LEFT_OUT)]
    assert cases
    failures = []
    for name, node, opset, inputs, outputs in cases:
        given = iter(inputs)
        operands = [next(given).copy() if operand else None for operand in node.input]
        try:
            results = cpu_ops.run_operator(operator_of(node, opset), operands)
            for result, expected in zip(results, outputs, strict=True):
                assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
                loose = expected.dtype == np.float16
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(result, expected, 5e-3 if loose else 1e-3, 1e-6)
                else:
                    np.testing.assert_array_equal(result, expected)
            for operand, original in zip(
                (x for x in operands if x is not None), inputs, strict=True
            ):
                np.testing.assert_array_equal(operand, original)
        except Exception as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)
