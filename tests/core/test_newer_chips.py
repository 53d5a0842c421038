"""The core under the real MicroPython, with KL730 and KL630 models."""

import subprocess
import sys

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import dram_formats
from tests.core.test_real_micropython import EXAMPLES
from tests.npu_sim.kl730_files import nef, three_cores
from tests.npu_sim.test_kl730_commands import NOISE, classifier


def assert_classifies_as_the_host(micropython, path, x, folder):
    model = km.load(path).models[0]
    (folder / "input.bin").write_bytes(dram_formats.pack(x, model.inputs[0], model.target))
    command = [sys.executable, EXAMPLES / "npu_server.py", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            output = micropython(EXAMPLES / "classify.py", path, folder / "input.bin", port)
        finally:
            server.terminate()
    with km.Session(path) as session:
        scores = dram_formats.dequantize(session.run_raw(x)[0], model.outputs[0]).ravel()
    ranked = [line.replace(":", "").split()[1:] for line in output.splitlines()[-5:]]
    assert [float(score) for _, score in ranked] == pytest.approx(np.sort(scores)[:-6:-1], abs=1e-4)
    assert all(scores[int(k)] == pytest.approx(float(score), abs=1e-4) for k, score in ranked)


@pytest.mark.parametrize("target", ["KL630", "KL730"])
def test_a_model_is_scheduled_and_decoded(micropython, tmp_path, target):
    (tmp_path / "model.nef").write_bytes(nef(classifier(target)))
    assert_classifies_as_the_host(micropython, tmp_path / "model.nef", NOISE, tmp_path)


def test_a_real_kne_with_strided_outputs_is_too(micropython, corpus, tmp_path):
    x = np.random.default_rng(0).integers(0, 128, (1, 3, 128, 128)).astype(np.int8)
    assert_classifies_as_the_host(micropython, corpus / "kl730_faces/blazeface.nef", x, tmp_path)


STREAMS = """
from kneron_mdl.core.container import Container
model = Container(open("%s", "rb")).open(0)
for segment in range(2):
    print(*[(len(commands), len(weights)) for commands, weights in model.streams(segment)])
"""


def test_a_knes_streams_are_found_in_the_order_that_they_run(micropython, tmp_path):
    (path := tmp_path / "model.nef").write_bytes(three_cores()[0])
    first, _, last = km.load(path).model().schedule
    expected = [str((len(core.commands), len(core.weights))) for core in (first, last)]
    assert micropython("-c", STREAMS % path).splitlines() == expected
