"""Boxes as rows of (x1, y1, x2, y2), their overlap, and non-maximum suppression."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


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
        return Detections(self.boxes[index], self.scores[index], self.classes[index])


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    low = np.maximum(first[:, None, :2], second[:, :2])
    sides = np.maximum(np.minimum(first[:, None, 2:], second[:, 2:]) - low, 0)
    return sides[..., 0] * sides[..., 1]


def iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Intersection over union of each box in `first` with each in `second`."""
    rows, columns = (np.asarray(boxes, np.float64).reshape(-1, 4) for boxes in (first, second))
    shared = intersections(rows, columns)
    union = areas(rows)[:, None] + areas(columns) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def nms(found: Detections, iou_threshold: float = 0.45, max_boxes: int = 100) -> Detections:
    """Drop each box that overlaps a better one of its class by more than the threshold."""
    ranked = found.select(np.argsort(-found.scores, kind="stable"))
    alive = np.ones(len(ranked), bool)
    kept: list[int] = []
    while len(kept) < max_boxes and alive.any():
        best = int(alive.argmax())
        kept.append(best)
        alive[best] = False
        rivals = np.flatnonzero(alive & (ranked.classes == ranked.classes[best]))
        if rivals.size:
            alive[rivals] = iou(ranked.boxes[best], ranked.boxes[rivals])[0] <= iou_threshold
    return ranked.select(np.array(kept, np.intp))
