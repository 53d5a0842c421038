import json
from contextlib import closing

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import kneron_mdl as km
from kneron_mdl.evaluation import evaluate, open_dataset
from kneron_mdl.evaluation.average_precision import AveragePrecision
from kneron_mdl.postprocess import Detections
from kneron_mdl.reports.evaluation.page import render_page
from tests.cli.models import float_detector, save_cells, save_colour

COCO_ORDER = (
    *("map", "map50", "map75", "map_small", "map_medium", "map_large"),
    *("recall_at_1", "recall_at_10", "recall", "recall_small", "recall_medium", "recall_large"),
)


def assert_equals_pycocotools(summary, document, results):
    truth = COCO()
    truth.dataset = {"info": {}, **document}
    truth.createIndex()
    scoring = COCOeval(truth, truth.loadRes(results), "bbox")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    ours = [-1 if summary[key] is None else summary[key] for key in COCO_ORDER]
    assert ours == pytest.approx(scoring.stats.tolist(), abs=1e-12)


def coco_document(truths, category_ids):
    annotations = [
        {"image_id": image, "category_id": category_ids[int(row[0])], "bbox": list(row[1:5])}
        | {"area": row[5], "iscrowd": int(row[6])}
        for image, rows in enumerate(truths)
        for row in rows
    ]
    return {
        "images": [{"id": image, "file_name": f"{image}.png"} for image in range(len(truths))],
        "categories": [{"id": number, "name": f"kind {number}"} for number in category_ids],
        "annotations": [entry | {"id": n} for n, entry in enumerate(annotations, 1)],
    }


def random_picture(rng):
    """On a coarse lattice and with few scores, so that overlaps and scores often tie."""
    count = rng.integers(0, 9)
    boxes = rng.integers(1, 9, (count, 4)) * rng.choice([4, 16], (count, 1))
    areas = boxes[:, 2] * boxes[:, 3] * rng.choice([1, 0.5], count)
    truth = np.column_stack([rng.integers(0, 3, count), boxes, areas, rng.random(count) < 0.15])
    truth = truth[rng.integers(0, max(count, 1), count)]
    found = np.repeat(truth[:, :5], rng.choice([0, 1, 3, 60], count, p=[0.2, 0.4, 0.35, 0.05]), 0)
    found[:, 1:] += rng.choice([0, 0, 0, 2, -2, 8], (len(found), 4))
    found = np.vstack([found, rng.integers(1, 4, (rng.integers(0, 3), 5)) * [1, 9, 9, 20, 20]])
    return truth, found, rng.integers(1, 20, len(found)) / 20


@pytest.mark.parametrize("seed", range(6))
def test_all_twelve_figures_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)
    pictures = [random_picture(rng) for _ in range(12)]
    results = []
    with closing(AveragePrecision(4)) as precision:
        for image, (truth, found, scores) in enumerate(pictures):
            corners = np.hstack([found[:, 1:3], found[:, 1:3] + found[:, 3:]])
            precision.add(Detections(corners, scores, found[:, 0].astype(int)), truth)
            results += [
                {"image_id": image, "category_id": int(row[0]), "bbox": row[1:], "score": score}
                for row, score in zip(found.tolist(), scores, strict=True)
            ]
        summary = precision.summary()
    assert 0.02 < summary["map"] < 0.9
    assert_equals_pycocotools(summary, coco_document([p[0] for p in pictures], range(4)), results)


# Class, x, y, width and height in a 64x64 picture: one exact, one shifted, and one that is absent.
TRUTHS = [[(0, 16, 32, 16, 16), (1, 50, 0, 14, 16)], [(0, 0, 0, 16, 16)], []]


@pytest.fixture
def scenes(tmp_path):
    cells = [{(1, 2): "red", (3, 0): "green"}, {(2, 2): "red"}, {}]
    for number, scene in enumerate(cells):
        save_cells(tmp_path / f"set/images/{number}.png", scene)
    return tmp_path / "set"


def write_yolo(folder):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(TRUTHS[:2]):
        lines = [
            f"{c} {(x + w / 2) / 64} {(y + h / 2) / 64} {w / 64} {h / 64}\r\n"
            for c, x, y, w, h in rows
        ]
        (folder / f"{number}.txt").write_text("".join(lines))


def test_coco_and_yolo_labels_from_end_to_end(kneron, detector, scenes, tmp_path):
    def score(*options):
        return json.loads(
            kneron(
                "eval", detector, scenes, "--post", "yolox", "--threshold", 0.5, "--json", *options
            ).stdout
        )

    write_yolo(scenes / "labels")
    from_yolo = score("--html", tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<polyline") == 3
    assert [row["ap"] for row in from_yolo["classes"]] == pytest.approx([51 / 101, 0.8])

    document = coco_document(
        [[(*row, row[3] * row[4], 0) for row in rows] for rows in TRUTHS], (3, 8)
    )
    (scenes / "instances.json").write_text(json.dumps(document))
    from_coco = score("--out", tmp_path / "out")
    assert [from_coco[key] for key in COCO_ORDER] == [from_yolo[key] for key in COCO_ORDER]
    results = json.loads((tmp_path / "out/detections.json").read_text())
    assert_equals_pycocotools(from_coco, document, results)

    (tmp_path / "names.txt").write_text("kind 8\nkind 3")
    assert score("--labels", tmp_path / "names.txt")["map"] < 0.1
    assert "1 kind 8" in kneron("eval", detector, scenes, "--post", "yolox").stdout


def test_against_the_float_detector(kneron, detector, scenes, tmp_path):
    write_yolo(scenes / "labels")
    source = tmp_path / "float.onnx"
    options = "--post", "yolox", "--threshold", 0.1, "--against", source, "--json"
    source.write_bytes(float_detector())
    report = json.loads(kneron("eval", detector, scenes, *options).stdout)
    assert (report["float"]["agreement"], report["float"]["map"]) == (1, report["map"])
    source.write_bytes(float_detector(bias=[8, 8, -16, -16, 64, 0, 0]))  # much smaller boxes
    report = json.loads(kneron("eval", detector, scenes, *options).stdout)
    assert (report["float"]["agreement"], report["float"]["map"]) == (0, 0)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.md", "", "no picture in"),
        ("images/0.txt", "0 16 32 16 16", "line 1: expected a class"),
        ("images/0.txt", "\n0 0.5 nan 0.1 0.1", "line 2"),
        ("images/0.txt", "2 0.5 0.5 0.1 0.1", "classes are 0 to 1"),
        ("a.json", "[1]", "not a sound COCO file"),
        ("a.json", '{"images": []}', "'categories' is missing"),
        ("a.json", json.dumps(coco_document([[]], (1, 2, 3))), "3 categories and the model 2"),
        ("a.json", json.dumps(coco_document([[(0, 0, 0, np.inf, 1, 1, 0)]], (1, 2))), "finite"),
    ],
    ids=range(8),
)
def test_unsound_labels(kneron, detector, scenes, name, text, message):
    (scenes / name).write_text(text)
    assert message in kneron("eval", detector, scenes, "--post", "yolox", status=1).stderr


@pytest.fixture
def score(detector, scenes):
    return lambda **options: evaluate(
        detector, scenes, post="yolox", threshold=0.5, jobs=1, **options
    )


@pytest.fixture
def coco(scenes):
    """The document, and a function that saves it."""
    rows = [[(*row, row[3] * row[4], 0) for row in rows] for rows in TRUTHS]
    document = coco_document(rows, (3, 8))
    return document, lambda: (scenes / "instances.JSON").write_text(json.dumps(document))


RIGHT_MAP = pytest.approx((51 / 101 + 0.8) / 2)


def test_a_class_that_is_spelled_otherwise_is_an_error(score, coco, tmp_path):
    coco[1]()
    (tmp_path / "names.txt").write_text("kind 3\nKind_8")
    assert score(labels=str(tmp_path / "names.txt"))["map"] == RIGHT_MAP
    with pytest.raises(km.InputError, match=r"'kind 3' \(2 boxes\).*'sort 3'"):
        score(labels=["sort 3", "kind 8"])
    with pytest.warns(km.KneronWarning, match="no category for 'sort 3'"):
        assert score(labels=["sort 3", "kind 8"], skip_classes=["kind 3"])["map"] == pytest.approx(
            0.8
        )


def test_categories_beyond_the_model_s_are_named(score, coco):
    document, save = coco
    document["categories"] += [{"id": 0, "name": "kind 3"}, {"id": 9, "name": "other"}]
    document["annotations"].append(document["annotations"][0] | {"category_id": 9})
    save()
    with pytest.warns(km.KneronWarning, match=r"no class for 'other' \(1 boxes\)"):
        assert score(labels=["kind 3", "kind 8"])["map"] == RIGHT_MAP
    document["annotations"][-1]["category_id"] = 0
    save()
    with pytest.raises(km.InputError, match="categories 0 and 3 are both"):
        score(labels=["kind 3", "kind 8"])


def test_numbers_as_text_in_a_coco_file(score, coco):
    document, save = coco
    for entry in document["annotations"]:
        entry |= {key: str(entry[key]) for key in ("image_id", "category_id", "iscrowd")}
        entry["area"] = None
    save()
    assert score()["map"] == RIGHT_MAP


def test_the_stated_size_decides(score, coco, tmp_path):
    document, save = coco
    for image in document["images"]:
        image |= {"width": 192, "height": 128}
    for entry in document["annotations"]:
        entry["bbox"] = (np.array(entry["bbox"]) * [3, 2, 3, 2]).tolist()
    save()
    with pytest.warns(km.KneronWarning, match="0.png is 64x64, not 192x128"):
        report = score(out=tmp_path / "out")
    assert report["map"] == RIGHT_MAP
    results = json.loads((tmp_path / "out/detections.json").read_text())
    assert_equals_pycocotools(report, document, results)


def test_a_picture_that_was_labelled_on_its_side_is_left_out(score, coco, scenes):
    document, save = coco
    save_colour(scenes / "images/1.png", "red", (40, 30))
    document["images"][1] |= {"width": 30, "height": 40}
    save()
    with pytest.warns(km.KneronWarning, match="1.png is 40x30 upright"):
        assert score()["unreadable_count"] == 1


@pytest.mark.parametrize(
    ("box", "message"),
    [([50, 0, 64, 16], "reaches outside"), ([0.7, 0, 0.2, 0.2], "under a pixel")],
)
def test_boxes_of_another_convention_are_named(score, coco, box, message):
    coco[0]["annotations"][1]["bbox"] = box
    coco[1]()
    with pytest.warns(km.KneronWarning, match=f"{message}.*: 0.png"):
        score()


def test_a_picture_that_the_coco_file_lacks_is_named(score, coco):
    del coco[0]["images"][2]
    coco[1]()
    with pytest.warns(km.KneronWarning, match="not in instances.JSON.*: 2.png"):
        assert score()["pictures"] == 2


def test_every_yolo_file_is_used_or_named(score, scenes):
    write_yolo(scenes / "Labels")
    (scenes / "Labels/0.txt").rename(scenes / "Labels/0.TXT")
    (scenes / "Labels/1.txt").rename(scenes / "Labels/1.png.txt")
    (scenes / "Labels/two.txt").write_text("0 0.5 0.5 0.1 0.1")
    (scenes / "classes.txt").write_text("green\nred")
    with pytest.warns(km.KneronWarning) as caught:
        assert score(labels=["red", "green"])["map"] == RIGHT_MAP
    assert [str(warning.message) for warning in caught] == [
        "1 picture(s) have no YOLO file and count as background: images/2.png",
        "1 YOLO file(s) belong to no picture and are left out: Labels/two.txt",
        "the data set names its classes otherwise than the model (0 is 'green', not 'red', "
        "1 is 'red', not 'green'); its boxes are matched by number",
    ]
    (scenes / "images/0.txt").write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(km.InputError, match="has labels in both"):
        score()


@pytest.mark.parametrize(
    "form",
    [
        "{x} {y} {w} {h} {x} {y} {x} {y}",
        "{x} {y} {w} {h} {x} {y} 2 0 0 0",
        "{x} {y} {w} {h} {x} {y} 2",
        "{left} {top} {right} {top} {right} {bottom} {left} {bottom}",
        "{left} {top} {right} {top} {x} {bottom}",
    ],
)
def test_poses_and_outlines_give_their_boxes(score, scenes, form, recwarn):
    for number, rows in enumerate(TRUTHS[:2]):
        lines = []
        for index, *box in rows:
            left, top, w, h = np.divide(box, 64)
            sides = {"left": left, "top": top, "right": left + w, "bottom": top + h}
            lines.append(
                f"{index} " + form.format(x=left + w / 2, y=top + h / 2, w=w, h=h, **sides)
            )
        (scenes / f"images/{number}.txt").write_text("\n".join(lines))
    assert score()["map"] == RIGHT_MAP
    said = any("taken for an outline" in str(warning.message) for warning in recwarn)
    assert said == form.startswith("{left}")


@pytest.mark.filterwarnings("ignore:.*background")
def test_classes_may_have_keypoints_of_their_own(scenes):
    (scenes / "images/0.txt").write_text("0 .5 .5 .2 .2 .5 .5 1 .6 .6 1\n1 .5 .5 .2 .2 .5 .5 2")
    boxes = next(iter(open_dataset(scenes, boxes=True).samples)).boxes
    assert [box[3:5] for box in boxes] == [[0.2, 0.2]] * 2


def test_other_json_files_are_no_coco_files(score, coco, scenes):
    coco[1]()
    (scenes / "names.json").write_text('["a", "b"]')
    assert score()["map"] == RIGHT_MAP


def test_ids_are_whole_numbers_and_no_boxes_give_no_map(score, coco):
    document, save = coco
    for entry in document["annotations"]:
        entry |= {key: float(entry[key]) for key in ("image_id", "category_id", "iscrowd")}
    save()
    assert score()["map"] == RIGHT_MAP
    entry["category_id"] += 0.5
    save()
    with pytest.raises(km.FormatError, match="not a sound COCO file: annotation"):
        score()
    document["annotations"].clear()
    save()
    with pytest.warns(km.KneronWarning, match="hold no box"):
        assert score()["map"] is None


@pytest.mark.filterwarnings("ignore:.*background")
def test_a_line_that_is_both_pose_and_outline_is_asked_about(scenes):
    def width(**options):
        return next(iter(open_dataset(scenes, boxes=True, **options).samples)).boxes[0][3]

    (scenes / "images/0.txt").write_text("0 0.4 0.4 0.6 0.4 0.6 0.55 0.4 0.55")
    with pytest.raises(km.FormatError, match=r"0\.txt, line 1.*--yolo-lines"):
        width()
    assert width(yolo_lines="outline") == pytest.approx(0.2)
    (scenes / "data.yaml").write_text("kpt_shape: [2, 2]\nnames: [a, b]")
    assert width() == 0.6


def test_a_detector_is_compared_without_labels(score, tmp_path):
    source = tmp_path / "float.onnx"
    source.write_bytes(float_detector())
    report = score(against=source, out=tmp_path / "out")
    assert (report["labelled"], report["map"], report["float"]["agreement"]) == (0, None, 1)
    assert len(json.loads((tmp_path / "out/detections.json").read_text())) == 3
    assert "Box agreement" in render_page(report, "name")
