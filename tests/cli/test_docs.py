import re

import pytest

from kneron_mdl import Session
from tests.conftest import ROOT


def examples(page):
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", text, re.S)


@pytest.mark.parametrize("page", ["layouts", "preprocessing", "postprocessing"])
def test_the_first_example_holds(page):
    assert "assert" in examples(page)[0]
    exec(examples(page)[0], {})


def test_the_detector_example(corpus, tmp_path, monkeypatch):
    folder = corpus / "kl520_ssd_fd_lm"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "woman.bmp").write_bytes((folder / "a_woman_640x480.bmp").read_bytes())
    with Session(folder / "models_520.nef", 32) as session:
        exec(examples("postprocessing")[1], names := {"session": session})
    assert len(names["found"]) == 1
    assert (tmp_path / "face.png").exists()
