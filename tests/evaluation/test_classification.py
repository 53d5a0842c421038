import csv
import json
import subprocess
from html.parser import HTMLParser

import numpy as np
import onnx
import pytest

import kneron_mdl as km
from kneron_mdl.evaluation import evaluate, open_dataset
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


def test_evaluate_takes_the_command_s_options(classifier, folders, labels, score):
    report = evaluate(
        classifier, folders, labels=str(labels), post="softmax", resize="corner", jobs=1
    )
    assert json.loads(json.dumps(report)) == score("--json", "--resize", "corner")
    with pytest.raises(km.InputError, match="need a detector"):
        evaluate(classifier, folders, threshold=0.5)


def test_predictions_read_back_as_labels(kneron, classifier, folders, labels):
    names = {"9.41\u202fAM.png", "=1+1.png", 'a, "b".png', "two\nlines.png"}
    for name in names:
        save_colour(folders / "odd" / name, "red")
    kneron("eval", classifier, folders / "odd", "--labels", labels, "--out", folders / "odd")
    table = folders / "odd/predictions.csv"
    samples = list(open_dataset(table, label_column="name").samples)
    assert {(sample.path.name, sample.label) for sample in samples} == {(n, "red") for n in names}


def test_numbers_that_are_being_lost_give_warnings(score, tmp_path):
    assert "suits --normalize kneron, not yolo" in score("--normalize", "yolo").stderr
    source = tmp_path / "float.onnx"
    source.write_bytes(float_classifier())
    assert "Warning" not in score("--against", source).stderr
    assert "signal-to-noise ratio of only" in score("--against", source, "--std", 9).stderr


def test_against_a_model_with_external_weights(score, tmp_path):
    def save(weights):
        (tmp_path / "weights").unlink(missing_ok=True)
        model = onnx.load_from_string(float_classifier(weights))
        options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(model, tmp_path / "split.onnx", **options)
        return "--against", tmp_path / "split.onnx", "--out", tmp_path / "out"

    assert score(*save(CLASS_WEIGHTS), "--json")["float"]["agreement"] == 1
    assert "another model" in score(*save(-CLASS_WEIGHTS), status=1).stderr


def test_any_outputs_are_compared_on_any_pictures(kneron, folders, tmp_path):
    (tmp_path / "two.onnx").write_bytes(two_maps())
    kneron("compile", tmp_path / "two.onnx", "--calibration", folders, "-o", tmp_path / "two.nef")
    line = "eval", tmp_path / "two.nef", folders, "--against", tmp_path / "two.onnx"
    result = kneron(*line, "--out", tmp_path / "out", "--html", tmp_path / "page.html")
    assert "labels are not used" in result.stderr
    assert result.stdout.count("signal to noise") == 2
    report = json.loads(kneron(*line, "--unlabelled", "--json").stdout)
    assert (report["task"], report["pictures"]) == ("comparison", 20)
    assert all(output["snr_db"] > 25 for output in report["float"]["outputs"])


def two_maps():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13]>
        maps (float[1, 3, 16, 16] x) => (float[1, 2, 16, 16] a, float[1, 1, 16, 16] b)
        <float[2, 3, 1, 1] u = {1, 0, -1, 0, 1, 1}, float[1, 3, 1, 1] v = {2, -1, 1}>
        { a = Conv(x, u)  b = Conv(x, v) }"""
    )
    return model.SerializeToString()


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
