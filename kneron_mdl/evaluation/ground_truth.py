"""The labelled boxes of a picture, held against the picture itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kneron_mdl._support.notices import Findings
from kneron_mdl.data.samples import BOX_SLACK, Sample


def truth_boxes(sample: Sample, size: Sequence[int]) -> np.ndarray:
    """Rows of class, x, y, width, height, area and crowd, in the pixels that they were drawn on."""
    boxes = np.array(() if sample.boxes is None else sample.boxes, np.float64).reshape(-1, 7)
    if sample.relative:
        boxes[:, 1:5] *= [*size, *size]
        boxes[:, 5] = boxes[:, 3] * boxes[:, 4]
    return boxes


def in_stated_size(
    found: Sequence[Sequence[Any]], sample: Sample, size: Sequence[int]
) -> Sequence[Sequence[Any]]:
    """Rows of class, score and corners, for the size that the labels state for the picture."""
    if not sample.size:
        return found
    factors = np.tile(np.divide(sample.size, size), 2)
    return [[index, score, *(factors * corners).tolist()] for index, score, *corners in found]


def frame_conflict(sample: Sample, size: Sequence[int]) -> str | None:
    """Why a picture of this size cannot be scored with its boxes, if it cannot."""
    if not sample.size or not sample.boxes:
        return None
    stated, actual = np.log(sample.size[0] / sample.size[1]), np.log(size[0] / size[1])
    if abs(stated + actual) < 0.01 < abs(actual):
        return (
            f"is {size[0]}x{size[1]} upright, but its labels are for {sample.size[0]}x"
            f"{sample.size[1]}; save it turned as it was labelled, without an EXIF rotation"
        )
    return None


def note_odd_boxes(sample: Sample, size: Sequence[int], findings: Findings) -> None:
    """Note what is scored as it stands, but is probably a mistake."""
    if sample.size and list(sample.size) != list(size):
        stated = "x".join(map(str, sample.size))
        findings.note(
            "picture(s) differ from the size in their labels, and are scored as if resized to it",
            f"{sample.name} is {size[0]}x{size[1]}, not {stated}",
        )
    if not sample.boxes:
        return
    boxes, frame = truth_boxes(sample, size), np.array(sample.size or size)
    corners, sizes = boxes[:, 1:3], boxes[:, 3:5]
    outside = (corners < -BOX_SLACK * frame - 1) | (corners + sizes > (1 + BOX_SLACK) * frame + 1)
    faults = {
        "a box that reaches outside them; a box is x, y, width, height": outside.any(),
        "a box of under a pixel, which cannot be found": (sizes <= 1).all(axis=1).any()
        or not sizes.all(),
        "the same box twice": len(np.unique(boxes, axis=0)) < len(boxes),
    }
    for fault in filter(faults.get, faults):
        findings.note(f"picture(s) have {fault}", sample.name)
