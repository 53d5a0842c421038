"""Curves and products, which the quantiser builds from ramps. ONNX Runtime has the right values."""

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.quantization.curves import dithering
from kneron_mdl.compiler.quantization.curves.fitting import PolylineFitter
from kneron_mdl.compiler.quantization.gradients import gradients
from kneron_mdl.compiler.quantization.statistics import scattered
from kneron_mdl.graph import evaluate, subgraph
from kneron_mdl.reports import compilation
from tests.compiler.networks import Net, compiled_snrs, run_onnx, snr

TARGETS = ("KL520", "KL720")


def silu(net):
    x = net.last
    return net.op("Mul", net.op("Sigmoid"), x=x)


def positive(net):
    net.op("Relu")
    return net.op("Add", 0.25)


def squeeze_and_excite(net, channels=8):
    x = net.last
    net.op("GlobalAveragePool")
    net.conv(channels, channels, 1, gain=4)
    return net.op("Mul", net.op("Sigmoid"), x=x)


CURVES = {
    "SiLU": silu,
    "tanh": lambda net: net.op("Tanh"),
    "hard swish": lambda net: net.op("HardSwish"),
    "GELU": lambda net: net.op("Gelu"),
    "Mish": lambda net: net.op("Mish"),
    "ELU": lambda net: net.op("Elu"),
    "logarithm": lambda net: net.op("Log", x=positive(net)),
    "reciprocal": lambda net: net.op("Reciprocal", x=positive(net)),
    "product": lambda net: net.op("Mul", net.last, x=net.conv(3, 8, x="x")),
    "squeeze-and-excitation": squeeze_and_excite,
}


def around(step, reader_kernel=1, gain=3):
    net = Net(opset=20)
    net.conv(3, 8, gain=gain)
    step(net)
    net.conv(8, 4, reader_kernel)
    return net


def compiled(net, target="KL520", **quantization):
    options = compiler.CompileOptions(quantization=compiler.Quantization(**quantization))
    return compiler.compile_model(net.model(), net.samples(16), options, target=target)


@pytest.mark.parametrize("name", CURVES)
def test_a_curve_or_product_keeps_its_signal(name):
    number = list(CURVES).index(name)
    net = around(CURVES[name], reader_kernel=(1, 3)[number // 2 % 2])
    assert compiled_snrs(net, target=TARGETS[number % 2])[0] > 22


def test_more_ramps_are_more_accurate_and_cost_more():
    few, many = (compiled(around(silu), ramp_snr=db).models[32768] for db in (12, 40))
    assert few.approximations[0].ramps < many.approximations[0].ramps
    assert few.approximations[0].multiply_accumulates < many.approximations[0].multiply_accumulates
    assert 11 < few.output_snr(0) < many.output_snr(0) - 5


def test_the_curve_that_matters_gets_the_ramps():
    net = Net()
    branches = []
    for gain in (1, 0.01):
        net.conv(3, 8, x="x", gain=3)
        silu(net)
        branches.append(net.conv(8, 4, gain=gain))
    net.op("Add", branches[0])
    strong, weak = compiled(net).models[32768].approximations
    assert strong.ramps >= weak.ramps + 1


def test_a_sensitive_channel_gets_more_than_eight_bits(monkeypatch):
    net = Net()
    weights = net.weights(1, 3, 3, 3) + 0.1 * net.weights(2, 3, 3, 3)
    net.op("Conv", weights)
    net.op("Conv", np.array([20.0, -20]).reshape(1, 2, 1, 1))  # leaves mostly their rounding
    silu(net)
    net.conv(1, 4)
    dithered = compiled_snrs(net)[0]
    monkeypatch.setattr(dithering, "_MAX_COPIES", 1)
    assert dithered > compiled_snrs(net)[0] + 3


def test_the_report_gives_the_error_and_the_cost_that_the_file_has(tmp_path):
    result = compiled(around(silu), ramp_snr=15)
    report = compilation.describe(result, tmp_path)
    (model,) = report["models"]
    (curve,) = model["approximations"]
    added = model["multiply_accumulates"] - model["source_multiply_accumulates"]
    assert (curve["kind"], curve["multiply_accumulates"]) == ("SiLU", added)
    assert curve["output_snr"] == pytest.approx(model["outputs"][0]["varying_snr"], abs=4)
    assert "Approximated with ramps: 1 SiLU" in compilation.text(report, False)


def test_ramps_fit_into_the_rows_of_a_wide_tensor():
    net = Net((1, 3, 4, 320))
    net.conv(3, 64, 1, gain=4)
    silu(net)
    net.conv(64, 8)
    assert compiled_snrs(net, count=4)[0] > 25


def test_a_product_stays_sane_beyond_its_calibration():
    net = around(squeeze_and_excite, gain=1)
    nef = compiler.compile_model(net.model(), 0.5 * net.samples(16) / net.samples(1).max()).nef
    inputs = 0.49 * np.sign(net.samples(4))
    with km.Session(nef) as session:
        assert snr(session.run(inputs), run_onnx(net.model(), inputs)) > 18


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("step", [silu, lambda net: net.op("Clip", 0.0, 6.0)])
def test_a_plain_export_keeps_what_saturation_does(step, target):
    net = around(step, gain=20)
    model, inputs = km.load(compiled(net, target).nef).model(), net.samples(4)
    plain = compiler.export_onnx(model, "plain")
    assert snr(run_onnx(plain, inputs), run_onnx(net.model(), inputs)) > 25


@pytest.mark.parametrize("target", TARGETS)
def test_a_plain_export_gives_a_relu_no_limit(target):
    model = km.load(compiled(around(lambda net: net.op("Relu")), target).nef).model()
    kinds = [node.op_type for node in compiler.export_onnx(model, "plain").graph.node]
    assert kinds == ["Conv", "Relu", "Conv"]


@pytest.mark.parametrize("join", ["Add", "Concat"])
def test_a_limit_holds_without_a_clamp_beside_a_wider_tensor(join):
    net = Net()
    wide = net.conv(3, 8, gain=3)
    net.conv(3, 8, x="x", gain=3)
    if join == "Add":
        net.op("Add", wide)
    net.op("Clip", 0.0, 1.0)
    if join == "Concat":
        net.op("Concat", wide, axis=1)
    assert compiled_snrs(net, target="KL720")[0] > 25


def test_the_fitter_finds_the_knots_of_a_polyline():
    x = np.linspace(-4, 4, 129)[None]
    y = np.interp(x, [-2, 0, 3], [1, -1, 0.5])
    line = PolylineFitter(x, y, np.ones_like(x) / x.size).fit(2)
    np.testing.assert_allclose(
        [line.knots[0], line.heights[0]], [[-2, 0, 3], [1, -1, 0.5]], 0, 1e-6
    )


def test_gradients_agree_with_a_small_step():
    net = around(silu, reader_kernel=3)
    squeeze_and_excite(net, 4)
    net.op("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    net.conv(4, 3, strides=[2, 2])
    graph = compiler.import_model(net.model())
    start, end = graph.layers[0].outputs[0], graph.outputs[0]
    values = evaluate(graph, [net.samples(1)])
    gradient = dict(gradients(graph, values, {end: np.ones_like(values[end])}))[start]
    step = np.float32(1e-3) * np.sign(gradient)
    moved = evaluate(subgraph(graph, graph.layers[1:]), [values[start] + step])[end]
    assert (gradient * step).sum() == pytest.approx((moved - values[end]).sum(), rel=0.05)


@pytest.mark.parametrize("period", [2, 4])
def test_scattered_samples_are_of_every_kind(period):
    picks = list(scattered(range(32), 8))
    assert [x // 4 for x in picks] == list(range(8))
    assert {x % period for x in picks} == set(range(period))
