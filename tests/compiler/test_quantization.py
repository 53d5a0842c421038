import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.importing import read_network
from kneron_mdl.compiler.quantization.noise import to_fixed
from kneron_mdl.compiler.quantization.rounding import rounded_across_channels, rounded_kernels
from kneron_mdl.compiler.trimming import trim
from kneron_mdl.dram_formats import factor
from kneron_mdl.graph import Add, Conv, FloatFinish, Value, build_graph, evaluate
from tests.compiler.networks import Net, classifier, compiled_snrs, run_onnx, snr


def uneven_channels():
    """The middle channels differ ten thousandfold in size and matter alike, as in MobileNets."""
    net, sizes = Net(), np.geomspace(1e-3, 10, 16)
    net.conv(3, 16, gain=sizes)
    net.op("Relu")
    net.op("Conv", net.weights(8, 16, 1, 1) / sizes[:, None, None])
    return net


def run_fixed(fixed, x):
    stored = evaluate(fixed, [to_fixed(x, fixed.values[fixed.inputs[0]])])[fixed.outputs[0]]
    return stored / factor(fixed.values[fixed.outputs[0]])


@pytest.mark.filterwarnings("ignore:output 0 keeps")
def test_equalisation_saves_small_channels():
    assert (
        compiled_snrs(uneven_channels())[0]
        > compiled_snrs(uneven_channels(), equalize=False)[0] + 10
    )
    assert compiled_snrs(uneven_channels())[0] > 26


def test_bias_correction_cancels_the_mean_error_of_weights():
    def offsets():
        net = Net()
        net.op("Conv", 0.1 * net.weights(200, 3, 1, 1), np.ones(200))
        weights = net.weights(8, 200, 1, 1)
        net.op("Conv", weights, -weights.sum(axis=(1, 2, 3)))
        return net

    assert compiled_snrs(offsets())[0] > compiled_snrs(offsets(), bias_correction=False)[0] + 1.5


@pytest.mark.parametrize("method", ["percentile", "mse"])
def test_the_other_methods_clip_a_rare_outlier(method):
    net = Net((1, 1, 64, 64))
    net.op("Conv", np.ones((1, 1, 1, 1)))
    middle = net.op("Relu")
    net.conv(1, 2)
    samples = 0.05 * net.samples(64)
    samples[0, 0, 0, 0] = 0.99
    graph = compiler.import_model(net.model())

    def limit(**options):
        fixed = compiler.quantize_graph(graph, samples, options=compiler.Quantization(**options))
        return 127 / factor(fixed.values[middle]).item()

    assert limit() > 0.99
    assert 0.045 < limit(method=method) < 0.7 * limit()


def test_partial_sums_have_room_when_the_blocks_cancel():
    net = Net()
    weights = net.weights(64, 3, 3, 3)
    net.op("Conv", np.concatenate([weights, weights]))
    large = net.weights(8, 64, 3, 3)
    net.op("Conv", np.concatenate([large, -0.8 * large], axis=1))
    assert compiled_snrs(net)[0] > 18


@pytest.mark.parametrize("activation", ["Identity", "Relu"])
def test_a_bias_that_cancels_a_large_sum(activation):
    net = Net()
    net.op("Conv", net.weights(4, 3, 3, 3), np.full(4, 6.0))
    net.op("Conv", np.ones((2, 4, 1, 1)), np.full(2, -24.0))
    net.op(activation)
    assert compiled_snrs(net)[0] > 22


def test_huge_weights_on_a_dead_channel_do_no_harm():
    net = Net()
    net.op("Conv", net.weights(4, 3, 1, 1), [0, 0, 0, -9.0])
    net.op("Relu")
    net.op("Conv", net.weights(4, 4, 3, 3) * np.reshape([1, 1, 1, 1e5], (4, 1, 1)))
    assert compiled_snrs(net)[0] > 28


def test_dead_channels_and_a_silent_network_quantise():
    net = Net()
    net.op(
        "Conv", net.weights(4, 3, 1, 1) * [[[[0]]], [[[1e-12]]], [[[1]]], [[[1]]]], [0, 0, -90.0, 0]
    )
    net.op("Relu")
    net.conv(4, 3)
    assert compiled_snrs(net)[0] > 28
    with km.Session(compiler.compile_model(net.model(), 0 * net.samples(1)).nef) as session:
        zeros = 0 * net.samples(1)
        assert snr(session.run(zeros), run_onnx(net.model(), zeros)) > 28


@pytest.mark.parametrize(("peak", "radix"), [(0.5, 8), (1, 7), (2.6, 5), (255, -1)])
def test_the_input_gets_a_power_of_two(peak, radix):
    net = uneven_channels()
    samples = net.random.uniform(-peak, peak, (4, *net.shape[1:]))
    value = compiler.quantize_graph(compiler.import_model(net.model()), samples).values["x"]
    assert (value.scale, value.radix) == ((1.0,), (radix,))


@pytest.mark.parametrize(("build", "axes"), [(uneven_channels, (0, 2, 3)), (classifier, None)])
def test_recorded_ranges_are_enough(build, axes):
    net = build()
    graph, samples = trim(read_network(net.model())).graph, net.samples(16)
    arrays = evaluate(graph, [samples])
    ranges = {name: (x.min(axis=axes), x.max(axis=axes)) for name, x in arrays.items()}
    fixed = compiler.quantize_graph(graph, ranges=ranges)
    assert snr(run_fixed(fixed, samples), arrays[graph.outputs[0]]) > 25
    with pytest.raises(km.InputError, match="no range was recorded for 'relu1_0'"):
        compiler.quantize_graph(graph, ranges={"x": (-1, 1)})


def test_ranges_suffice_for_layers_that_the_chip_does_in_two_steps():
    random = np.random.default_rng(0)
    weights, scale = random.normal(size=(3, 3, 1, 1)).astype(np.float32), np.float32([1, -2, 3])
    layers = [
        Add("add", ("x", "x"), ("sum",), FloatFinish(scale=scale, bias=scale)),
        Conv("conv", ("sum",), ("y",), weights, FloatFinish(low=0 * scale, global_average=True)),
    ]
    graph = build_graph({"x": Value((1, 3, 4, 4))}, layers, ["y"])
    samples = random.uniform(-1, 1, (16, 3, 4, 4)).astype(np.float32)
    arrays = evaluate(graph, [samples])
    ranges = {name: (x.min(), x.max()) for name, x in arrays.items()}
    assert snr(run_fixed(compiler.quantize_graph(graph, ranges=ranges), samples), arrays["y"]) > 28


def test_negative_slopes_after_an_add_cost_no_range():
    net = Net()
    net.op("Add", net.conv(3, 8), x=net.conv(3, 8, x="x"))
    net.op("PRelu", np.full((8, 1, 1), -0.05))
    net.conv(8, 4)
    assert compiled_snrs(net)[0] > 28


def test_the_report_names_the_layer_that_loses_most():
    net = Net()
    net.conv(3, 8)
    net.op("Conv", net.weights(1, 8, 1, 1) + 0.002 * net.weights(2, 8, 1, 1))
    difference = net.op("Conv", np.array([1.0, -1]).reshape(1, 2, 1, 1))
    net.conv(1, 4, bias=0)
    with pytest.warns(km.KneronWarning, match="layer conv2 loses most"):
        (model,) = compiler.compile_model(net.model(), net.samples(8)).models.values()
    assert model.worst_layers()[0].output == difference
    assert [layer.snr > 25 for layer in model.noise] == [True, True, False, False]


def test_the_reported_ratio_is_that_of_the_compiled_file():
    net = classifier()
    samples = net.samples(4)
    result = compiler.compile_model(net.model(), samples)
    with km.Session(result.nef, engine="reference") as session:
        measured = snr(session.run(samples), run_onnx(net.model(), samples))
    assert result.models[32768].output_snr(0) == pytest.approx(measured, abs=0.1)


def test_kernel_rounding_keeps_sums_better_than_rounding_each_tap():
    exact = np.random.default_rng(0).uniform(-100, 100, (500, 9)).astype(np.float32)
    whole = rounded_kernels(exact, 3, 3)
    assert (whole == np.rint(whole)).all()
    assert (whole - exact).sum(axis=1).std() < 0.7 * (np.rint(exact) - exact).sum(axis=1).std()


def test_channels_that_are_alike_cancel_each_others_rounding():
    random = np.random.default_rng(0)
    inputs = 20 * random.normal(size=(2000, 4)) @ random.normal(size=(4, 24)) + random.normal(
        size=(2000, 24)
    )
    exact = random.uniform(-100, 100, (50, 24)).astype(np.float32)
    whole = rounded_across_channels(exact, inputs.T)
    assert (inputs @ (whole - exact).T).std() < 0.5 * (inputs @ (np.rint(exact) - exact).T).std()


def test_a_residual_network_keeps_its_logits():
    net = Net((1, 3, 32, 32))
    net.conv(3, 16, 7, strides=[2, 2])
    net.op("Relu")
    x = net.op("MaxPool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs, stride in ((16, 16, 1), (16, 80, 2), (80, 80, 1)):
        net.conv(inputs, outputs, strides=[stride] * 2, gain=1.5)
        net.op("Relu")
        branch = net.conv(outputs, outputs)
        net.op(
            "Add", branch, x=x if stride == 1 else net.conv(inputs, outputs, 1, x=x, strides=[2, 2])
        )
        x = net.op("Relu")
    net.op("GlobalAveragePool")
    net.op("Flatten")
    net.dense(80, 100)
    assert compiled_snrs(net)[0] > 28


def test_a_detector_with_two_grids_keeps_both():
    net = Net((1, 3, 48, 48))

    def block(inputs, outputs, kernel=3, x=None):
        net.conv(inputs, outputs, kernel, x=x, gain=1.4)
        return net.op("LeakyRelu", alpha=0.1)

    block(3, 8)
    net.op("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    fine = block(8, 16)
    net.op("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
    block(16, 32)
    net.op("MaxPool", kernel_shape=[2, 2], pads=[0, 0, 1, 1])
    coarse = block(32, 16, 1)
    large = net.conv(16, 18, 1)
    block(16, 8, 1, x=coarse)
    net.op("Resize", "", [1.0, 1, 2, 2])
    net.op("Concat", fine, axis=1)
    block(24, 16)
    assert min(compiled_snrs(net, net.conv(16, 18, 1), large)) > 26


STEPS = (
    lambda n, x, _: n.conv(4, 4, 1, x=x),
    lambda n, x, _: n.conv(4, 4, x=x, gain=n.random.uniform(0.3, 3, 4)),
    lambda n, x, _: n.conv(4, 4, x=x, group=4),
    lambda n, x, _: n.op("Relu", x=x),
    lambda n, x, _: n.op("Clip", 0.0, 0.75, x=x),
    lambda n, x, _: n.op("LeakyRelu", x=x, alpha=0.2),
    lambda n, x, _: n.batch_norm(4, x=x),
    lambda n, x, _: n.op("MaxPool", x=x, kernel_shape=[3, 3], pads=[1] * 4),
    lambda n, x, y: n.op("Add", y, x=x),
    lambda n, x, y: n.op("Slice", [2], [6], [1], x=n.op("Concat", y, x=x, axis=1)),
)


@given(
    steps=st.lists(
        st.tuples(st.sampled_from(STEPS), st.integers(1, 2), st.integers(1, 5)),
        min_size=1,
        max_size=7,
    ),
    second_output=st.integers(1, 4),
)
def test_any_wiring_of_layers_keeps_its_signal(steps, second_output):
    net, values = Net((1, 4, 9, 7)), ["x"]
    for step, first, second in steps:
        values.append(
            step(net, values[-min(first, len(values))], values[-min(second, len(values))])
        )
    outputs = dict.fromkeys([values[-1], values[-min(second_output, len(steps))]])
    assert min(compiled_snrs(net, *outputs)) > 15


@pytest.mark.parametrize("weight", [10, 40, 100, 1e4])
def test_ranges_do_not_run_away_through_an_add(weight):
    net = Net()
    first, weights = net.conv(3, 4, 1), net.weights(4, 4, 1, 1)
    weights[0, 0] = weight
    net.op("Add", net.op("Conv", weights), x=first)
    assert compiled_snrs(net)[0] > 28


def test_a_padded_copy_of_the_input_rounds_nothing():
    net = Net((1, 1, 20, 10))
    net.conv(1, 8, (10, 4), pads=[4, 1, 5, 1])
    samples = np.rint(100 * net.samples(8)) / 128
    (model,) = compiler.compile_model(net.model(), samples).models.values()
    copies = [layer for layer in model.noise if layer.shape[1] == 1]
    assert copies
    assert all(layer.snr == 99 for layer in copies)


def with_offset(offset):
    net = Net()
    net.op("Conv", 0.1 * net.weights(4, 3, 3, 3), np.full(4, offset))
    return net


def test_an_output_that_is_mostly_constant_gets_a_small_margin():
    net = with_offset(5.0)
    graph = compiler.quantize_graph(compiler.import_model(net.model()), net.samples(16))
    assert 5.2 < 127 / factor(graph.values[graph.outputs[0]]).item() < 5.8


def test_an_output_is_judged_by_the_part_that_varies():
    net = with_offset(100.0)
    with pytest.warns(km.KneronWarning, match="in the part that varies; layer conv0 loses most"):
        (model,) = compiler.compile_model(net.model(), net.samples(8)).models.values()
    assert model.output_snr(0) > 40


def boxes_and_classes():
    net = Net()
    net.op("Concat", net.conv(3, 6), x=net.conv(3, 4, x="x", gain=200), axis=1)
    return net


def test_an_uneven_output_stays_whole_unless_asked_and_says_so():
    net = boxes_and_classes()
    with pytest.warns(km.KneronWarning, match="under ten steps; --tail"):
        result = compiler.compile_model(net.model(), net.samples(16))
    assert [output.shape[1] for output in km.load(result.nef).model().outputs] == [10]


def test_boxes_and_classes_of_very_different_sizes_get_their_own_steps():
    net, options = boxes_and_classes(), compiler.CompileOptions(split_outputs=True)
    with pytest.warns(km.KneronWarning, match="each is an output with a scale of its own"):
        result = compiler.compile_model(net.model(), net.samples(16), options)
    inputs = net.samples(1)
    with km.Session(result.nef) as session:
        tail = onnxruntime.InferenceSession(result.models[32768].tail())
        feeds = zip(tail.get_inputs(), session.run(inputs), strict=True)
        (got,) = tail.run(None, {port.name: x for port, x in feeds})
    assert snr(got[:, 4:], run_onnx(net.model(), inputs)[0][0, :, 4:]) > 30


def test_a_split_model_has_a_scale_for_each_channel_at_its_edges():
    net, sizes = Net(), np.geomspace(1e-3, 1, 8)
    net.conv(3, 8, gain=sizes)
    net.op("Tanh")
    net.op("Conv", (net.weights(8, 8, 1, 1) / sizes[:, None, None]) * sizes[:, None, None, None])
    net.op("Tanh")
    net.op("Conv", net.weights(4, 8, 1, 1) / sizes[:, None, None])
    inputs = net.samples(4)
    with km.Session(net.model(), calibration=net.samples(16)) as session:
        assert [x.device for x in session.plan] == ["sim", "cpu", "sim", "cpu", "sim"]
        assert snr(session.run(inputs), run_onnx(net.model(), inputs)) > 28


def test_a_session_warns_of_a_poor_result_also_from_its_cache(tmp_path):
    net = Net()
    net.conv(3, 8)
    net.op("Tanh")
    net.op("Conv", net.weights(1, 8, 1, 1) + 0.002 * net.weights(2, 8, 1, 1))
    net.op("Conv", np.array([1.0, -1]).reshape(1, 2, 1, 1))
    samples = net.samples(8)
    for _ in range(2):
        with pytest.warns(km.KneronWarning, match="ratio of only .* layer conv3 loses most"):
            km.Session(net.model(), calibration=samples, cache_dir=tmp_path).close()
