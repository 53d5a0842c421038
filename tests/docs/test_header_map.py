import re

import numpy as np
import onnx
import pytest

from tests.docs.pages import examples, section
from tests.runtime.networks import compiled, samples, split

HEADING = "nnfw, NNAPI and the TFLite delegate"
ROWS = re.findall(r"^\| (`.+?) \| (.+) \|$", section("migrating", HEADING), re.MULTILINE)
EXAMPLES = [(names, cell) for names, cell in ROWS if cell.startswith("`")]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "filter.nef").write_bytes(compiled())
    onnx.save(split(), "split.onnx")
    np.save("split_samples.npy", samples())
    return tmp_path


def set_up():
    (code,) = examples("migrating", HEADING)
    exec(code, names := {})
    return names


@pytest.mark.parametrize(("names", "cell"), EXAMPLES, ids=[n.split("`")[1] for n, _ in EXAMPLES])
def test_each_row_of_the_header_map_runs(names, cell, folder):
    exec(cell.split("`")[1], set_up())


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
