"""Boxes as rows of (x1, y1, x2, y2), their overlap, and non-maximum suppression."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_BLOCK = 128  # boxes whose overlaps are worked out in one go


@dataclass(frozen=True, eq=False)
class Detections:
    """What a detector found in one picture, best first. Iterating gives (box, score, class)."""

    boxes: np.ndarray  # float64 (count, 4)
    scores: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[tuple[list[float], float, int]]:
        return zip(self.boxes.tolist(), self.scores.tolist(), self.classes.tolist(), strict=True)

    def select(self, index: np.ndarray) -> "Detections":
        """Those that an index array or a mask picks."""
        return Detections(self.boxes[index], self.scores[index], self.classes[index])


def areas(boxes: np.ndarray) -> np.ndarray:
    """The area of each box."""
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each box in `first` shares with each in `second`."""
    a, b = first.T[:, :, None], second.T
    widths = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])
    heights = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Intersection over union of each box in `first` with each in `second`."""
    rows, columns = (np.asarray(boxes, np.float64).reshape(-1, 4) for boxes in (first, second))
    shared = intersections(rows, columns)
    union = areas(rows)[:, None] + areas(columns) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def nms(found: Detections, iou_threshold: float = 0.45, max_boxes: int = 100) -> Detections:
    """Drop each box that overlaps a better one of its class by more than the threshold."""
    ranked = found.select(np.argsort(-found.scores, kind="stable"))
    kept: list[int] = []
    for start in range(0, len(ranked), _BLOCK):
        if len(kept) >= max_boxes:
            break
        block = np.arange(start, min(start + _BLOCK, len(ranked)))
        block = block[~_clashes(ranked, np.array(kept, np.intp), block, iou_threshold).any(axis=0)]
        suppressed = np.zeros(len(block), bool)
        for position, rivals in enumerate(_clashes(ranked, block, block, iou_threshold)):
            if not suppressed[position]:
                kept.append(block[position])
                suppressed |= rivals
    return ranked.select(np.array(kept[:max_boxes], np.intp))


def _clashes(found: Detections, rows: np.ndarray, columns: np.ndarray, limit: float) -> np.ndarray:
    same_class = found.classes[rows, None] == found.classes[columns]
    return same_class & (iou(found.boxes[rows], found.boxes[columns]) > limit)
