import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from kneron_mdl import analysis, graph, npu_sim
from kneron_mdl.analysis.estimation import compile_for_timing
from kneron_mdl.compiler import compiling
from kneron_mdl.compiler.targets import kl520
from kneron_mdl.npu_sim.estimate import estimate_model
from kneron_mdl.npu_sim.timing import Timing, find_timing
from tests.compiler.targets.kl520 import vendor_listing
from tests.compiler.targets.kl520.networks import Network
from tests.runtime import networks

ROUND = Timing(
    1000, 1000, 8, 8, 64, window_macs_per_cycle=9, point_macs_per_cycle=2, values_per_cycle=4
)


def conv(outputs, inputs, size, groups=1, stride=1):
    weights = np.zeros((outputs, inputs // groups, size, size), np.float32)
    return graph.Conv("c", (), (), weights, graph.FloatFinish(), (stride, stride), groups=groups)


@pytest.fixture(scope="module")
def nef():
    net = Network((3, 32, 32))
    features = net.upsample(net.conv(net.conv("x", 64), 64, stride=2))
    return kl520.generate({4: net.graph(net.dense(net.average(features), 4000))}).nef


@pytest.mark.parametrize(
    ("layer", "channels", "cycles_a_place"),
    [
        (conv(5, 9, 3), 9, 5 * 16),
        (conv(5, 9, 3, stride=2), 9, 5 * 16),
        (conv(5, 3, 7), 3, 5 * 4 * 9),
        (conv(5, 65, 1), 65, 5 * 128 / 2),
        (conv(12, 12, 5, groups=12), 12, 12 * 4 / 4),
        (graph.Add("a", (), (), graph.FloatFinish()), 12, 12 / 4),
    ],
)
def test_padding_channels_rows_and_passes_cost_time(layer, channels, cycles_a_place):
    assert ROUND.arithmetic_seconds(layer, (channels, 9, 10)) == cycles_a_place * 16 * 10 / 1000


def test_the_layers_add_up_and_name_their_bound(nef):
    (found,) = analysis.estimate(nef)
    assert sum(layer.milliseconds for layer in found.layers) == pytest.approx(found.milliseconds)
    assert found.frames_per_second * found.milliseconds == pytest.approx(1000)
    *_, strided, knot, _, dense = found.layers
    assert (strided.shape, strided.bound) == ((1, 64, 16, 16), "arithmetic")
    assert (knot.kind, knot.bound, found.cpu_knots) == ("Upsample (CPU)", None, 1)
    assert (dense.shape, dense.bound) == ((1, 4000, 1, 1), "DRAM")


def test_weights_load_beside_the_arithmetic_and_tensors_do_not(nef):
    model, timing = km.load(nef).model(), find_timing("KL520")
    moved = npu_sim.dram_traffic(model).values()
    slow_chip = estimate_model(model, timing=replace(timing, clock_hz=1))
    tensors = sum(each.read + each.written for each in moved)
    assert slow_chip.dram_milliseconds == pytest.approx(1000 * timing.dram_seconds(tensors))
    fast_chip = estimate_model(model, timing=replace(timing, clock_hz=1e18))
    everything = tensors + sum(each.weights for each in moved)
    assert fast_chip.milliseconds == pytest.approx(1000 * timing.dram_seconds(everything))


def test_the_vendors_streams_come_near_its_published_times(corpus):
    published = [
        (km.load(corpus / "kl520_mobilenet/models_520.nef").model(), 18.46),
        (vendor_listing.model(corpus), 144.4),
        (km.load(corpus / "kl720_regnetx/models_720.nef").model(), 2.19),
    ]
    for model, milliseconds in published:
        assert estimate_model(model, False).milliseconds == pytest.approx(milliseconds, rel=0.15)


def test_every_view_of_a_file_shows_the_same_time(kneron, nef, tmp_path):
    (path := tmp_path / "model.nef").write_bytes(nef)
    (model,) = json.loads(kneron("estimate", path, "--json").stdout)["models"]
    shown = f"about {model['milliseconds']:.2f} ms"
    assert (model["id"], len(model["layers"])) == (4, len(km.lift(nef).layers))
    assert shown in kneron("estimate", path).stdout
    assert shown in kneron("bench", path, "--engine", "numpy", "--seconds", 0).stdout
    kneron("inspect", path, "--html", tmp_path / "page.html")
    assert shown in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "compile it" in kneron("estimate", path, "--target", "KL720", status=1).stderr
    assert "compiled already" in kneron("estimate", path, "--end-at", "x", status=1).stderr


def test_a_source_network_gets_the_time_of_its_compiled_file(kneron, tmp_path):
    onnx.save(networks.plain(), source := tmp_path / "net.onnx")
    np.save(data := tmp_path / "samples.npy", networks.samples())

    def time(*arguments):
        return json.loads(kneron(*arguments, "--json").stdout)["models"][0]["milliseconds"]

    compiled = time("compile", source, "--calibration", data, "-o", tmp_path / "net.nef")
    assert time("estimate", source, "--calibration", data) == compiled
    assert time("estimate", source) == pytest.approx(compiled, rel=0.05)
    assert time("estimate", source, "--input-shape", "1x3x64x64") > 10 * compiled


def test_what_a_source_leaves_to_the_host_is_named():
    net = networks.Net()
    model = net.model(net.node("Softmax", "scores", net.conv("first", "x", 3, 8)))
    with pytest.warns(UserWarning, match=r"without the last 1 node\(s\) \(Softmax\)"):
        analysis.estimate(model)
    with pytest.raises(km.InputError, match="a source model has none"):
        analysis.estimate(model, 3)


def test_a_source_that_takes_bytes_is_calibrated_on_all_of_them():
    net = networks.Net()
    real = net.node("Cast", "real", "x", to=onnx.TensorProto.FLOAT)
    model = net.model(net.conv("first", real, 3, 8))
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    nef = compile_for_timing(model, None, None, None, lambda *_: None)
    assert km.load(nef).model().inputs[0].radix == (-1,)


def test_the_models_own_normalisation_reaches_the_compiler(kneron, tmp_path, monkeypatch):
    seen, quantize = [], compiling.quantize_model
    monkeypatch.setattr(compiling, "quantize_model", lambda *a: seen.append(a[2]) or quantize(*a))
    onnx.save(networks.plain(), source := tmp_path / "net.onnx")
    kneron("estimate", source, "--mean", "1,2,3", "--bgr")
    assert [(each.mean, each.bgr) for each in seen] == [((1, 2, 3), True)]
