import struct
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import npu_sim
from kneron_mdl.graph import Conv
from kneron_mdl.npu_sim.program import candidates
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.parser import build_nef
from tests.npu_sim import kl520_streams, kl720_streams

BUILDERS = {
    "kl520 bands": cache(kl520_streams.large_kernel_in_bands),
    "kl520 modes": cache(kl520_streams.every_mode),
    "kl720 modes": cache(kl720_streams.every_mode),
    "kl720 knots": cache(kl720_streams.with_knots),
}


def noise(model, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(-128, 128, tensor.shape, np.int8) for tensor in model.inputs]


@pytest.mark.parametrize("engine", ["reference", "numpy"])
@pytest.mark.parametrize("name", BUILDERS)
def test_results_follow_the_formulas(name, engine):
    model, expected = BUILDERS[name]()
    simulator = Simulator(model, engine)
    for seed in range(4):
        inputs = noise(model, seed)
        wanted = expected(*(x[0].astype(np.int64) for x in inputs))
        for got, want in zip(simulator.run(inputs), wanted, strict=True):
            assert len(np.unique(want)) > 3
            np.testing.assert_array_equal(got[0], want)


def test_bands_passes_and_chunks_lift_to_one_layer():
    model, _ = BUILDERS["kl520 bands"]()
    (layer,) = km.lift(build_nef([model])).layers
    assert (layer.weights.shape, layer.pads) == ((4, 3, 5, 5), (2, 2, 2, 2))
    assert layer.passes.tolist() == [[0, 0, 0, 1, 1]] * 3 + [[2, 2, 2, 3, 3]] * 2
    moved = npu_sim.dram_traffic(model)[layer.name]
    assert (moved.read, moved.written, moved.weights) == ((6 + 9) * 128, 11 * 128, 32 * 64)


def test_groups_lift_to_one_layer_and_padding_channels_go():
    graph = npu_sim.lift(BUILDERS["kl720 modes"]()[0])
    kinds = [layer.name.split("_")[0] for layer in graph.layers]
    assert kinds == [
        "conv",
        "maxpool",
        "conv",
        "depthwise",
        "depthwise",
        "add",
        "conv",
        "depthwise",
        "dense",
    ]
    assert isinstance(graph.layers[2], Conv)
    assert graph.layers[2].groups == 2
    assert graph.layers[-1].weights.shape == (10, 24)


def test_a_stream_that_cannot_be_lifted_runs_on_the_reference_engine():
    model, expected = kl520_streams.large_kernel_in_bands(bands=((4, 11, 1), (0, 4, 2)))
    with pytest.raises(km.UnsupportedError, match="cannot be lifted"):
        Simulator(model, "numpy")
    with pytest.warns(km.KneronWarning, match="reference engine"):
        simulator = Simulator(model)
    (x,) = noise(model)
    np.testing.assert_array_equal(simulator.run([x])[0][0], expected(x[0])[0])


@pytest.mark.parametrize(("name", "rule", "choice"), [
    ("kl520 bands", "narrowing", "layer"),
    ("kl520 bands", "block_rounding", "floor"),
    ("kl520 bands", "store_rounding", "even"),
    ("kl520 bands", "slope_rounding", "floor"),
    ("kl720 modes", "narrowing", "command"),
    ("kl720 modes", "store_rounding", "away"),
    ("kl720 modes", "slope_exp_6", "17"),
])  # fmt: skip
def test_another_rule_changes_results(name, rule, choice):
    model, _ = BUILDERS[name]()
    assert choice in candidates(model.target)[rule]
    usual, other = Simulator(model), Simulator(model, rules=npu_sim.Rules(**{rule: choice}))
    runs = (noise(model, seed) for seed in range(30))
    assert any((usual.run(x)[0] != other.run(x)[0]).any() for x in runs)


@pytest.mark.parametrize(("choice", "results"), [
    ("up", [-2, -1, -1, 1, 2, 3]),
    ("away", [-3, -2, -1, 1, 2, 3]),
    ("even", [-2, -2, -1, 1, 2, 2]),
    ("floor", [-3, -2, -2, 1, 1, 2]),
])  # fmt: skip
def test_roundings(choice, results):
    shift = npu_sim.Rules(store_rounding=choice).shifts().store
    assert shift(np.array([-10, -6, -5, 5, 6, 10]), 2).tolist() == results
    assert shift(np.array([-3, 3]), -2).tolist() == [-12, 12]


def test_an_unknown_rule_is_refused():
    with pytest.raises(km.InputError, match="narrowing is one of"):
        npu_sim.Rules(narrowing="never")


@settings(max_examples=settings().max_examples * 4)
@given(st.data())
@pytest.mark.parametrize("name", BUILDERS)
def test_a_damaged_stream_is_refused_or_lifts_to_what_it_computes(name, data):
    model, _ = BUILDERS[name]()
    words = list(struct.unpack(f"<{len(model.commands) // 4}I", model.commands))
    weights = bytearray(model.weights)
    rng = data.draw(st.randoms(use_true_random=True))
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(words))
        step = rng.choice([-16, -2, -1, 1, 2, 16])
        words[at] = rng.choice([words[at] ^ 1 << rng.randrange(32), (words[at] + step) % 2**32, 0])
    if rng.random() < 0.2:
        weights[rng.randrange(len(weights))] ^= 1 << rng.randrange(8)
    commands = memoryview(struct.pack(f"<{len(words)}I", *words))
    model = replace(model, commands=commands, weights=memoryview(weights))
    inputs = noise(model)
    try:
        wanted = Simulator(model, "reference").run(inputs)
    except km.Error:
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", km.KneronWarning)
        got = Simulator(model).run(inputs)
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b)
