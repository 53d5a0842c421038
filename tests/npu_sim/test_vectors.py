"""The real models against checksums of every command from another implementation."""

import json
import zlib

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import dram_formats, npu_sim
from kneron_mdl.graph import Conv, Dense
from kneron_mdl.npu_sim.simulator import Simulator

VECTORS = [
    ("kl520", "kungbill_man", "kungbill", None),
    ("kl520", "mobilenet_cat", "mobilenet", None),
    ("kl520", "mobilenet_a_cat", "mobilenet", None),
    ("kl520", "ssd_old_32_a_cat", "ssd_fd_lm", 32),
    ("kl520", "ssd_old_5_a_cat", "ssd_fd_lm", 5),
    ("kl720", "fdfr_3_detector", "fdfr", 3),
    ("kl720", "fdfr_5_landmarks", "fdfr", 5),
    ("kl720", "fdfr_10_recognition", "fdfr", 10),
    ("kl720", "regnetx_shark", "regnetx", None),
]


def load(corpus, chip, folder, model_id=None):
    return km.load(corpus / f"{chip}_{folder}" / f"models_{chip[2:]}.nef").model(model_id)


def checksums(folder, name):
    if (path := folder / f"{name}.json").exists():
        return [(step["offset"], step["crc32"]) for step in json.loads(path.read_text())["steps"]]
    lines = map(str.split, (folder / f"{name}.ladder.txt").read_text().splitlines())
    return [(int(line[0], 16), int(line[-1], 16)) for line in lines]


@pytest.mark.parametrize(("chip", "name", "folder", "model_id"), VECTORS)
def test_every_command_and_output(corpus, chip, name, folder, model_id):
    model, vectors = load(corpus, chip, folder, model_id), corpus / f"{chip}_vectors"
    arrays = np.load(vectors / f"{name}.npz")
    dram, seen = npu_sim.Dram(model), []
    dram.view(model.inputs[0].address, arrays["input"].size)[:] = arrays["input"].ravel()

    def observe(step, stored):
        seen.append((step.offset, zlib.crc32(stored.tobytes())))

    assert not list(npu_sim.reference_engine(model).run(dram, observe))
    assert seen == checksums(vectors, name)
    x = dram_formats.unpack(arrays["input"].tobytes(), model.inputs[0], model.target)
    for tensor, fast in zip(model.outputs, Simulator(model, "numpy").run([x]), strict=True):
        plain = dram_formats.unpack(dram.view(tensor.address, tensor.size), tensor, model.target)
        np.testing.assert_array_equal(plain[0], arrays[f"output{tensor.index}"])
        np.testing.assert_array_equal(fast, plain)


def test_mobilenet_lifts_to_its_whole_layers(corpus):
    graph = npu_sim.lift(load(corpus, "kl520", "mobilenet"))
    convolutions = [layer for layer in graph.layers if isinstance(layer, Conv)]
    assert len(convolutions) == 52
    assert sum(layer.groups > 1 for layer in convolutions) == 17
    assert graph.values[convolutions[0].name].shape == (1, 32, 112, 112)
    assert isinstance(graph.layers[-1], Dense)


def test_regnetx_lifts_to_one_grouped_convolution_a_block(corpus):
    graph = npu_sim.lift(load(corpus, "kl720", "regnetx"))
    grouped = [c for c in graph.layers if isinstance(c, Conv) and c.weights.shape[1:] == (16, 3, 3)]
    assert [layer.groups for layer in grouped] == [2] + [4] * 2 + [10] * 7 + [24] * 12
