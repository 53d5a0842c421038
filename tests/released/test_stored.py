"""What a release stored opens whole. Each .zip here was written by `store.py` of that release."""

import json
import os
import shutil
import sqlite3
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import kneron_mdl as km
from firmware_bridge.virtual import BoardOptions, DirectLink, VirtualBoard
from kneron_mdl import parser
from kneron_mdl.runtime.evaluation import evaluate
from tests.released import store


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("*.zip")), ids=lambda path: path.stem
)
def _unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def outputs(session):
    with session:
        return session.run(np.load("samples.npy"))[0]


def assert_near_the_stored_outputs(session):
    assert session.device == "sim"
    expected = np.load("outputs.npy").reshape(-1, 2)
    np.testing.assert_allclose(outputs(session), expected, atol=0.05 * abs(expected).max())


@pytest.mark.parametrize("source", ["model.nef", "extracted"])
def test_a_compiled_model_gives_the_same_outputs(source):
    assert km.validate(source).sound
    np.testing.assert_array_equal(outputs(km.Session(source)), np.load("outputs.npy"))


def test_an_extracted_folder_packs_to_its_nef():
    assert parser.pack("extracted") == Path("model.nef").read_bytes()


def test_a_cache_is_read_or_quietly_rebuilt():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cache")
        session = km.Session("model.onnx", calibration=np.load("samples.npy"), cache_dir="cache")
    assert_near_the_stored_outputs(session)


def test_recorded_ranges_compile_without_another_run():
    session = km.Session("model.onnx", auto_compile=4, records_file="ranges.json")
    assert session.records.wait(60)
    session.run(np.load("samples.npy"))
    assert_near_the_stored_outputs(session)


def move_the_journal_here():
    with closing(sqlite3.connect("evaluation/progress.sqlite")) as journal, journal:
        for (key,) in journal.execute("SELECT path FROM records").fetchall():
            path = Path(*Path(json.loads(key)).parts[-3:]).absolute()
            os.utime(path, (store.PICTURE_TIME, store.PICTURE_TIME))
            query = "UPDATE records SET path = ? WHERE path = ?"
            journal.execute(query, (json.dumps(str(path)), key))


def test_an_evaluation_resumes():
    stored = json.loads(Path("evaluation/report.json").read_text())
    move_the_journal_here()
    report = evaluate("model.nef", "pictures", out="evaluation", jobs=1)
    assert report["resumed"] == report["pictures"] == 10
    assert report["top1"] == stored["top1"]
    assert report.keys() >= stored.keys()


def test_training_goes_on_from_a_checkpoint():
    done = store.finetune(epochs=1).history
    assert len(done) == 2
    assert store.finetune(epochs=3).history[:-1] == done


def test_a_board_runs_the_model_in_a_flash_image():
    with closing(VirtualBoard("KL520", "flash.img", BoardOptions(strap="flash"))) as board:
        options = {"link": DirectLink(board), "model": "flash"}
        session = km.Session("model.nef", device="serial", device_options=options)
        np.testing.assert_array_equal(outputs(session), np.load("outputs.npy"))
