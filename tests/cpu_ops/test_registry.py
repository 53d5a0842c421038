import subprocess
import sys

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import cpu_ops
from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.cpu_ops.table import support_table
from tests.cpu_ops.knots import kl520_knot, knot, tensor
from tests.cpu_ops.runtimes import ours
from tests.docs.pages import examples

SHAPE = (1, 1, 1, 2)
STORED = np.array([10, -20], np.int8).reshape(SHAPE)


def run(made, target="KL720"):
    return cpu_ops.run_knot_arrays(made, target, [STORED])[0].ravel().tolist()


def mystery(kind, **more):
    return knot("Mystery", [tensor(SHAPE)], [tensor(SHAPE)], {"id": 3, "type": kind}, **more)


def test_a_mystery_knot_finds_its_routine_by_type_before_the_general_one():
    with pytest.raises(km.UnsupportedError, match=r"register\('Gain'"):
        run(mystery("Gain"))
    cpu_ops.register("Gain", lambda x, gain: x * gain)
    cpu_ops.register(operator_code("Mystery"), lambda x, id: x * id)
    assert run(mystery("Gain", weights=[2])) == [20, -40]
    assert run(mystery("Other")) == [30, -60]


def test_legacy_numbers_and_unknown_codes_can_be_registered():
    @cpu_ops.register(101)
    def bilinear(x, output_shapes):
        return np.full(output_shapes[0], x.mean())

    assert run(kl520_knot(101, SHAPE[1:], (1, 1, 3)), "KL520") == [-5] * 3
    cpu_ops.register(12345, np.negative)
    assert run(knot("unknown(12345)", [tensor(SHAPE)], [tensor(SHAPE)])) == [-10, 20]


def test_a_registered_routine_replaces_the_built_in_one_until_it_is_removed():
    relu = knot("Relu", [tensor(SHAPE)], [tensor(SHAPE)])
    cpu_ops.register("Relu", lambda x, **options: x)
    assert run(relu) == [10, -20]
    cpu_ops.unregister("Relu")
    assert run(relu) == [10, 0]
    with pytest.raises(km.InputError):
        cpu_ops.unregister("Relu")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: None, "did not return numbers"),
        (lambda x: np.zeros(5), r"gives the shape \(5,\)"),
        (lambda x: (), "gives 0"),
    ],
)
def test_a_faulty_routine_fails_with_our_error(function, message):
    cpu_ops.register("Faulty", function)
    with pytest.raises(km.Error, match=message):
        run(mystery("Faulty"))


def test_unknown_operators_attributes_and_modes_are_refused():
    for op_type, attributes, message in (
        ("Nothing", {}, "no routine"),
        ("Relu", {"alpha": 1}, "attribute 'alpha'"),
        ("DepthToSpace", {"blocksize": 1, "mode": "RCD"}, "mode 'RCD'"),
    ):
        with pytest.raises(km.UnsupportedError, match=message):
            ours(op_type, [STORED], attributes)


def test_the_support_table_has_a_row_for_each_kind_of_operator():
    rows = support_table().splitlines()
    assert ["Softmax," in row for row in rows if "KL720" in row] == [True]
    assert ["LSTM" in row for row in rows if "once registered" in row] == [True]


def test_the_example_in_the_docs_works():
    exec(examples("sessions", "Your own operators")[0], {})
    assert run(mystery("SignedSquare")) == [5, -20]


def test_the_operators_load_only_when_one_is_needed():
    code = "import sys, kneron_mdl.cpu_ops; sys.exit(any('.resize' in m for m in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
