import pytest

from kneron_mdl import Session
from tests.docs.pages import examples


@pytest.mark.parametrize(
    "place",
    [("formats", "Tensor layouts"), ("running", "Pre-processing"), ("running", "Post-processing")],
)
def test_the_first_example_holds(place):
    assert "assert" in examples(*place)[0]
    exec(examples(*place)[0], {})


def test_the_detector_example(corpus, tmp_path, monkeypatch):
    folder = corpus / "kl520_ssd_fd_lm"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "woman.bmp").write_bytes((folder / "a_woman_640x480.bmp").read_bytes())
    with Session(folder / "models_520.nef", 32) as session:
        exec(examples("running", "Boxes")[0], names := {"session": session})
    assert len(names["found"]) == 1
    assert (tmp_path / "face.png").exists()
