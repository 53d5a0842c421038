"""The output heads of each detector family: which channel means what, and the box it gives.

A head is the outputs of one grid, each as (channels, rows, columns). Splitting gives its box
numbers (anchor, n, cell), objectness (anchor, 1, cell) and class scores (anchor, class, cell).
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kneron_mdl.postprocess.classes import softmax

Anchors = tuple[tuple[tuple[float, float], ...], ...]  # (width, height)s of each grid, finest first
Parts = tuple[np.ndarray, np.ndarray | None, np.ndarray]

_DISTANCE_BINS = 16
_MAX_EXPONENT = 20.0


class Cells(NamedTuple):
    """The chosen anchors of one grid. All but `stride` and `input_size` have one row for each."""

    numbers: np.ndarray
    position: np.ndarray  # column, row
    anchor: np.ndarray  # width, height
    stride: np.ndarray
    input_size: np.ndarray


class Family(NamedTuple):
    """One kind of detector: how its outputs split into parts, and where those put a box."""

    expects: str
    split: Callable[[Sequence[np.ndarray], int], Parts | None]
    place: Callable[[Cells], tuple[np.ndarray, np.ndarray]]  # centres and sizes, in input pixels
    default_anchors: tuple[Anchors, ...] = ()  # chosen by the number of grids; none: anchor-free
    squashed_boxes: int = 0  # this many box numbers go through the sigmoid


def _by_anchor(output: np.ndarray, anchors: int) -> np.ndarray:
    return output.reshape(anchors, len(output) // anchors, -1)


def _split_yolo(outputs: Sequence[np.ndarray], anchors: int) -> Parts | None:
    if len(outputs) != 1 or len(outputs[0]) % anchors or len(outputs[0]) < 6 * anchors:
        return None
    head = _by_anchor(outputs[0], anchors)
    return head[:, :4], head[:, 4:5], head[:, 5:]


def _split_yolox(outputs: Sequence[np.ndarray], anchors: int) -> Parts | None:
    channels = [len(output) for output in outputs]
    if len(outputs) != 3 or not {1, 4} <= set(channels):
        return _split_yolo(outputs, 1)
    # With four classes only the order tells; exporters put the boxes just before the objectness.
    first = 1 if channels == [4, 4, 1] else channels.index(4)
    boxes, rest = outputs[first], [*outputs[:first], *outputs[first + 1 :]]
    objectness, scores = sorted(rest, key=len)
    return _by_anchor(boxes, 1), _by_anchor(objectness, 1), _by_anchor(scores, 1)


def _split_pair(outputs: Sequence[np.ndarray], anchors: int, box_numbers: int) -> Parts | None:
    channels = [len(output) for output in outputs]
    if len(outputs) != 2 or anchors * box_numbers not in channels or sum(channels) % anchors:
        return None
    first = channels.index(anchors * box_numbers)
    return _by_anchor(outputs[first], anchors), None, _by_anchor(outputs[1 - first], anchors)


def _split_ssd(outputs: Sequence[np.ndarray], anchors: int) -> Parts | None:
    parts = _split_pair(outputs, anchors, 4)
    return parts if parts and parts[2].shape[1] >= 2 else None


def _split_yolov8(outputs: Sequence[np.ndarray], anchors: int) -> Parts | None:
    bins = 4 * _DISTANCE_BINS
    if len(outputs) == 1 and len(outputs[0]) > bins:
        outputs = np.split(outputs[0], [bins])
    return _split_pair(outputs, 1, bins)


def _exp(values: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(values, _MAX_EXPONENT))


def _place_ssd(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    anchor = cells.anchor * cells.input_size
    centres = (cells.position + 0.5) * cells.stride + anchor * cells.numbers[:, :2]
    return centres, anchor * _exp(cells.numbers[:, 2:])


def _place_yolov3(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    centres = (cells.position + cells.numbers[:, :2]) * cells.stride
    return centres, cells.anchor * _exp(cells.numbers[:, 2:])


def _place_yolov5(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    centres = (cells.position + 2 * cells.numbers[:, :2] - 0.5) * cells.stride
    return centres, cells.anchor * (2 * cells.numbers[:, 2:]) ** 2


def _place_yolox(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    centres = (cells.position + cells.numbers[:, :2]) * cells.stride
    return centres, cells.stride * _exp(cells.numbers[:, 2:])


def _place_yolov8(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    distances = softmax(cells.numbers.reshape(-1, 4, _DISTANCE_BINS)) @ np.arange(_DISTANCE_BINS)
    before, after = distances[:, :2], distances[:, 2:]
    centres = (cells.position + 0.5 + (after - before) / 2) * cells.stride
    return centres, (before + after) * cells.stride


_FIRMWARE_SSD_SIDES = ((0.08, 0.113137), (0.16, 0.226274), (0.32, 0.452548), (0.64, 0.783837))
_FIRMWARE_SSD = tuple(tuple((side, side) for side in grid) for grid in _FIRMWARE_SSD_SIDES)
_TINY_YOLO = (((23, 27), (37, 58), (81, 82)), ((81, 82), (135, 169), (344, 319)))
_COCO_YOLO = (
    ((10, 13), (16, 30), (33, 23)),
    ((30, 61), (62, 45), (59, 119)),
    ((116, 90), (156, 198), (373, 326)),
)
_ONE_OUTPUT = "one output of anchors x (5 + classes) channels"

FAMILIES = {
    "ssd": Family(
        "two outputs, of anchors x 4 and anchors x classes channels",
        _split_ssd,
        _place_ssd,
        (_FIRMWARE_SSD,),
    ),
    "yolov3": Family(_ONE_OUTPUT, _split_yolo, _place_yolov3, (_TINY_YOLO, _COCO_YOLO), 2),
    "yolov5": Family(_ONE_OUTPUT, _split_yolo, _place_yolov5, (_TINY_YOLO, _COCO_YOLO), 4),
    "yolox": Family(
        "one output of 5 + classes channels, or three of 4, 1 and classes",
        _split_yolox,
        _place_yolox,
    ),
    "yolov8": Family(
        "one output of 64 + classes channels, or two of 64 and classes",
        _split_yolov8,
        _place_yolov8,
    ),
}
