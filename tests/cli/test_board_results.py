"""`run` against the results that real boards gave."""

import json

import numpy as np
import pytest

from kneron_mdl.dram_formats import read_picture


@pytest.fixture
def case(corpus, kneron):
    results = {r["name"]: r for r in json.loads((corpus / "board_results.json").read_text())}

    def run(name, *options):
        result = results[name]
        files = corpus / result["model"], corpus / result["input"]
        size = ("--size", "640x480") if result["input"].endswith(".bin") else ()
        shown = kneron("run", *files, "--model", result["model_id"], *size, *options).stdout
        return json.loads(shown) if "--json" in options else shown, result["expected"]

    return run


def test_five_outputs(case):
    for option, key in ((["--raw"], "int8"), ([], "values")):
        shown, expected = case("kungbill_man", *option)
        assert shown.splitlines()[-1].strip() == ", ".join(map(str, expected[key]))


def test_probabilities_printed_in_float64(case):
    shown, expected = case("mobilenet_cat", "--softmax", "--top", 3, "--json")
    top = shown["outputs"][0]["top"]
    assert [row["class"] for row in top] == expected["classes"]
    # The last bit of exp() depends on the processor.
    np.testing.assert_array_max_ulp(
        [row["probability"] for row in top], expected["probabilities"], 2
    )


def test_probabilities_printed_in_float32(case):
    shown, expected = case("mobilenet_a_cat", "--softmax32")
    rows = zip(expected["classes"], expected["probabilities"], strict=True)
    assert shown.splitlines()[-5:] == [f"  class {index}: {chance:.6f}" for index, chance in rows]


@pytest.mark.parametrize("options", [(), ("--normalize", "sub128-div2")])
def test_the_shark(case, options):
    shown, expected = case("regnetx_shark", "--json", *options)
    assert [shown["outputs"][0]["top"][0]["class"]] == expected["classes"]


def test_the_four_boxes_of_the_kl720(case):
    shown, expected = case(
        "fdfr_a_man", "--resize", "corner", "--post", "ssd", "--iou", 1, "--json"
    )
    boxes = np.array([row["box"] for row in shown["boxes"]])
    distances = np.abs(boxes[:, None] - expected["boxes"]).max(axis=2)
    assert len(boxes) == 5  # the firmware leaves one out, for a reason that is not known
    assert len(set(distances.argmin(axis=0))) == 4
    assert distances.min(axis=0).max() < 3


def test_the_face_of_the_kl520(case, corpus, tmp_path):
    drawn = tmp_path / "face.png"
    options = "--resize", "corner", "--post", "ssd", "--draw", drawn, "--json"
    shown, expected = case("ssd_fd_lm_a_woman", *options)
    (row,) = shown["boxes"]
    np.testing.assert_allclose(
        row["box"], expected["boxes"][0], atol=1.5
    )  # another build ran there
    changed = read_picture(drawn) != read_picture(corpus / "kl520_ssd_fd_lm/a_woman_640x480.bmp")
    assert changed[200].any(axis=1).nonzero()[0][[0, -1]] == pytest.approx([224, 379], abs=1)
