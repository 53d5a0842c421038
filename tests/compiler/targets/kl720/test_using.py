"""What follows from a compiler for the KL720: checking, sessions, training, moving and flashing."""

import json
from contextlib import closing
from unittest import mock

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from firmware_bridge.virtual import DirectLink
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl import compiler
from kneron_mdl.core.chips import KL720
from tests.compiler.networks import Net, classifier, run_onnx, snr
from tests.compiler.training import data
from tests.firmware_bridge import bench


@pytest.fixture
def net(tmp_path, monkeypatch):
    """A folder with m.onnx, which ends in a softmax, and inputs.npy."""
    monkeypatch.chdir(tmp_path)
    net = classifier()
    net.logits, net.inputs = net.model(), net.samples(16)
    net.op("Softmax")
    onnx.save(net.model(), "m.onnx")
    np.save("inputs.npy", net.inputs)
    return net


def compile_(kneron, source, target, output, *more, calibration="inputs.npy", status=0):
    options = ("--calibration", calibration, "--target", target, "-o", output)
    return kneron("compile", source, *options, *more, status=status)


def test_check_follows_the_target(kneron, tmp_path):
    net = Net()
    net.conv(3, 8)
    net.op("Resize", np.float32([]), np.float32([1, 1, 2, 2]), mode="nearest")
    net.conv(8, 4)
    onnx.save(net.model(), tmp_path / "m.onnx")
    for target, place in (("KL520", "knot"), ("KL720", "npu")):
        shown = kneron("check", tmp_path / "m.onnx", "--target", target, "--json").stdout
        report = json.loads(shown)
        assert report["compiles"]
        assert [x["place"] for x in report["nodes"] if x["op_type"] == "Resize"] == [place]


def test_check_warns_as_compile_does_of_what_no_board_takes(kneron, tmp_path):
    net = Net()
    net.conv(3, 64)
    onnx.save(net.model(), tmp_path / "m.onnx")
    with mock.patch.object(KL720, "dram", (KL720.dram[0], KL720.dram[0] + 1024)):
        assert (
            "of device memory" in kneron("check", tmp_path / "m.onnx", "--target", "KL720").stderr
        )


def test_a_compiled_file_is_flashed_to_the_virtual_board_and_runs_there(kneron, net):
    assert "not on a board" in compile_(kneron, "m.onnx", "KL720", "m.nef").stdout
    kneron("validate", "m.nef")
    board = bench.stock_board("KL720", path="flash.img")
    with closing(board.flash):
        bench.write(board, bytes(km.load("m.nef").data))
    board = bench.stock_board("KL720", path="flash.img", strap="flash")
    with closing(board.flash), bench.on_usb(board, "m.nef", model="flash") as session:
        bench.check_against_simulator(session, "m.nef")
        assert snr(session.run(net.inputs), run_onnx(net.logits, net.inputs)[0]) > 25


@pytest.mark.parametrize("device", ["sim:KL720", "usb", "uart:target=KL720"])
def test_a_source_model_runs_in_a_session_on_a_kl720(net, device):
    options = {}
    if device == "usb":
        options["backend"] = VirtualUsbBackend(bench.stock_board("KL720", strap="flash"))
    elif device.startswith("uart"):
        options["link"] = DirectLink(bench.stock_board("KL720"))
    settings = {"calibration": net.inputs, "device_options": options}
    with km.Session("m.onnx", device=device, **settings) as session:
        assert 25 < snr(session.run(net.inputs), run_onnx(net.model(), net.inputs)[0]) < 70
        assert device in str(session.plan).splitlines()[1]


def test_a_file_moves_to_the_other_chip_and_back(kneron, net):
    compile_(kneron, "m.onnx", "KL520", "a.nef", "--model-id", 9)
    np.save("faint.npy", np.concatenate([net.inputs, 0.4 * net.inputs]))
    compile_(kneron, "a.nef", "KL720", "b.nef", calibration="faint.npy")
    compile_(kneron, "b.nef", "KL520", "c.nef")
    expected = run_onnx(net.model(), net.inputs)[0]
    for name, target in (("b.nef", "KL720"), ("c.nef", "KL520")):
        nef = km.load(name)
        assert (nef.target, nef.models[0].id) == (target, 9)
        assert nef.models[0].inputs[0].radix == km.load("a.nef").models[0].inputs[0].radix
        with km.Session(name, source_outputs=True) as session:  # the tail has moved too
            assert snr(session.run(net.inputs), expected) > 22
    assert "built in" in compile_(kneron, "a.nef", "KL720", "d.nef", "--mean", 1, status=1).stderr
    assert "input" in compile_(kneron, "a.nef", "KL720", "a.nef", status=1).stderr


@pytest.mark.parametrize("strides", [(2, 2), (1, 2), (4, 2)])
def test_a_transposed_convolution_moves_to_the_kl520(strides):
    net = Net()
    net.conv(3, 8)
    weights = np.random.default_rng(0).normal(0, 0.2, (8, 4, 4, 4)).astype(np.float32)
    net.op("ConvTranspose", weights, strides=strides, pads=[1] * 4)
    inputs = net.samples(8)
    first = compiler.compile_model(net.model(), inputs, target="KL720").nef
    with km.Session(compiler.compile_model(first, inputs, target="KL520").nef) as session:
        assert snr(session.run(inputs), run_onnx(net.model(), inputs)[0]) > 22


@pytest.mark.parametrize("stride", [3, 5])
def test_the_kl520s_upsampling_for_an_odd_stride_moves_to_the_kl720(stride):
    net = Net()
    net.conv(3, 8)
    weights = np.random.default_rng(0).normal(0, 0.2, (4, 8, 3, 3)).astype(np.float32)
    net.op("Conv", weights, strides=[stride] * 2)
    inputs = net.samples(8)
    first = compiler.compile_model(net.model(), inputs, target="KL520").nef
    for source in (first, net.model()):
        with km.Session(compiler.compile_model(source, inputs, target="KL720").nef) as session:
            assert snr(session.run(inputs), run_onnx(net.model(), inputs)[0]) > 22


def test_moved_models_keep_their_ids_and_the_meaning_of_a_pictures_bytes(kneron, tmp_path):
    data.write_folder(tmp_path / "pictures", 12)
    jobs = {key: (data.network(key), key * data.inputs(12)[0], None) for key in (3, 8)}
    compiler.compile_models(jobs).save(old := tmp_path / "old.nef")
    compile_(kneron, old, "KL720", new := tmp_path / "new.nef", calibration=tmp_path / "pictures")
    picture = data.pictures(1, seed=1)[0][0]
    for key in jobs:
        with km.Session(old, key) as before, km.Session(new, key) as after:
            assert snr(after.run_pictures(picture), before.run_pictures(picture)) > 20
    with pytest.raises(km.Error, match="has the models 3, 8"):
        compiler.compile_model(old, tmp_path / "pictures")


@pytest.mark.parametrize("compiled", [True, False])
def test_fine_tuning_gives_a_kl720_file(compiled):
    inputs, labels = data.inputs(60)
    source = data.network()
    if compiled:
        source = compiler.compile_model(source, inputs, target="KL720").nef
    options = compiler.TrainingOptions(learning_rate=0.02, batch_size=16, layers=2)
    trainer = compiler.Trainer(source, options, classes=3, calibration=inputs, target="KL720")
    trainer.fit(inputs, labels, 5)
    unseen, truth = data.inputs(30, seed=1)
    with km.Session(trainer.to_nef()) as session:
        assert session.model.target == "KL720"
        assert np.mean(session.run(unseen)[0].argmax(axis=1).ravel() == truth) > 0.9
