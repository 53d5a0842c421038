"""What the native engine does without copies, calls or arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from kneron_mdl.engines import NO_PROBE, Probe, native_engine, open_engine
from kneron_mdl.graph import Concat, Conv, Operator, Rearrange, Resample, Slice, Value, build_graph
from kneron_mdl.native.library import CHOICE_VARIABLE, instruction_sets
from kneron_mdl.native.plan import Form, StepKind
from tests.engines.helpers import assert_engines_equal_plain, finish
from tests.graphs import random_inputs

RNG = np.random.default_rng(0)
X = {"x": Value((1, 24, 9, 9), "int8")}


def pointwise(name, source, weights, **fields):
    steps = finish(len(weights), **{"sum_shift": 2, **fields})
    return Conv(name, (source,), (name,), weights[..., None, None], steps, block_channels=64)


def noise(*shape):
    return RNG.integers(-99, 99, shape, np.int8)


@pytest.fixture
def steps_of(monkeypatch):
    """The kinds of a graph's native steps, but for its input's and its output's."""

    def kinds(graph):
        assert_engines_equal_plain(graph)
        plans, real = [], native_engine.NativePlan
        with monkeypatch.context() as patch:
            patch.setattr(native_engine, "NativePlan", lambda *a: plans.append(a[1]) or real(*a))
            open_engine(graph, "native")
        return [
            step.kind for step in plans[-1][1:-1] if not step.fill or step.kind != StepKind.COPY
        ]

    return kinds


def test_joining_and_slicing_channels_copies_nothing(steps_of):
    layers = [
        pointwise("a", "x", noise(24, 24), low=0),
        pointwise("b", "a", noise(10, 24), low=0),
        Concat("ab", ("a", "b"), ("ab",)),
        pointwise("c", "ab", noise(40, 34), low=0),
        Concat("abc", ("a", "b", "c"), ("abc",)),
        pointwise("d", "abc", noise(30, 74), low=0),
        Slice("e", ("d",), ("e",), 5, 22),
        pointwise("y", "e", noise(8, 17)),
    ]
    graph = build_graph(X, layers, ["y"])
    assert steps_of(graph)[-5:] == [StepKind.CONV] * 5


def test_a_convolution_that_takes_a_range_of_channels_is_a_view(steps_of):
    copying = 16 * np.eye(24, dtype=np.int8)
    layers = [
        pointwise("a", "x", noise(24, 24), low=0),
        pointwise("b", "a", copying[3:20], sum_shift=-4),
        pointwise("c", "b", copying[2:11, :17], sum_shift=-4),
        pointwise("y", "c", noise(8, 9)),
    ]
    assert steps_of(build_graph(X, layers, ["y"])).count(StepKind.CONV) == 2


@pytest.mark.parametrize("as_depthwise", [False, True])
def test_ramps_are_one_look_up(steps_of, as_depthwise):
    layers = []
    for number in range(4):
        ramp = pointwise(
            f"r{number}", "x", np.diag(noise(24)), sum_shift=-3, bias=-3000 * number, low=0
        )
        if as_depthwise:
            weights = np.pad(noise(24, 1, 1, 1), ((0, 0), (0, 0), (1, 1), (1, 1)))
            ramp = replace(ramp, weights=weights, groups=24, pads=(1, 1, 1, 1))
        layers.append(ramp)
    layers.append(Concat("ramps", tuple(layer.name for layer in layers), ("ramps",)))
    adding = np.hstack([np.diag(noise(24)) for _ in range(4)])
    graph = build_graph(X, [*layers, pointwise("y", "ramps", adding)], ["y"])
    assert steps_of(graph) == [StepKind.LOOK_UP]
    assert open_engine(graph, "native").profile(random_inputs(graph))[-1] > 0

    adding[7, 8] = 1  # which makes one channel depend on two
    graph = build_graph(X, [*layers, pointwise("y", "ramps", adding)], ["y"])
    assert StepKind.LOOK_UP not in steps_of(graph)


def depthwise(name, source, size, **fields):
    steps, pads = finish(24, sum_shift=2), (size // 2,) * 4
    return Conv(
        name, (source,), (name,), noise(24, 1, size, size), steps, pads=pads, groups=24, **fields
    )


def row_stride(size=3, stride=2, rows=range(9), columns=None, **fields):
    """A stride along the rows alone, as a chip with equal strides makes it."""
    columns = np.arange(9).repeat(stride) if columns is None else columns
    return [
        depthwise("a", "x", size, **fields),
        Resample("b", ("a",), ("b",), np.array(rows), np.array(columns), fill=7),
        depthwise("y", "b", 1, strides=(stride, stride)),
    ]


@pytest.mark.parametrize("size", [1, 3, 5])
@pytest.mark.parametrize(("first", "second"), [(1, 2), (1, 3), (2, 2), (1, 9)])
def test_a_stride_along_the_rows_is_one_layer(steps_of, size, first, second):
    layers = row_stride(size, second, range(-(-9 // first)), strides=(first, 1))
    graph = build_graph(X, layers, ["y"])
    kinds = [kind for kind in steps_of(graph) if kind not in (StepKind.COPY, StepKind.SPREAD)]
    assert kinds == [StepKind.CONV if size == 5 else StepKind.DEPTHWISE]
    assert open_engine(graph, "native").profile(random_inputs(graph))[0] > 0


@pytest.mark.parametrize(
    ("picks", "outputs"),
    [
        ({}, ["a", "y"]),
        ({}, ["b", "y"]),
        ({"rows": range(1, 9)}, ["y"]),
        ({"rows": range(6)}, ["y"]),
        ({"rows": [0, 1, -1, 2, 4]}, ["y"]),
        ({"rows": [0, 0, 0, 1]}, ["y"]),
        ({"columns": range(9)}, ["y"]),
    ],
)
def test_a_resampling_that_is_more_than_a_stride_stays(steps_of, picks, outputs):
    assert StepKind.RESAMPLE in steps_of(build_graph(X, row_stride(**picks), outputs))


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("passes", [None, np.add.outer([0, 0, 0, 2, 2], [0, 0, 0, 1, 1])])
def test_large_depthwise_kernels_share_a_spread_input(steps_of, is_signed, passes):
    layers = [pointwise("a", "x", noise(24, 24), **({} if is_signed else {"low": 0}))]
    layers += [depthwise(name, "a", 5, passes=passes) for name in "bcd"]
    assert steps_of(build_graph(X, layers, list("bcd"))).count(StepKind.SPREAD) == 1


def test_adding_up_copies_of_few_channels_reads_diagonals(monkeypatch):
    adding = np.hstack([np.diag(noise(8) | 1) for _ in range(8)])
    inputs = {"x": Value((1, 64, 3, 9), "int8")}
    graph = build_graph(inputs, [pointwise("y", "x", adding)], ["y"])
    assert_engines_equal_plain(graph)
    plans, real = [], native_engine.NativePlan
    monkeypatch.setattr(native_engine, "NativePlan", lambda *a: plans.append(a[1]) or real(*a))
    for name in [name for name, kernels in instruction_sets().items() if kernels.lanes >= 8]:
        monkeypatch.setenv(CHOICE_VARIABLE, name)
        open_engine(graph, "native")
        assert [step.form for step in plans[-1] if step.kind == StepKind.CONV] == [Form.DIAGONALS]


def test_an_output_of_another_rank_is_made_in_the_same_call(steps_of):
    layer = Rearrange("y", ("x",), ("y",), RNG.integers(0, 24 * 81, (50, 3)))
    assert steps_of(build_graph(X, [layer], ["y"])) == [StepKind.GATHER]


@pytest.mark.parametrize("name", ["numpy", "native"])
def test_an_upsampling_knot_is_inside_the_call_unless_it_is_watched(name):
    class Counting(Probe):
        def run_segment(self, engine, inputs):
            calls.append(len(engine.graph.layers))
            return engine.run(inputs)

    layers = [
        pointwise("a", "x", noise(24, 24)),
        Operator("b", ("a",), ("b",), "Upsample"),
        pointwise("y", "b", noise(8, 24)),
    ]
    graph = build_graph(X, layers, ["y"], {"b": Value((1, 24, 18, 18), "int8")})
    engine, inputs, probe, calls = open_engine(graph, name), random_inputs(graph), Counting(), []
    (a,) = open_engine(build_graph(X, layers[:1], ["a"]), name).run(inputs, NO_PROBE)
    expected = layers[2].evaluate([a.repeat(2, axis=2).repeat(2, axis=3)])
    for probe.wants_knots in (False, True):
        np.testing.assert_array_equal(engine.run(inputs, probe)[0], expected)
    assert calls == [3, 1, 1]
