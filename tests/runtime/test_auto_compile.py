import json

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from tests.runtime.networks import assert_same, decibels, reference, samples, split


def is_float(session, x):
    quality = decibels(session.run(x)[0], reference(split(), x)[0])
    assert quality > 25
    return quality > 100


def test_the_session_switches_to_the_npu_by_itself(x):
    with km.Session(split(), auto_compile=8) as session:
        session.set_output_layout(0, "NHWC")
        session.run(samples(7))
        assert (session.records.count, session.records.wait(), session.device) == (7, False, "cpu")
        assert "being recorded" in session.plan[0].reason
        while session.device == "cpu":
            assert session.run(x)[0].shape == (1, 8, 12, 4)
        assert [each.device for each in session.plan] == ["sim", "cpu", "sim"]
        assert session.records.count == 8
        session.set_output_layout(0, "NCHW")
        assert not is_float(session, x)


def test_records_carry_over_to_the_next_session(tmp_path, x):
    options = {"auto_compile": 8, "records_file": tmp_path / "records.json"}
    with km.Session(split(), **options) as session:
        session.run(samples(5))
        low, high = session.records.ranges["x"]
        assert_same([low, high], [samples(5).min(axis=(0, 2, 3)), samples(5).max(axis=(0, 2, 3))])
    with km.Session(split(), **options) as session:
        assert session.records.count == 5
        assert is_float(session, samples(3, seed=3))
        assert session.records.wait()
        wanted = session.run(x)
    with km.Session(split(), **options) as session:
        assert session.device == "sim"
        assert_same(session.run(x), wanted)
        session.records.delete()
    assert not options["records_file"].exists()


def test_deleting_starts_the_count_again(x):
    with km.Session(split(), auto_compile=3) as session:
        session.run(samples(2))
        session.records.delete()
        session.run(samples(2))
        session.run(np.full(x.shape, np.inf))
        assert (session.records.count, session.records.wait()) == (2, False)


def test_records_survive_a_resize():
    with km.Session(split(), auto_compile=4) as session:
        session.run(samples(2))
        session.resize_input(0, (1, 3, 6, 6))
        session.run(samples(2, (1, 3, 6, 6)))
        assert session.records.wait()
        session.resize_input(0, (1, 3, 8, 12))
        assert not is_float(session, samples(1))


def test_a_failed_compilation_leaves_the_float_model(x):
    with km.Session(split(), auto_compile=1, compile_timeout=0) as session:
        session.run(x)
        with pytest.warns(km.KneronWarning, match="stays in float"):
            assert is_float(session, x)
        with pytest.raises(km.DeadlineError):
            session.records.wait()


def test_closing_during_compilation_frees_the_board(board, x):
    with km.Session(split(), device="bench", auto_compile=1) as session:
        session.run(x)
    assert board.open_count == 0


@pytest.mark.parametrize(("change", "message"), [
    ({"version": 3}, "newer"),
    ({"model": "0"}, "another model"),
    ({"ranges": {}}, "does not hold records"),
    ({"count": "many"}, "does not hold records"),
    ({"kind": "notes"}, "another kind of file"),
])  # fmt: skip
def test_foreign_records_are_refused_and_kept(tmp_path, x, change, message):
    with km.Session(split(), auto_compile=8) as session:
        session.run(x)
        session.records.save(path := tmp_path / "records.json")
    path.write_text(text := json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(km.Error, match=message):
        km.Session(split(), auto_compile=8, records_file=path)
    assert path.read_text() == text


def test_records_never_replace_the_model(tmp_path):
    onnx.save(split(), path := tmp_path / "model.onnx")
    with km.Session(path, auto_compile=8) as session, pytest.raises(km.Error, match="an input"):
        session.records.save(path)
    assert onnx.load(path) == split()


def test_a_session_outlives_its_file_and_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "model.onnx").write_bytes(split().SerializeToString())
    options = {"auto_compile": 8, "records_file": "ranges.json", "cache_dir": "cache"}
    with km.Session("model.onnx", **options) as session:
        path.unlink()
        (elsewhere := tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir(elsewhere)
        session.run(samples())
        assert session.records.wait()
        assert session.device == "sim"
        session.resize_input(0, (1, 3, 4, 4))
    assert not any(elsewhere.iterdir())
    assert (tmp_path / "ranges.json").exists()
