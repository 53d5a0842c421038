import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import make_dataclass

import pytest

import kneron_mdl as km
from kneron_mdl._support.guard import outside_the_job
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.evaluation import evaluate, scorer
from tests.cli.models import COLOURS, save_colour


@pytest.fixture
def score(classifier, folders):
    return lambda **options: evaluate(classifier, folders, labels=list(COLOURS), jobs=1, **options)


@pytest.fixture
def reads(monkeypatch):
    paths, read = [], scorer.decode_picture
    monkeypatch.setattr(scorer, "decode_picture", lambda p: paths.append(p) or read(p))
    return paths


def stop_at_seven(stage, done, total):
    if done == 7:
        raise KeyboardInterrupt


@pytest.mark.parametrize("folder", [None, "out"])
def test_an_interrupted_run_loses_and_repeats_nothing(score, reads, tmp_path, folder):
    out = folder and tmp_path / folder
    with pytest.raises(KeyboardInterrupt):
        score(out=out, progress=stop_at_seven)
    resumed = score(out=out)
    assert len(reads) == len(set(reads)) == 20
    assert resumed == score() | {"resumed": 7}


def test_a_killed_run_resumes(classifier, folders, score, tmp_path):
    code = (
        "import os, sys; from kneron_mdl.evaluation import evaluate, journal\n"
        "def progress(stage, done, total):\n"
        "    journal._COMMIT_SECONDS = -1 if done < 5 else 99\n"
        "    if done == 9: os._exit(9)\n"
        "evaluate(*sys.argv[1:3], out=sys.argv[3], jobs=1, progress=progress)"
    )
    command = [sys.executable, "-c", code, classifier, folders, tmp_path / "out"]
    assert subprocess.run(command, check=False).returncode == 9
    assert score(out=tmp_path / "out") == score() | {"resumed": 5}


def test_only_what_changed_is_run_again(score, reads, folders, tmp_path):
    out = tmp_path / "out"
    (folders / "red/late.png").touch()
    score(out=out, save_outputs=True)
    reads.clear()
    save_colour(folders / "red/late.png", "red")
    save_colour(folders / "red/close.png", "red", (50, 50))
    (folders / "red/opposite.png").unlink()
    (out / "outputs/blue/1.png.npz").unlink()
    report = score(out=out, save_outputs=True)
    assert [path.name for path in reads] == ["1.png", "close.png", "late.png"]
    assert (report["pictures"], report["top1"]) == (20, 1)


def test_foreign_results_are_never_mixed_in(score, tmp_path):
    out = tmp_path / "out"
    score(out=out)
    with pytest.raises(km.StateError, match="other options"):
        score(out=out, preprocessing=Preprocessing(resize="corner"))
    with pytest.raises(km.StateError, match="in use"):
        score(out=out, progress=outside_the_job()(lambda *_: score(out=out)))
    assert score(out=out)["resumed"] == 20

    with closing(sqlite3.connect(out / "progress.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(km.UnsupportedError, match="newer"):
        score(out=out)
    (out / "progress.sqlite").write_bytes(b"damaged" * 99)
    with pytest.raises(km.FormatError, match="damaged"):
        score(out=out)


def test_it_runs_without_a_cache_folder(score, cache):
    cache.touch()
    with pytest.warns(km.KneronWarning, match="cannot be resumed"):
        assert score()["pictures"] == 20


def test_a_new_version_and_new_options_leave_results_usable(score, tmp_path, monkeypatch):
    score(out=tmp_path / "out")
    monkeypatch.setattr(km, "__version__", "9.0")
    later = make_dataclass("Preprocessing", [("new", int, 0)], bases=(Preprocessing,), frozen=True)
    assert score(out=tmp_path / "out", preprocessing=later())["resumed"] == 20
    with pytest.raises(km.StateError, match="other options"):
        score(out=tmp_path / "out", preprocessing=later(new=1))
