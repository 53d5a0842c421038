from dataclasses import replace

import numpy as np
import pytest
import torch

import kneron_mdl as km
from kneron_mdl import graph as g
from kneron_mdl.graph.arithmetic import rnd, sat8, sat16


def one(value):
    return np.array([value], np.int32)


def finish(**steps):
    return replace(g.FixedFinish.neutral(1), **steps)


def test_rounding_sends_ties_up_and_negative_shifts_left():
    assert rnd(np.array([-384, -129, -128, 127, 128]), 8).tolist() == [-1, -1, 0, 0, 1]
    assert rnd(np.array([-3, 3, 3]), np.array([1, 1, -4])).tolist() == [-1, 2, 48]


def test_saturation_has_both_limits():
    assert sat8(np.array([-129, -128, 127, 128])).tolist() == [-128, -128, 127, 127]
    assert sat16(np.array([-32769, 32768])).tolist() == [-32768, 32767]


@pytest.mark.parametrize(
    ("sums", "shift", "total"), [([6, 6], 2, 4), ([30000, 10000, -20000], 0, 12767)]
)
def test_sums_are_narrowed_after_every_block(sums, shift, total):
    assert finish(sum_shift=one(shift)).accumulate(map(np.array, sums)).item() == total


@pytest.mark.parametrize(("v", "steps", "result"), [
    (22, {"sum_gain": one(3), "bias": one(1549), "gain": one(3)}, 13800),
    (63, {"bias": one(615), "bias_shift": one(-2), "gain": one(2)}, 10848),
    (-1280, {"scale": g.Multiplier(one(27655), one(14))}, -2161),
    (-100, {"slope": g.Multiplier(one(1024), one(13)), "gain": one(1)}, -24),
    (5000, {"high": one(4095), "gain": one(3)}, 32760),
    (6252, {"global_sum": g.GlobalSum(one(0), g.Multiplier(one(21400), one(20)))}, 128),
])  # fmt: skip
def test_the_steps_of_a_finish(v, steps, result):
    assert finish(bits=16, **steps).apply(np.full((1, 1, 1, 1), v)).item() == result


def test_float_layers_agree_with_pytorch():
    rng = np.random.default_rng(0)
    x, w, b, m = (
        rng.normal(size=s).astype(np.float32) for s in ((2, 4, 9, 8), (6, 2, 3, 2), 6, (3, 48))
    )
    leaky = g.FloatFinish(bias=b, slope=np.full(6, 0.1))
    layers = [
        g.Conv("a", ("x",), ("a",), w, leaky, (2, 1), (1, 0, 1, 0), groups=2),
        g.MaxPool("b", ("a",), ("b",), (3, 3), (2, 2), (1, 1, 1, 1)),
        g.Slice("c", ("b",), ("c",), 1, 3),
        g.Add("d", ("c", "c"), ("d",), g.FloatFinish(high=np.ones(2))),
        g.Concat("e", ("c", "d"), ("e",)),
        g.Dense("y", ("e",), ("y",), m, g.FloatFinish()),
    ]
    graph = g.build_graph({"x": g.Value((1, 4, 9, 8))}, layers, ["y"])
    functions, (tx, tw, tb, tm) = torch.nn.functional, map(torch.from_numpy, (x, w, b, m))
    a = functions.leaky_relu(functions.conv2d(tx, tw, tb, (2, 1), (1, 0), groups=2), 0.1)
    c = functions.max_pool2d(a, 3, 2, 1)[:, 1:3]
    wanted = torch.cat([c, (2 * c).clamp(max=1)], 1).flatten(1) @ tm.T
    assert graph.values["e"].shape == (1, 4, 3, 4)
    assert g.multiply_accumulates(graph, layers[0]) == w.size * 5 * 7
    np.testing.assert_allclose(g.evaluate(graph, [x])["y"][:, :, 0, 0], wanted, rtol=1e-4)


@pytest.mark.parametrize(("layer", "message"), [
    (g.Conv("c", ("x",), ("y",), np.zeros((1, 5, 1, 1)), g.FloatFinish()), "5 input channels"),
    (g.MaxPool("c", ("x",), ("y",), (9, 9), (1, 1)), "leaves no result"),
    (g.Pass("c", ("z",), ("y",), g.FloatFinish()), "nothing before it makes its input 'z'"),
    (g.Operator("c", ("x",), ("y",), "Erf"), "must be given"),
])  # fmt: skip
def test_a_layer_that_does_not_fit_is_named(layer, message):
    with pytest.raises(km.InputError, match=f"layer c: .*{message}"):
        g.build_graph({"x": g.Value((1, 3, 4, 4))}, [layer], ["y"])
