import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl.postprocess import read_labels, softmax, top_classes
from kneron_mdl.postprocess.classes import probabilities


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shift", [0, 99, 5000, -5000])
def test_softmax_at_any_level(shift):
    for float32 in (False, True):
        found = softmax(np.log([1, 3]) + shift, float32=float32)
        assert found == pytest.approx([0.25, 0.75], abs=1e-3 if float32 else 1e-9)


def test_a_model_s_own_softmax_is_not_repeated():
    assert probabilities(np.array([0.1, 0.89])).tolist() == [0.1, 0.89]
    assert probabilities(np.array([1.0, 1.0])).tolist() == [0.5, 0.5]


def test_the_lower_index_wins_a_tie():
    assert top_classes(np.array([[-128, 5, 7, 5]], np.int8), 3) == [(2, 7), (1, 5), (3, 5)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "café\nbig dog".encode()),
        ("a.txt", "café \r\nbig dog\r\n\r\n".encode("utf-8-sig")),
        ("a.txt", "café\rbig dog".encode("utf-16")),
        ("a.txt", "1 big dog\n0 café\n".encode()),
        ("a.txt", "{0: 'café',\n 1: 'big dog'}".encode()),
        ("a.json", b'["caf\\u00e9", "big dog"]'),
        ("a.json", b'{"1": ["big", "dog"], "0": "caf\\u00e9"}'),
    ],
)
def test_label_files(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_labels(tmp_path / name) == ["café", "big dog"]


def test_names_that_begin_with_numbers(tmp_path):
    (tmp_path / "a.txt").write_text("30 km/h\n50 km/h")
    assert read_labels(tmp_path / "a.txt") == ["30 km/h", "50 km/h"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"\n", "no class names"),
        ("a.txt", b"cat\n\ndog", "empty line follows 'cat'"),
        ("a.txt", b"caf\xe9\ndog", "--encoding"),
        ("a.json", b'{"pet": "dog"}', "neither"),
        ("a.json", b"[" * 100_000, "neither"),
    ],
    ids=range(5),
)
def test_unclear_label_files(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(km.FormatError, match=message):
        read_labels(tmp_path / name)
