import csv
import json
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest

from tests.cli.models import CLASS_WEIGHTS, COLOURS, float_classifier, save_colour


@pytest.fixture
def score(kneron, classifier, folders, labels):
    def run(*options, status=0):
        result = kneron("eval", classifier, folders, "--labels", labels, *options, status=status)
        return json.loads(result.stdout) if "--json" in options else result

    return run


def test_accuracy_and_confusion(score, cache):
    report = score("--json")
    assert (report["pictures"], report["top1"], report["top5"]) == (20, 18 / 20, 19 / 20)
    right = [[index, index, 3] for index in range(6)]
    assert report["confusion"] == sorted([*right, [0, 3, 1], [0, 5, 1]])
    red = {"class": 0, "name": "red", "pictures": 5, "predicted": 3, "top1": 0.6, "top5": 0.8}
    assert report["classes"][0] == red
    assert not list(cache.rglob("*.sqlite*"))


def test_text(score):
    result = score()
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["Top-1", "90.00%"] in lines
    assert ["0", "red", "3", ".", ".", "1", ".", "1", "60.00%"] in lines
    assert "Scoring: 20/20" in result.stderr


def test_unreadable_pictures_are_reported_and_passed_over(score, folders):
    (folders / "red/empty.jpg").touch()
    (folders / "red/cut.png").write_bytes((folders / "red/0.png").read_bytes()[:60])
    for ignored in ("red/._0.png", "red/Thumbs.db", "red/notes.txt"):
        (folders / ignored).write_text("no picture")
    report = score("--json")
    assert (report["pictures"], report["unreadable_count"], report["top1"]) == (20, 2, 0.9)
    assert report["unreadable"][1]["picture"] == "red/empty.jpg"
    assert report["unreadable"][1]["error"].startswith("is empty")
    assert "Unreadable: red/cut.png: is a damaged" in score().stderr


def test_against_the_float_model(score, tmp_path):
    source = tmp_path / "float.onnx"
    source.write_bytes(float_classifier())
    against = score("--against", source, "--image-format", "rgba8888", "--json")["float"]
    assert (against["agreement"], against["top1"]) == (1, 0.9)
    assert against["outputs"][0]["max_error"] <= 1 / 32
    assert against["outputs"][0]["snr_db"] > 40

    source.write_bytes(float_classifier(CLASS_WEIGHTS[[1, 0, 2, 3, 4, 5]]))
    against = score("--against", source, "--json")["float"]
    assert (against["agreement"], against["top1"]) == (14 / 20, 12 / 20)
    assert against["outputs"][0]["snr_db"] < 10

    source.write_bytes(float_classifier(CLASS_WEIGHTS[:4]))
    assert "no output of the float model" in score("--against", source, status=1).stderr


def test_a_float_model_with_its_own_layout_and_normalisation(score, tmp_path):
    source = tmp_path / "float.onnx"
    source.write_bytes(float_classifier(CLASS_WEIGHTS / 4, channels_last=True))
    for options, exact in (([], False), (["--mean", 128, "--std", 64], True)):
        (output,) = score("--against", source, "--json", *options)["float"]["outputs"]
        assert (output["max_error"] < 1e-3) == exact


def test_each_picture_s_result_is_kept(kneron, classifier, score, folders, tmp_path):
    save_colour(folders / "=cmd.png", "blue")
    out = tmp_path / "out"
    report = score("--out", out, "--save-outputs", "--json")
    assert json.loads((out / "report.json").read_text()) == report
    assert (report["pictures"], report["labelled"]) == (21, 20)
    with (out / "predictions.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = {row["picture"]: row["name"] for row in csv.DictReader(stream)}
    assert (len(rows), rows["red/close.png"], rows["'=cmd.png"]) == (21, "yellow", "blue")
    kneron("run", classifier, folders / "red/close.png", "--raw", "--out", tmp_path)
    with np.load(out / "outputs/red/close.png.npz") as saved:
        np.testing.assert_array_equal(
            saved["output_0"], np.load(tmp_path / "output_0.npy"), strict=True
        )


def test_saved_outputs_stay_in_their_folder(kneron, classifier, tmp_path):
    save_colour(tmp_path / "a.png", "red")
    table = tmp_path / "lists/labels.csv"
    table.parent.mkdir()
    table.write_text(f"../a.png,0\n{save_colour(tmp_path / 'b.png', 'blue')},2\n")
    kneron("eval", classifier, table, "--out", tmp_path / "out", "--save-outputs")
    assert [path.parent.name for path in tmp_path.rglob("*.npz")] == ["outputs"] * 2


def test_pictures_without_labels(kneron, classifier, folders):
    shown = kneron("eval", classifier, folders / "red").stdout
    assert "no labels" in shown
    assert "Top-1" not in shown


def test_refusals(kneron, classifier, detector, score, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no pictures" in kneron("eval", classifier, tmp_path / "empty", status=1).stderr
    assert "no such file" in kneron("eval", classifier, tmp_path / "absent", status=1).stderr
    assert "--post" in kneron("eval", detector, tmp_path / "empty", status=1).stderr
    assert "--out" in score("--save-outputs", status=1).stderr
    assert "none of the 20 pictures" in score("--resize", "none", status=1).stderr
    assert "also an input" in score("--html", classifier, status=1).stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_page_in_a_browser(score, folders, labels, program, tmp_path):
    hostile = '"><script>document.write(1)</script>'
    labels.write_text("\n".join(f"{name}, {hostile}" for name in COLOURS))
    score("--html", tmp_path / "page.html")
    flags = "--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"
    command = [program("chromium", "chromium-browser", "google-chrome"), *flags, "--dump-dom"]
    shown = subprocess.run(
        [*command, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, check=True
    )
    page = Page(shown.stdout)
    assert "90.00%" in page.text
    assert '"><script>' in page.text
    assert "script" not in page.tags
    assert (page.tags.count("img"), page.tags.count("rect")) == (2, 20)
