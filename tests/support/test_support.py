import re
import subprocess
import sys

import pytest

import kneron_mdl as km
from kneron_mdl._support.extras import require
from kneron_mdl._support.files import atomic_writer, write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli import cli
from tests.conftest import ROOT


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "out").write_text("old")

    def fail_midway():
        with atomic_writer(tmp_path / "out") as stream:
            stream.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


@pytest.mark.parametrize("named", [".", "fw_info.bin", "all_models.bin", "sub/../all_models.bin"])
def test_an_input_is_never_overwritten(tmp_path, named):
    (tmp_path / "sub").mkdir()
    (tmp_path / "all_models.bin").write_text("model")
    with pytest.raises(km.InputError, match="also an input"):
        write_atomically(tmp_path / "all_models.bin", b"", [tmp_path / named])
    assert (tmp_path / "all_models.bin").read_text() == "model"


def test_terminal_codes_are_spelled_out():
    assert printable("caf\xe9\x1b[2J\n\u202e") == "caf\xe9\\x1b[2J\\n\\u202e"


def test_a_missing_extra_is_named_with_its_install_command():
    with pytest.raises(km.UnsupportedError, match=r'pip install "\.\[usb\]"'):
        require("no_such_package", "usb")


def test_every_public_name_loads_without_the_extras():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "usb", "cv2"]))
import kneron_mdl as km
print(all(getattr(km, name) is not None for name in dir(km)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT) == "True\n"


@pytest.mark.parametrize("name", cli.list_commands(None))
def test_every_command_has_help(kneron, name):
    assert f"{name} [OPTIONS]" in kneron(name, "--help").stdout


def test_help_imports_no_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "kneron_mdl", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "click" in result.stderr
    assert "numpy" not in result.stderr


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    linked = set()
    for page in pages:
        for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text("utf-8")):
            linked.add((page.parent / target).resolve())
    assert [path for path in linked if not path.exists()] == []
    assert [page.name for page in pages[1:] if page not in linked] == []
