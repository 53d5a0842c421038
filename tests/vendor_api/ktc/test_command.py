"""Whole scripts, each in a process of its own, since the command takes that process over."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from kneron_mdl.vendor_api.ktc import paths
from tests.runtime.networks import reference
from tests.vendor_api.ktc.models import PICTURES, assert_close, classifier


@pytest.fixture
def toolchain(tmp_path):
    def run(source, *options, status=0):
        (tmp_path / "script.py").write_text(source)
        command = [sys.executable, "-m", "kneron_mdl", "toolchain", *options, "script.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
        assert done.returncode == status, done.stderr
        return done

    return run


def test_the_vendors_names_are_not_installed():
    assert not any(map(importlib.util.find_spec, ("ktc", "kneronnxopt")))


def test_a_script_and_its_child_share_the_stand_in(toolchain, tmp_path):
    onnx.save(classifier(), tmp_path / "model.onnx")
    np.save(tmp_path / "pictures.npy", PICTURES)
    (tmp_path / "check.py").write_text("""
import kneronnxopt, ktc, numpy as np
x = np.load("../pictures.npy")[0]
np.savez("../got", *ktc.kneron_inference([x], nef_file="/data1/kneron_flow/models_520.nef"))
""")
    source = """
import os, subprocess, sys
import kneronnxopt, ktc, numpy as np, onnx
from ktc.onnx_optimizer import onnx2onnx_flow
onnx.save(onnx2onnx_flow(kneronnxopt.optimize(onnx.load("model.onnx"))), "model.onnx")
km = ktc.ModelConfig(32769, "0001", "520", onnx_path="model.onnx")
pictures = list(np.load("pictures.npy"))
os.mkdir("elsewhere")
os.chdir("elsewhere")
for _ in range(2):
    ktc.kneron_inference(pictures[:1], bie_file=km.analysis({"x": pictures}))
print(ktc.compile([km]))
subprocess.run([sys.executable, "../check.py"], check=True)
"""
    done = toolchain(source, "--data1", "work")
    assert done.stdout == f"{tmp_path.resolve() / 'work/kneron_flow/models_520.nef'}\n"
    assert "Calibrating: 8/8" in done.stderr
    with np.load(tmp_path / "got.npz") as got:
        assert_close(list(got.values()), reference(classifier(), PICTURES[0]))


def test_the_scripts_own_calls_find_data1_but_delete_nothing(toolchain, tmp_path):
    absent = "/no such data1"  # whether or not this machine has a /data1
    source = f"""
import glob, os, pathlib, shutil, numpy as np, onnx
from kneron_mdl.vendor_api.ktc import mounting, paths
assert os.path.isdir("/data1")
paths.DATA1 = D = {absent!r}
mounting.mount()
os.mkdir(D + "/out")
os.makedirs(D + "/out/deep", exist_ok=True)
onnx.save(onnx.load(D + "/model.onnx"), pathlib.Path(D, "out/saved.onnx"))
shutil.copy2(D + "/out/saved.onnx", D + "/out/deep")
np.save(D + "/x.npy", [7])
shutil.move(D + "/x.npy", D + "/out/y.npy")
assert [np.load(path).item() for path in glob.glob(D + "/*/*.npy")] == [7]
assert [len(files) for _, _, files in os.walk(D + "/out")] == [2, 1]
assert not os.path.exists(D + "0")
os.remove(D + "/model.onnx")
"""
    (tmp_path / "work").mkdir()
    onnx.save(classifier(), tmp_path / "work/model.onnx")
    failure = toolchain(source, "--data1", "work", status=1).stderr.splitlines()[-1]
    assert f"{absent}/model.onnx" in failure
    assert onnx.load(tmp_path / "work/out/deep/saved.onnx") == classifier()


def test_a_refusal_names_the_scripts_line(toolchain):
    done = toolchain("import ktc\nktc.onnx_optimizer.keras2onnx_flow('a.h5')", status=1)
    assert "script.py, line 2: Keras models are not converted here" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("is_writable", [True, False])
def test_output_goes_to_the_present_folder_unless_data1_serves(monkeypatch, tmp_path, is_writable):
    monkeypatch.delenv(paths.VARIABLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: is_writable)
    parent = paths.output_folder(None).parent
    assert parent.name == "data1" if is_writable else parent.samefile(tmp_path)
