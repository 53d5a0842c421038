"""The real KL730 and KL630 models."""

import functools
import re
import runpy
import sys
import warnings
import zlib
from contextlib import suppress

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl import dram_formats, npu_sim
from kneron_mdl.compiler import export_onnx
from kneron_mdl.engines import open_engine
from kneron_mdl.npu_sim.simulator import Simulator
from tests.conftest import ROOT
from tests.graphs import random_inputs
from tests.npu_sim.test_vectors import checksums
from tests.parser.samples import with_word

MODELS = {"blazeface": "kl730_faces", "pfld": "kl730_faces", "emotion": "kl630_emotion"}
VECTORS = [f"{model}_{name}" for model in ("blazeface", "pfld") for name in ("woman", "noise")]
VECTORS += [f"emotion_{name}" for name in ("astronaut", "happy", "neutral", "surprise")]
WOMAN = "kl520_ssd_fd_lm/a_woman_640x480.bmp"


@functools.cache
def opened(corpus, name):
    """The model, and both fast engines."""
    model = km.load(corpus / MODELS[name] / f"{name}.nef").model()
    graph = npu_sim.lift(model)
    return model, graph, [open_engine(graph, engine, 1) for engine in ("numpy", "native")]


def vector(corpus, name):
    """The stored arrays, the input's integers, and the checksums of every command."""
    model = opened(corpus, name.partition("_")[0])[0]
    folder = corpus / f"{model.target.lower()}_vectors"
    arrays = np.load(folder / f"{name}.npz")
    x = dram_formats.unpack(arrays["input"], model.inputs[0], model.target)
    return arrays, x, checksums(folder, name)


@pytest.mark.parametrize("name", VECTORS)
def test_every_command_and_output(corpus, name):
    model, _, engines = opened(corpus, name.partition("_")[0])
    arrays, x, expected = vector(corpus, name)
    dram, seen = npu_sim.Dram(model), []
    dram.stored(model.inputs[0])[:] = arrays["input"].ravel()

    def observe(step, stored):
        seen.append((step.offset, zlib.crc32(stored.tobytes())))

    assert not list(npu_sim.reference_engine(model).run(dram, observe))
    assert seen == expected
    assert dram.view(model.segments["output"].address, arrays["raw"].size).tobytes() == bytes(
        arrays["raw"]
    )
    for engine in engines:
        for tensor, found in zip(model.outputs, engine.run([x]), strict=True):
            assert found.shape == tensor.shape
            np.testing.assert_array_equal(found.ravel(), arrays[f"output{tensor.index}"].ravel())


@pytest.mark.parametrize("name", MODELS)
def test_the_fast_engines_and_the_exact_export_on_noise_and_extremes(corpus, name):
    model, graph, engines = opened(corpus, name)
    reference = Simulator(model, "reference")
    exact = onnxruntime.InferenceSession(export_onnx(model, "exact").SerializeToString())
    for style in ("noise", "extreme"):
        (x,) = random_inputs(graph, 7, style)
        expected = reference.run([x])
        for engine in engines:
            assert all(map(np.array_equal, engine.run([x]), expected))
        feed = {exact.get_inputs()[0].name: dram_formats.dequantize(x, model.inputs[0])}
        floats = map(dram_formats.dequantize, expected, model.outputs)
        assert all(map(np.array_equal, exact.run(None, feed), floats))


@pytest.mark.parametrize("name", MODELS)
def test_the_listing_assembles_to_the_same_bytes(corpus, name):
    model = opened(corpus, name)[0]
    listing = npu_sim.disassemble(model.target, model.commands)
    assert not re.search(r"\.(word|half)", listing)
    assert npu_sim.assemble(listing) == model.commands


@settings(max_examples=6)
@given(st.sampled_from(list(MODELS)), st.sampled_from(["commands", "weights"]), st.data())
def test_damage_behind_repaired_checksums_gives_only_our_errors(corpus, name, part, data):
    stored = (corpus / MODELS[name] / f"{name}.nef").read_bytes()
    content = bytes(getattr(opened(corpus, name)[0], part))
    at = stored.index(content) + 4 * data.draw(st.integers(0, len(content) // 4 - 1))
    damaged = km.load(with_word(stored, at, data.draw(st.integers(0, 2**32 - 1))))
    with warnings.catch_warnings(), suppress(km.FormatError, km.UnsupportedError):
        warnings.simplefilter("ignore", km.KneronWarning)
        assert len(npu_sim.lift(damaged.model()).outputs) == len(damaged.model().outputs)


def test_blazeface_follows_its_float_original(corpus):
    model, _, engines = opened(corpus, "blazeface")
    arrays, x, _ = vector(corpus, "blazeface_woman")
    for tensor, stored, least_db in zip(model.outputs, engines[0].run([x]), (20, 23), strict=True):
        wanted = arrays[f"float{tensor.index}"]
        error = dram_formats.dequantize(stored, tensor) - wanted
        assert 10 * np.log10((wanted**2).sum() / (error**2).sum()) > least_db


def test_blazeface_moves_to_the_kl520_and_finds_the_same_face(
    corpus, kneron, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    arrays, x, _ = vector(corpus, "blazeface_woman")
    x = x.astype(np.float32) / 128
    np.save("others.npy", np.concatenate([x[..., ::-1], np.roll(x, 20, axis=3)]))
    kneron("export", corpus / "kl730_faces/blazeface.nef", "--plain", "-o", "plain.onnx")
    kneron(
        "compile",
        "plain.onnx",
        "--calibration",
        "others.npy",
        "-o",
        "520.nef",
        "--tail",
        "tail.onnx",
    )
    with km.Session("520.nef") as session:
        heads = session.run(x)
    tail = onnxruntime.InferenceSession("tail.onnx")
    offsets, logits = tail.run(
        None, {t.name: y for t, y in zip(tail.get_inputs(), heads, strict=True)}
    )
    best = arrays["float1"].argmax()
    assert logits.argmax() == best
    assert np.abs(offsets[0, best, :4] - arrays["float0"][0, best, :4]).max() < 3  # pixels


def test_the_example_draws_the_face_and_its_landmarks(corpus, tmp_path, monkeypatch, capsys):
    arguments = [corpus / "kl730_faces/blazeface_pfld.nef", corpus / WOMAN, tmp_path / "out.png"]
    monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "face_landmarks_730.py"), run_name="__main__")
    pupils = np.array(re.findall(r"\[(\d+), (\d+)\]", capsys.readouterr().out), int)
    assert np.abs(pupils - [(263, 167), (328, 177)]).max() < 13  # a KL520 board, another network
    x, y = pupils[0]
    assert dram_formats.read_picture(arguments[2])[y, x].tolist() == [0, 255, 0]
