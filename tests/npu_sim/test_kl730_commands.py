"""The commands and `Session` on KL730 and KL630 files of our own."""

import json

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import dram_formats
from tests.npu_sim.kl730_files import nef, three_cores
from tests.npu_sim.kl730_streams import Net

NOISE = np.random.default_rng(0).integers(-128, 128, (1, 3, 6, 8)).astype(np.int8)


def classifier(target, seed=0):
    net = Net(target, seed=seed)
    net.output(net.conv(net.average(net.conv(net.input, 16, 3, wide=True)), 16), 10)
    return net


@pytest.mark.parametrize("engine", ["reference", "numpy", "native"])
def test_the_cores_of_a_kne_run_in_the_order_of_their_dependencies(engine):
    data, formula = three_cores()
    with km.Session(data, engine=engine) as session:
        np.testing.assert_array_equal(session.run_raw(NOISE)[0], formula(NOISE)[0])


@pytest.mark.parametrize(
    ("target", "claim"), [("KL730", "functionally correct"), ("KL630", "plausible on one model")]
)
def test_the_commands_of_the_older_chips_serve(kneron, tmp_path, monkeypatch, target, claim):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "a.nef").write_bytes(nef(net := classifier(target)))
    (tmp_path / "b.nef").write_bytes(nef(classifier(target, seed=1)))
    best = net.results(NOISE)[0].argmax()
    (picture := tmp_path / "data" / str(best) / "noise.png").parent.mkdir(parents=True)
    dram_formats.write_picture(picture, NOISE[0].transpose(1, 2, 0).view(np.uint8) ^ 128)
    dram_formats.write_picture("larger.png", np.zeros((20, 20, 3), np.uint8))
    whole_bytes = ("--image-format", "rgba8888")

    assert "done on the host" in kneron("run", "a.nef", "larger.png").stderr
    kneron("run", "a.nef", picture, *whole_bytes, "--raw", "--out", "first")
    np.testing.assert_array_equal(np.load("first/output_0.npy"), net.results(NOISE)[0])
    assert "Top-1  100.00%" in kneron("eval", "a.nef", "data", *whole_bytes).stdout
    assert "all 10 values equal" in kneron("compare", "a.nef", picture, "--device", "sim").stdout
    layers = kneron("inspect", "a.nef", "--layers").stdout
    assert claim in layers
    assert "bit-accurate" not in layers
    kneron("inspect", "a.nef", "--html", "page.html")
    assert "conv_0" in (tmp_path / "page.html").read_text()
    assert "conv_0" in kneron("diff", "a.nef", "b.nef").stdout
    assert "conv_0" in json.dumps(json.loads(kneron("bench", "a.nef", "--json").stdout))
    assert "sound" in kneron("validate", "a.nef").stdout
