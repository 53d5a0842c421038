"""Both fast engines against the plain evaluation, on graphs made at random and by design."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kneron_mdl.engines import open_engine
from kneron_mdl.graph import (
    Add,
    Conv,
    Dense,
    FixedFinish,
    GlobalSum,
    MaxPool,
    Multiplier,
    Pass,
    Value,
    build_graph,
    evaluate,
)
from tests.engines.graphs import MORE_KINDS, all_graphs
from tests.engines.helpers import assert_engines_equal_plain, conv, finish, one_layer
from tests.graphs import KINDS, fixed_graphs, random_finish, random_inputs, seeds


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 2)
@given(seed=seeds, data=st.data())
def test_each_kind_of_layer(kind, seed, data):
    assert_engines_equal_plain(data.draw(fixed_graphs((kind,), max_layers=2)), seed)


@pytest.mark.parametrize("kind", MORE_KINDS)
@settings(max_examples=settings().max_examples // 2)
@given(seed=seeds, data=st.data())
def test_moves_ramps_and_sparse_matrices(kind, seed, data):
    assert_engines_equal_plain(data.draw(all_graphs((kind,), max_layers=2)), seed)


@settings(max_examples=settings().max_examples * 3)
@given(graph=all_graphs(), seed=seeds)
def test_chains_of_layers(graph, seed):
    assert_engines_equal_plain(graph, seed)


def test_every_int16_through_random_finishes():
    """Rewriting a finish as stages must hold for each value, not only for likely ones."""
    rng = np.random.default_rng(0)
    x = np.arange(-32768, 32768, dtype=np.int16).reshape(1, 1, 256, 256).repeat(2, axis=1)
    for _ in range(40):
        steps = random_finish(rng, 2, 8192, bits=int(rng.choice([8, 16])))
        graph = one_layer(Pass("y", ("x",), ("y",), steps), x.shape, "int16")
        assert_engines_equal_plain(graph, inputs=[x])


@pytest.mark.parametrize(
    ("weights", "shift", "expected"),
    [
        ([[1, 0, 0], [1, 0, 0]], 2, 50),  # each block rounds: 25 + 25
        ([[100, 100, 100], [100, 0, 0], [-100, -100, 0]], 0, 12767),  # saturates on the way
        ([[-100, -100, -100], [127, 127, 127]], 0, 8100),  # a block alone does not saturate
        ([[21, 0, 0], [-1, 0, 0]], -4, 31167),
    ],
)
def test_narrowing_after_each_block(weights, shift, expected):
    weights = np.array(weights, np.int8).reshape(1, -1, 1, 1)
    layer = conv(weights, finish(1, sum_shift=shift, bits=16), block_channels=3)
    x = np.full((1, weights.size, 1, 1), 100, np.int8)
    graph = one_layer(layer, x.shape)
    assert evaluate(graph, [x])["y"].item() == expected
    assert_engines_equal_plain(graph, inputs=[x])


@pytest.mark.parametrize("low", [0, -20, -128])
@pytest.mark.parametrize("block", [None, 16])
def test_byte_products_at_the_edge_of_saturating(low, block):
    """Small weights choose the x86 short cuts; a few large ones must each be noticed."""
    rng = np.random.default_rng(1)
    weights = rng.integers(-3, 4, (48, 256, 1, 1), np.int8)
    limit = 32767 // (127 - low)
    for output, sign in ((1, 1), (18, -1), (40, 1)):
        for start, total in ((0, limit), (16, limit + 1), (200, limit + 1), (224, limit + 2)):
            taps = [0, 1] if start == 200 and total < 255 else [0, 1, 4, 5]
            weights[output, start : start + 8] = 0
            for i, tap in enumerate(taps):
                weights[output, start + tap] = sign * ((total + i) // len(taps))
    limiter = Pass("a", ("x",), ("a",), finish(256, low=256 * low))
    layer = replace(
        conv(weights, finish(48, sum_shift=4, bits=16), block_channels=block), inputs=("a",)
    )
    graph = build_graph({"x": Value((1, 256, 3, 3), "int8")}, [limiter, layer], ["y"])
    assert_engines_equal_plain(graph, styles=("highest", "lowest", "extreme"))


@pytest.mark.parametrize(("dtype", "channels"), [("int8", 140_000), ("int16", 600)])
def test_sums_beyond_32_bits(dtype, channels):
    weights = np.full((2, channels, 1, 1), -128, np.int8)
    weights[1] = 127
    steps = finish(2, sum_shift=17, bits=16)
    for layer in (conv(weights, steps), Dense("y", ("x",), ("y",), weights[:, :, 0, 0], steps)):
        graph = one_layer(layer, (1, channels, 1, 1), dtype)
        assert_engines_equal_plain(graph, styles=("lowest", "noise"))


def test_global_sum_beyond_32_bits():
    one = np.ones(1, np.int32)
    steps = replace(
        finish(1, bits=16), global_sum=GlobalSum(2 * one, Multiplier(3 * one, 17 * one))
    )
    graph = one_layer(Pass("y", ("x",), ("y",), steps), (1, 1, 270, 270), "int16")
    assert_engines_equal_plain(graph, styles=("lowest", "highest"))


def test_a_window_of_nothing_but_padding_makes_an_input_signed():
    weights = np.full((1, 8, 1, 1), 100, np.int8)
    layers = [
        Pass("a", ("x",), ("a",), finish(8, low=0)),
        MaxPool("b", ("a",), ("b",), (2, 2), (1, 1), (2, 0, 0, 0)),
        Conv("y", ("b",), ("y",), weights, finish(1, sum_shift=3)),
    ]
    assert_engines_equal_plain(build_graph({"x": Value((1, 8, 3, 3), "int8")}, layers, ["y"]))


def test_large_pictures_cross_bands_and_tasks():
    rng = np.random.default_rng(2)
    layers, source = [], "x"
    for shape, groups, stride in [
        ((24, 3, 5, 5), 1, 1),
        ((24, 1, 3, 3), 24, 2),
        ((40, 12, 3, 3), 2, 1),
    ]:
        weights, name = rng.integers(-60, 60, shape, np.int8), f"conv{len(layers)}"
        steps = finish(shape[0], sum_shift=2, low=0 if groups == 1 else -9000)
        layers.append(
            Conv(name, (source,), (name,), weights, steps, (stride,) * 2, (1, 2, 1, 0), groups, 8)
        )
        source = name
    graph = build_graph({"x": Value((1, 3, 67, 301), "int8")}, layers, [source])
    assert_engines_equal_plain(graph, styles=("noise",))


def test_constants_repeated_operands_and_outputs():
    constant = np.arange(30, dtype=np.int8).reshape(1, 5, 2, 3)
    layers = [
        Add("a", ("x", "k"), ("a",), FixedFinish.neutral(5)),
        Add("b", ("a", "a"), ("b",), finish(5, sum_shift=1)),
        Pass("unused", ("b",), ("unused",), finish(5)),
    ]
    inputs = {name: Value(constant.shape, "int8") for name in ("x", "ignored")}
    graph = build_graph(inputs, layers, ["b", "x", "k", "b"], constants={"k": constant})
    assert_engines_equal_plain(graph)
    assert_engines_equal_plain(build_graph(inputs, [], ["x"]))


@pytest.mark.parametrize("name", ["numpy", "native"])
@settings(max_examples=10)
@given(graph=fixed_graphs())
def test_run_all_gives_every_value(name, graph):
    inputs = random_inputs(graph)
    expected, got = evaluate(graph, inputs), open_engine(graph, name).run_all(inputs)
    assert got.keys() == expected.keys()
    for value, array in expected.items():
        np.testing.assert_array_equal(got[value], array, strict=True)
