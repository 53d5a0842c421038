import re
import runpy
import sys

import numpy as np

from tests.conftest import ROOT


def test_the_face_example_finds_the_landmarks_that_a_board_found(corpus, monkeypatch, capsys):
    files = corpus / "kl520_ssd_fd_lm"
    arguments = [files / "models_520.nef", files / "absent.bmp", files / "a_woman_640x480.bmp"]
    monkeypatch.setattr(sys, "argv", ["face_pipeline.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / "face_pipeline.py"), run_name="__main__")
    printed = capsys.readouterr()
    assert "absent.bmp" in printed.err
    points = np.array(re.findall(r"\[(\d+), (\d+)\]", printed.out), int)
    # The board's firmware placed its crop 8 pixels further left.
    published = np.array([(263, 167), (328, 177), (282, 214), (256, 237), (319, 245)]) + np.array(
        [8, 0]
    )
    assert np.abs(points - published).max() <= 2
