"""Seeded networks of the operators that the chips lack, through the whole compiler."""

import os

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.export import to_onnx
from kneron_mdl.compiler.targets import TARGETS
from kneron_mdl.npu_sim.lint import lint
from tests.compiler.networks import Net, run_onnx, snr
from tests.compiler.random_networks import random_network

SEEDS = 300 if os.environ.get("HYPOTHESIS_PROFILE") == "thorough" else 15

pytestmark = pytest.mark.filterwarnings("error::kneron_mdl.KneronWarning")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_it_agrees_with_onnx_runtime_and_is_equal_on_all_engines(seed, target):
    net = random_network(seed)
    model, inputs = net.model(), net.samples(3)
    (wanted,) = run_onnx(model, inputs)
    rewritten = to_onnx(compiler.import_model(model, target=target))
    assert snr(run_onnx(rewritten, inputs), wanted) > 80

    assert compiler.check_model(model, target=target).problem is None
    nef = compiler.compile_model(model, net.samples(16), target=target).nef
    # No real KL720 stream has a stride of 3, so that gets a warning.
    assert [x for x in lint(km.load(nef).model()) if "rule C4" not in x.message] == []
    results = []
    for engine in ("reference", "numpy", "native"):
        with km.Session(nef, engine=engine, threads=1) as session:
            results += session.run(inputs.reshape(-1, *session.inputs[0].shape[1:]))
    assert snr(results[0], wanted) > 15
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [9, 12, 20])
def test_the_shifted_copies_of_a_dilated_kernel_are_lifted_apart(rows, target):
    net = Net((1, 3, rows, 8))
    net.conv(8, 4, x=net.conv(3, 8), dilations=[6, 6], pads=[6] * 4)
    nef, x = compiler.compile_model(net.model(), net.samples(2), target=target).nef, net.samples(1)
    fast, plain = (km.Session(nef, engine=engine).run(x) for engine in ("numpy", "reference"))
    np.testing.assert_array_equal(fast, plain)
