"""Single features, at sizes that the random graphs do not reach."""

import dataclasses

import numpy as np
import pytest

from kneron_mdl import Error, parser
from kneron_mdl._support.notices import KneronWarning
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.core.chips import KL520
from kneron_mdl.graph import (
    Concat,
    Conv,
    Dense,
    FloatFinish,
    MaxPool,
    Multiplier,
    Operator,
    Resample,
    Slice,
    Value,
    evaluate_layer,
)
from tests.compiler.targets.kl520 import checks, networks
from tests.compiler.targets.kl520.networks import Network


def _checked(graph, preference="performance"):
    model, report = checks.compile_graph(graph, preference)
    checks.assert_runs_like(model, graph)
    checks.assert_sound(model, report)
    return report


def _forms(report):
    return " | ".join(map(str, report.inferred))


def test_a_detector_with_a_knot_and_two_outputs():
    graph = networks.tiny_yolo(size=416, width=2)
    model, report = checks.compile_graph(graph)
    checks.assert_runs_like(model, graph)
    checks.assert_sound(model, report)
    assert [knot.op_type for knot in model.cpu_knots] == [100]
    assert len(model.setup) == 460  # as in the vendor's Tiny YOLOv3
    for form in ("conv0: over 224 columns", "step 1", "firmware knot", "skips bytes"):
        assert form in _forms(report)


def test_padding_never_wins_a_maximum_of_negative_values():
    net = Network((3, 6, 7))
    graph = net.graph(net.pool("x", 2, 1, (0, 0, 1, 1)))
    model, _ = checks.compile_graph(graph)
    (result,) = checks.Simulator(model, "reference").run([np.full((1, 3, 6, 7), -128, np.int8)])
    assert (result == -128).all()


def test_a_pool_after_a_relu_needs_no_frame():
    net = Network((3, 9, 9))
    graph = net.graph(net.pool(net.conv("x", 8), 3, 2, (1, 1, 1, 1)))
    assert not any("frame" in layer.name for layer in codegen.legalise(graph).layers)


def test_a_pool_that_wants_zero_padding_on_negative_values_is_reported():
    net = Network((3, 9, 9))
    graph = net.graph(net.pool("x", 3, 2, (1, 1, 1, 1), zero_padding=True))
    assert "padding being 0" in _forms(_checked(graph))


@pytest.mark.parametrize("size", [4, 7, 10, 13])
def test_global_max_pooling(size):
    net = Network((3, size, size))
    _checked(net.graph(net.pool("x", size, size)))


def test_a_large_depthwise_kernel_on_many_channels_goes_in_pieces():
    net = Network((3, 14, 14))
    graph = net.graph(net.depthwise(net.conv("x", 672, 1), 5))
    assert "conv1/0-" in _forms(_checked(graph))


def test_an_average_over_more_than_a_bank_goes_in_pieces():
    net = Network((3, 40, 70))
    _checked(net.graph(net.average(net.conv("x", 90, 1))))


@pytest.mark.parametrize(
    ("columns", "inferred"), [(58, False), (84, False), (59, True), (131, True)]
)
def test_wide_lines_are_cut_into_strips(columns, inferred):
    net = Network((3, 5, columns))
    report = _checked(net.graph(net.conv(net.conv(net.conv("x", 70), 9, 1), 5)))
    assert ("equal strips" in _forms(report)) == inferred


def test_a_dense_layer_with_more_outputs_than_one_transfer_row_holds():
    net = Network((3, 2, 2))
    assert "over 2048 channels" in _forms(_checked(net.graph(net.dense("x", 5000))))


def test_dense_on_a_wide_tensor_is_reported():
    net = Network((3, 7, 7))
    assert "one column" in _forms(_checked(net.graph(net.dense(net.conv("x", 130), 10, "relu"))))


def test_knots_side_by_side_and_at_the_end_have_work_between_them():
    net = Network((3, 5, 6))
    both = net.add(net.upsample(net.conv("x", 3)), net.upsample("x"))
    graph = net.graph(net.upsample(net.upsample(both)))
    _checked(graph)
    kinds = [isinstance(layer, Operator) for layer in codegen.legalise(graph).layers]
    assert "True, True" not in str(kinds)
    assert not kinds[-1]


def test_results_overwrite_their_inputs_in_the_work_buffer():
    net = Network((3, 120, 64))
    x = net.conv("x", 64)
    for _ in range(4):
        x = net.depthwise(x)
    tensor_bytes = 64 * 120 * 64
    assert tensor_bytes <= _checked(net.graph(x), "compile-time").work_bytes < 2 * tensor_bytes


def test_a_densely_connected_block_stores_each_part_once():
    net = Network((3, 70, 16))
    x = net.conv("x", 8)
    for _ in range(4):
        x = net.concat(x, net.conv(net.slice(x, 2, 8), 8), net.conv(x, 4, 1))
    graph = net.graph(net.conv(x, 2, 1))
    for preference in codegen.PREFERENCES:
        assert _checked(graph, preference).work_bytes < 1.5 * 56 * 70 * 16


def test_each_preference_is_best_at_its_own_measure():
    graph = networks.resnet((1, 1), bottleneck=False, classes=10)
    fast, small, quick = (checks.compile_graph(graph, each)[1] for each in codegen.PREFERENCES)
    assert fast.traffic_bytes < min(small.traffic_bytes, quick.traffic_bytes)
    assert small.work_bytes < min(fast.work_bytes, quick.work_bytes)


def test_several_models_share_a_file_and_the_bytes_never_vary():
    graphs = {7: networks.tiny_yolo(64, 2), 3: networks.resnet((1,), False, size=33, classes=5)}
    seen = []
    compiled = codegen.generate(graphs, version=9, progress=lambda *step: seen.append(step))
    assert compiled.nef == codegen.generate(graphs, version=9).nef
    nef = parser.load(compiled.nef)
    assert [(model.id, model.version) for model in nef.models] == [(7, 9), (3, 9)]
    for model, report in zip(nef.models, compiled.reports, strict=True):
        checks.assert_runs_like(model, graphs[model.id])
        checks.assert_sound(model, report)
    assert seen[-1][1] == seen[-1][2]


def test_a_file_beyond_the_default_memory_map_gets_a_warning(monkeypatch):
    net = Network((3, 64, 64))
    graph = net.graph(net.conv("x", 8))
    needed = codegen.generate({1: graph}).dram_bytes
    assert needed > 64 * 64 * (4 + 8)
    monkeypatch.setattr(KL520, "dram", (0x60000000, 0x60000000 + needed - 1))
    with pytest.warns(KneronWarning, match="default memory map"):
        codegen.generate({1: graph})


@pytest.mark.parametrize(
    ("shape", "groups", "kind", "block"),
    [
        ((8, 128, 1, 1), 1, 1, 64),
        ((8, 128, 3, 3), 1, 1, 8),
        ((32, 1, 5, 5), 32, 32, None),
        ((32, 16, 3, 3), 2, 2, 8),
        ((24, 12, 3, 3), 2, 1, 8),
    ],
)
def test_fitting_a_float_convolution_keeps_its_values(shape, groups, kind, block):
    rng = np.random.default_rng(0)
    layer = Conv(
        "c", ("x",), ("y",), rng.integers(-9, 9, shape).astype("f4"), FloatFinish(), groups=groups
    )
    x = rng.integers(-9, 9, (1, shape[1] * groups, 6, 6)).astype("f4")
    fitted = codegen.fit_layer(layer, x.shape)
    assert (fitted.groups, fitted.block_channels) == (kind, block)
    np.testing.assert_array_equal(evaluate_layer(fitted, [x]), evaluate_layer(layer, [x]))


@pytest.mark.parametrize(
    ("shape", "parts"), [((1280, 1, 1), 80), ((128, 2, 2), 32), ((100, 1, 1), None)]
)
def test_a_dense_layer_becomes_a_convolution_where_only_that_is_proven(shape, parts):
    layer = Dense("d", ("x",), ("y",), np.ones((3, np.prod(shape)), "f4"), FloatFinish())
    assert getattr(codegen.fit_layer(layer, (1, *shape)), "part_count", None) == parts


def _conv(kernel=3, inputs=3, **fields):
    return Conv(
        "c", ("x",), ("y",), np.ones((4, inputs, kernel, kernel), "f4"), FloatFinish(), **fields
    )


@pytest.mark.parametrize(
    ("layer", "shape", "reason"),
    [
        (_conv(11), (1, 3, 32, 32), "kernel is 11x11"),
        (_conv(strides=(3, 3)), (1, 3, 32, 32), "strides"),
        (_conv(pads=(-1, 0, 0, 0)), (1, 3, 32, 32), "crops"),
        (_conv(pads=(9, 0, 0, 0)), (1, 3, 32, 32), "pads by 9"),
        (_conv(), (2, 3, 32, 32), "shape (1, C, H, W)"),
        (_conv(inputs=512), (1, 512, 8, 200), "one transfer"),
        (_conv(7, 512), (1, 512, 8, 100), "do not fit"),
        (MaxPool("p", (), (), (2, 3), (2, 2)), (1, 3, 32, 32), "squares"),
        (MaxPool("p", (), (), (3, 3), (3, 3)), (1, 3, 32, 32), "power of two"),
        (Dense("d", (), (), np.ones((1, 1)), FloatFinish()), (1, 64, 56, 56), "entries"),
        (Operator("o", (), (), "Tanh"), (1, 3, 8, 8), "no such operation"),
    ],
)
def test_unsupported_shapes_have_a_reason(layer, shape, reason):
    assert reason in codegen.unsupported_reason(layer, [shape])


def _all(value):
    return np.full(16, value, np.int32)


@pytest.mark.parametrize(
    ("fields", "steps", "message"),
    [
        ({"block_channels": 4}, {}, "every 4 input channels"),
        ({"passes": np.arange(9).reshape(3, 3)}, {}, "passes"),
        ({"finish": FloatFinish()}, {}, "floating point"),
        ({"weights": np.ones((16, 16, 3, 3), np.int16)}, {}, "not int8"),
        ({}, {"sum_shift": _all(3)}, "sum_shift is 3"),
        ({}, {"bias": _all(40000)}, "bias is 40000"),
        ({}, {"gain": _all(4)}, "gain is 4"),
        ({}, {"low": _all(-5)}, "limits"),
        ({}, {"high": np.arange(16, dtype=np.int32)}, "differ by channel"),
        ({}, {"scale": Multiplier(_all(1), _all(3))}, "scale shift is 3"),
    ],
)
def test_numbers_that_the_chip_cannot_hold_are_refused_by_name(fields, steps, message):
    net = Network((3, 8, 8))
    last = net.conv(net.conv("x", 16), 16)
    finish = dataclasses.replace(net.layers[1].finish, **steps)
    net.layers[1] = dataclasses.replace(net.layers[1], **{"finish": finish, **fields})
    with pytest.raises(Error, match=f"layer conv1: .*{message}"):
        codegen.generate({1: net.graph(last)})


def test_what_the_file_cannot_describe_is_refused():
    net = Network((5, 8, 8))
    with pytest.raises(Error, match="has 5 channels"):
        codegen.generate({1: net.graph(net.conv("x", 4))})
    net = Network((3, 8, 8))
    tanh = net.put(Operator, ["x"], "Tanh", value=Value((1, 3, 8, 8), "int8"))
    with pytest.raises(Error, match=r"layer operator0: .*Tanh"):
        codegen.generate({1: net.graph(tanh)})
    with pytest.raises(Error, match="unknown preference"):
        codegen.generate({1: net.graph("x")}, "speed")


@pytest.mark.parametrize("shape", [(4, 16, 12), (1, 1, 2047), (3, 15, 11), (1, 128, 24)])
def test_a_dense_layer_on_few_channels_reads_runs_of_columns(shape):
    net = Network(shape)
    graph = net.graph(net.dense("x", 200))
    assert _checked(graph).weight_bytes < 2 * 200 * np.prod(shape)


def test_a_dense_layer_reads_runs_of_columns_from_within_a_larger_tensor():
    net = Network((3, 9, 20))
    a, b, c = (net.conv("x", channels) for channels in (1, 2, 3))
    inner, outer = net.put(Concat, [a, b]), net.put(Concat, [a, b, c])
    sources = inner, net.put(Slice, [outer], 2, 5), b
    graph = net.graph(*(net.dense(x, 40) for x in sources), net.conv(outer, 4))
    assert _checked(graph).weight_bytes < 2 * 40 * (3 + 3 + 2) * 9 * 20 + 8000


@pytest.mark.parametrize(
    ("rows", "columns", "number"),
    [
        ([0, 0, 1, 1, 2, 2], [0, 0, 1, 1], 100),
        ([0, -1, 1, -1, 2], [0, -1, 1], 102),
        ([0, -1, 1, -1, 2, -1], [0, -1, 1], 102),
    ],
)
def test_resampling_becomes_a_knot(rows, columns, number):
    net = Network((3, 3, 2))
    graph = net.graph(net.put(Resample, [net.conv("x", 5)], np.array(rows), np.array(columns)))
    model, _ = checks.compile_graph(graph)
    checks.assert_runs_like(model, graph)
    assert [knot.op_type for knot in model.cpu_knots] == [number]
