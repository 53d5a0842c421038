"""The one guard for outputs, in every command."""

import errno
import itertools
import os
import re
import shutil
import stat

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import kneron_mdl as km
from kneron_mdl._support.files import fitting_name, write_atomically
from kneron_mdl._support.guard import note_input, one_job, outside_the_job
from kneron_mdl.cli import cli
from kneron_mdl.cli._common import OUTPUT, PATH
from kneron_mdl.evaluation import evaluate
from tests.cli.models import COLOURS, float_classifier, float_detector, save_cells, save_colour


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def arguments_for(command, values):
    """A command line that gives these parameters, and whatever must stand before them."""
    options, positional = [], []
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            positional.append(values.get(parameter, "absent"))
        elif parameter in values:
            options += [parameter.opts[0], *[values[parameter]] * parameter.nargs]
    return options + positional


@pytest.mark.parametrize("name", cli.list_commands(None))
def test_no_command_replaces_an_input_or_a_read_only_file(kneron, tmp_path, name):
    command = cli.get_command(None, name)
    kinds = {each: getattr(each.type, "types", [each.type])[0] for each in command.params}
    paths = [each for each, kind in kinds.items() if isinstance(kind, click.Path | click.File)]
    inputs, outputs = ([each for each in paths if kinds[each] is kind] for kind in (PATH, OUTPUT))
    assert len(inputs) + len(outputs) == len(paths), "a path has the type PATH or OUTPUT"
    helps = [getattr(each, "help", None) or "" for each in inputs]
    assert [text for text in helps if re.search(r"(?i)\b(write|save|export)\b", text)] == []

    (tmp_path / "precious").write_text("data")
    (tmp_path / "link").symlink_to("precious")
    for given, written in itertools.product(inputs, outputs):
        line = arguments_for(command, {given: "precious", written: "link"})
        assert "link is also an input" in kneron(name, *line, status=1).stderr
    for first, second in itertools.combinations(outputs, 2):
        line = arguments_for(command, {first: "new", second: "./new"})
        assert "two outputs would be written to" in kneron(name, *line, status=1).stderr
    (tmp_path / "precious").chmod(0o444)
    for written in outputs:
        line = arguments_for(command, {written: "precious"})
        assert "precious is read-only" in kneron(name, *line, status=1).stderr
    assert (tmp_path / "precious").read_text() == "data"


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("eval colours.nef pictures --labels out/report.json --out out", "out/report.json"),
        ("run det.onnx pictures/a.png --calibration out/output_0.npy -o out", "out/output_0.npy"),
        ("run cells.nef pictures/a.png pictures/a.png -o out --labels NAMES", "NAMES"),
        (
            "run det.onnx pictures/a.png --calibration pictures --post yolox --draw pictures/b.png",
            "pictures/b.png",
        ),
        ("compile det.onnx --calibration pictures -o pictures/b.png", "pictures/b.png"),
        ("compile det.onnx --calibration new.json -o new", "new.json"),
        ("run det.nef pictures/a.png --post yolox --draw det.nef.json", "det.nef.json"),
        ("compile split.onnx --calibration pictures -o weights", "weights"),
        ("quantize split.onnx --mode wo-i8-sym -o weights", "weights"),
        ("pack parts -o parts/manifest.json", "parts/manifest.json"),
        ("export parts -o parts/container.bin", "parts/container.bin"),
        ("export parts -o parts/all_models.bin", "parts/all_models.bin"),
    ],
)
def test_an_input_that_no_flag_names_is_kept_too(
    kneron, classifier, detector, tmp_path, line, kept
):
    names = "out/0001_a/output_0.npy"
    line, kept = line.replace("NAMES", names), kept.replace("NAMES", names)
    for name in ("a", "b"):
        save_cells(tmp_path / f"pictures/{name}.png", {(1, 2): "red"})
    write_atomically("out/report.json", repr(list(COLOURS)).replace("'", '"').encode())
    write_atomically(names, b"red\ngreen")
    np.save("out/output_0.npy", np.ones((2, *km.load(detector).model().inputs[0].shape[1:]), "f4"))
    (tmp_path / "det.onnx").write_bytes(float_detector())
    model = onnx.load_from_string(float_classifier())
    onnx.save(model, "split.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    kneron("extract", classifier, "-o", "parts")
    shutil.copy("out/output_0.npy", "new.json")
    if "det.nef" in line:
        kneron("compile", "det.onnx", "--calibration", "pictures", "-o", "det.nef")
    before = (tmp_path / kept).read_bytes()
    assert "also an input" in kneron(*line.split(), status=1).stderr
    assert (tmp_path / kept).read_bytes() == before


def test_evaluate_guards_its_inputs_by_itself(classifier, tmp_path):
    save_colour(tmp_path / "pictures/a.png", "red")
    write_atomically("out/predictions.csv", b"../pictures/a.png,0")
    with pytest.raises(km.InputError, match="also an input"):
        evaluate(classifier, "out/predictions.csv", out="out")


def test_an_earlier_output_is_replaced_and_keeps_its_mode(kneron, classifier):
    shutil.copy(classifier, "private.nef")
    os.chmod("private.nef", 0o600)
    kneron("combine", classifier, "-o", "private.nef", "--renumber", "7=8")
    assert km.load("private.nef").model().id == 8
    assert stat.S_IMODE(os.stat("private.nef").st_mode) == 0o600


def test_a_script_may_rewrite_what_it_has_read(tmp_path):
    write_atomically("own", b"first")
    with one_job():
        note_input("own")
        with outside_the_job():
            write_atomically("own", b"second")
    assert (tmp_path / "own").read_bytes() == b"second"


def test_a_failed_write_names_its_file(kneron, classifier, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    result = kneron("combine", classifier, "-o", classifier / "a.nef", status=1)
    assert f"cannot write {classifier / 'a.nef'}" in result.stderr
    monkeypatch.setattr(os, "fsync", full)
    result = kneron("combine", classifier, "-o", "new.nef", status=1)
    assert "cannot write new.nef: No space left" in result.stderr
    assert os.listdir(tmp_path) == [classifier.name]


def test_the_longest_legal_names(kneron, classifier, tmp_path):
    pictures = [save_colour(tmp_path / "in" / f"{'猫' * 83}{n}.png", "red") for n in range(2)]
    kneron("combine", classifier, "-o", "猫" * 85)
    kneron("run", classifier, *pictures, "--out", "runs")
    kneron("eval", classifier, "in", "--out", "scores", "--save-outputs")
    assert len(os.listdir("runs")) == len(os.listdir("scores/outputs")) == 2
    assert fitting_name("cat", ".npz") == "cat.npz"


@pytest.mark.parametrize("line", ["inspect a X", "X", "--X", "run a b --top X", "inspect X"])
def test_no_escape_code_reaches_the_terminal(line):
    result = CliRunner().invoke(cli, line.replace("X", "x\x1b]0;T\x07").split(), color=True)
    assert result.exit_code
    assert "\\x1b" in result.output
    assert "\x1b" not in result.output
