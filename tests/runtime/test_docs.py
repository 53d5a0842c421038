import re
import runpy
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.compiler.training import data
from tests.conftest import ROOT
from tests.docs.pages import section
from tests.runtime.networks import compiled, samples, split

HEADER_MAP = section("migrating", "nnfw, NNAPI and the TFLite delegate")
ROWS = re.findall(r"^\| (`.+?) \| (.+) \|$", HEADER_MAP, re.MULTILINE)
EXAMPLES = [(names, cell) for names, cell in ROWS if cell.startswith("`")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.nef").write_bytes(compiled())
    onnx.save(split(), "model.onnx")
    np.save("samples.npy", samples())
    (tmp_path / "classifier.nef").write_bytes(data.compiled())
    np.save("inputs.npy", data.inputs(12)[0])
    Image.new("RGB", (24, 16), "teal").save("photo.jpg")
    return tmp_path


def run_blocks(text):
    blocks, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL), {}
    assert blocks
    for block in blocks:
        exec(block, names)
    return names


@pytest.mark.parametrize("page", ["sessions", "retraining"])
def test_a_pages_examples_run_and_print_what_it_shows(page, folder, capsys):
    text = section(page).split("## Your own operators")[0]
    run_blocks(text)
    printed = capsys.readouterr().out
    assert all(shown in printed for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL))


@pytest.mark.parametrize(("names", "cell"), EXAMPLES, ids=[n.split("`")[1] for n, _ in EXAMPLES])
def test_each_row_of_the_header_map_runs(names, cell, folder):
    exec(cell.split("`")[1], run_blocks(HEADER_MAP))


def test_the_header_map_names_every_function(shared):
    patterns = {
        "nnfw": r"NNFW_STATUS (nnfw_\w+)\(",
        "nnfw_experimental": r"(?m)^NNFW_STATUS (nnfw_\w+)\(",
        "NeuralNetworksTypes": r"\(\*(\w+)_fn\)",
        "nnapi_delegate": r"\b((?:Get|Do|Register|Cache|Stateful|NnApi)\w+)\(",
    }
    mapped = set(re.findall(r"`(\w+)`", " ".join(names for names, _ in ROWS)))
    for header, pattern in patterns.items():
        functions = re.findall(pattern, (shared / "api" / f"{header}.h.txt").read_text())
        assert len(functions) > 10
        assert {name.removeprefix("ANeuralNetworks").lstrip("_") for name in functions} <= mapped


def test_only_hardware_buffers_and_loop_timeouts_do_not_apply():
    left = [names for names, cell in ROWS if cell[0] != "`"]
    assert left == ["`Execution_setLoopTimeout`", "`Memory_createFromAHardwareBuffer`"]


def test_the_face_example_finds_the_landmarks_that_a_board_found(corpus, monkeypatch, capsys):
    files = corpus / "kl520_ssd_fd_lm"
    arguments = [files / "models_520.nef", files / "absent.bmp", files / "a_woman_640x480.bmp"]
    monkeypatch.setattr(sys, "argv", ["face_pipeline.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "face_pipeline.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert "absent.bmp" in printed.err
    points = np.array(re.findall(r"\[(\d+), (\d+)\]", printed.out), int)
    # The board's firmware placed its crop 8 pixels further left.
    published = np.array([(263, 167), (328, 177), (282, 214), (256, 237), (319, 245)]) + np.array(
        [8, 0]
    )
    assert np.abs(points - published).max() <= 2
