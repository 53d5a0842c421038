import shutil

import numpy as np
import onnx
import pytest

from tests.cli.models import cell_detector, save_cells
from tests.docs.pages import run_page
from tests.runtime import networks


@pytest.fixture(scope="session")
def tutorial(tmp_path_factory):
    """The tutorial's folder at its end, with the further files that the guides name."""
    start = tmp_path_factory.mktemp("tutorial")
    run_page("tutorial", start)
    folder = start / "demo"
    (folder / "detector.nef").write_bytes(cell_detector())
    save_cells(folder / "scenes/images/0.png", {(1, 2): "red", (3, 0): "green"})
    (folder / "scenes/labels").mkdir()
    (folder / "scenes/labels/0.txt").write_text("0 .375 .625 .25 .25\n1 .875 .125 .25 .25\n")
    np.save(folder / "samples.npy", networks.samples(12, (1, 3, 28, 28)))
    (folder / "filter.nef").write_bytes(networks.compiled())
    onnx.save(networks.split(), folder / "split.onnx")
    np.save(folder / "split_samples.npy", networks.samples())
    return folder


@pytest.fixture
def folder(tutorial, tmp_path):
    return shutil.copytree(tutorial, tmp_path / "demo")
