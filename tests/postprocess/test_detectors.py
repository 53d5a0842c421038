"""Each family's heads are written from a known box by its training formula, then decoded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.dram_formats import Geometry
from kneron_mdl.postprocess import Detections, Detector, iou, nms

# A 256x96 picture, centred in a 128x64 input. The grids have strides of 8 and 16.
GEOMETRY = Geometry((256, 96), (0, 0, 256, 96), (128, 64), (128, 48), (0, 8))
GRIDS = ((8, 16), (4, 8))
ANCHORS = (((5, 6), (7, 8)), ((10, 12), (30, 20)))
CENTRE, SIZE, IN_PICTURE = np.array([86.0, 36.0]), np.array([40.0, 24.0]), [132, 32, 212, 80]
CELL, STRIDE, ANCHOR = np.array([5, 2]), 16, np.array([30, 20])
OFFSET = CENTRE / STRIDE - CELL


def logit(p):
    return np.log(np.divide(p, np.subtract(1, p)))


def heads(values, anchors=1, fill=-9.0):
    """Empty grids, but for the last anchor of CELL on the coarse one."""
    outputs = [np.full((1, anchors * len(values), *grid), fill, np.float32) for grid in GRIDS]
    outputs[1][0, -len(values) :, CELL[1], CELL[0]] = values
    return outputs


def assert_found(detector, outputs, score=0.72, index=2):
    for ordered in (outputs, outputs[::-1]):
        ((box, found_score, found_index),) = detector(ordered, GEOMETRY)
        assert box == pytest.approx(IN_PICTURE, abs=1e-3)
        assert (found_score, found_index) == (pytest.approx(score, abs=1e-5), index)
    assert detector.class_count([output.shape for output in outputs]) == 3 - detector.first_class


SCORES = logit([0.9, 0.1, 0.2, 0.8]).tolist()


def test_yolov3():
    outputs = heads([*logit(OFFSET), *np.log(SIZE / ANCHOR), *SCORES], anchors=2)
    assert_found(Detector("yolov3", ANCHORS), outputs)


def test_yolov5_with_and_without_its_sigmoid():
    outputs = heads([*logit((OFFSET + 0.5) / 2), *logit(np.sqrt(SIZE / ANCHOR) / 2), *SCORES], 2)
    assert_found(Detector("yolov5", ANCHORS), outputs)
    assert_found(Detector("yolov5", ANCHORS), [1 / (1 + np.exp(-x)) for x in outputs])


def test_yolox_joined_and_apart():
    box = [*OFFSET, *np.log(SIZE / STRIDE)]
    assert_found(Detector("yolox"), heads([*box, *SCORES]))
    assert_found(Detector("yolox"), heads(SCORES[1:]) + heads(box) + heads(SCORES[:1]))


def test_yolox_with_four_classes_goes_by_order():
    box, scores = heads([*OFFSET, *np.log(SIZE / STRIDE)]), heads([*SCORES[1:], -9])
    for outputs in (scores + box + heads(SCORES[:1]), box + heads(SCORES[:1]) + scores):
        assert Detector("yolox")(outputs, GEOMETRY).boxes[0] == pytest.approx(IN_PICTURE, abs=1e-3)


def test_yolov8_joined_and_apart():
    point = CELL + 0.5
    distances = np.r_[point - (CENTRE - SIZE / 2) / STRIDE, (CENTRE + SIZE / 2) / STRIDE - point]
    bins = np.log(np.maximum(1 - np.abs(np.arange(16) - distances[:, None]), 1e-12)).ravel()
    assert_found(Detector("yolov8"), heads([*bins, *SCORES[1:]]), score=0.8)
    assert_found(Detector("yolov8"), heads(bins) + heads(SCORES[1:]), score=0.8)


def test_ssd_with_variances():
    anchors = tuple(tuple((w / 128, h / 64) for w, h in grid) for grid in ANCHORS)
    offsets = (CENTRE - (CELL + 0.5) * STRIDE) / ANCHOR / 0.1
    boxes = heads([*offsets, *np.log(SIZE / ANCHOR) / 0.2], anchors=2)
    scores = heads(np.log([0.18, 0.1, 0.72]), anchors=2)
    assert_found(Detector("ssd", anchors, variances=(0.1, 0.2)), boxes + scores)


@pytest.mark.parametrize("unit", [(1, 1), (128, 64)], ids=["pixels", "fractions"])
def test_exports_that_decode_their_own_boxes(unit):
    table = np.zeros((1, 20, 8), np.float32)
    table[0, 7] = [*CENTRE / unit, *SIZE / unit, 0.9, 0.1, 0.2, 0.8]
    assert_found(Detector("yolov5"), [table])
    assert_found(Detector("yolov8"), [np.delete(table, 4, axis=2).transpose(0, 2, 1)], score=0.8)


@pytest.mark.filterwarnings("error")
def test_boxes_are_clipped_and_may_be_absent():
    found = Detector("yolox")(heads([0, 0, 1e4, 1e4, 1e4, -1e4, 9]), GEOMETRY)
    assert found.boxes.tolist() == [[0, 0, 256, 96]]
    assert Detector("yolox")(heads([-9] * 7), GEOMETRY).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Detector("rcnn"), "unknown detector"),
        (lambda: Detector("yolox", ANCHORS), "takes no anchors"),
        (lambda: Detector("ssd", (((0, 1),),)), "positive"),
        (lambda: Detector("ssd", score_threshold=50), "between 0 and 1"),
        (lambda: Detector("ssd")(heads([0] * 8), GEOMETRY), "give its anchors"),
        (lambda: Detector("yolov5")(heads([0] * 20), GEOMETRY), "20 channels on its 16x8 grid"),
        (lambda: Detector("yolov8")([np.zeros((1, 10))], GEOMETRY), "rows, columns"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(km.InputError, match=message):
        make()


def test_iou():
    assert iou([0, 0, 2, 2], [[1, 0, 3, 2], [5, 5, 6, 6], [0, 0, 0, 0]]).tolist() == [[1 / 3, 0, 0]]


@given(st.integers(0, 2**32 - 1), st.sampled_from([0.1, 0.45, 0.7]))
def test_suppression_agrees_with_opencv(seed, threshold):
    import cv2

    rng = np.random.default_rng(seed)
    sized, scores, classes = (
        rng.uniform(1, 40, (300, 4)),
        rng.uniform(0.1, 1, 300),
        rng.integers(0, 3, 300),
    )
    found = Detections(np.hstack([sized[:, :2], sized[:, :2] + sized[:, 2:]]), scores, classes)
    expected = cv2.dnn.NMSBoxesBatched(
        sized.tolist(), scores.tolist(), classes.tolist(), 0, threshold
    )
    assert nms(found, threshold, 300).scores.tolist() == scores[expected].tolist()
    assert nms(found, threshold, max_boxes=2).scores.tolist() == scores[expected[:2]].tolist()
