"""Mean average precision and recall of boxes, by the rules of the COCO benchmark."""

import sqlite3
from typing import Any

import numpy as np

from kneron_mdl.postprocess.boxes import Detections, areas, intersections

IOU_STEPS = np.linspace(0.5, 0.95, 10)
RECALL_STEPS = np.linspace(0, 1, 101)
SIZES = {"": (0, 1e10), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, 1e10)}
MOST_BOXES = (1, 10, 100)  # of one class in one picture

_LIMITS = np.array(list(SIZES.values()), np.float64)
_CASES = (len(SIZES), len(IOU_STEPS))
_BITS = (1 << np.arange(np.prod(_CASES), dtype=np.int64)).reshape(_CASES)
# `hit` and `ignored` have one bit for each size and IoU step.
_OUTCOME = np.dtype([("score", "f8"), ("rank", "u1"), ("hit", "i8"), ("ignored", "i8")])


class AveragePrecision:
    """Takes picture after picture. The outcome of each box waits in a temporary file."""

    def __init__(self, class_count: int) -> None:
        self._wanted = np.zeros((class_count, len(SIZES)), np.int64)
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE outcomes (class INTEGER, rows BLOB)")

    def close(self) -> None:
        """Delete the temporary file."""
        self._db.close()

    def add(self, found: Detections, truth: np.ndarray) -> None:
        """`truth` has rows of class, x, y, width, height, area, crowd."""
        classes = truth[:, 0].astype(np.intp)
        ignored = (truth[:, 6] != 0) | _outside(truth[:, 5])
        np.add.at(self._wanted, classes, ~ignored.T)

        found = found.select(np.lexsort((-found.scores, found.classes)))
        ranks = np.arange(len(found)) - np.searchsorted(found.classes, found.classes)
        found, ranks = found.select(ranks < MOST_BOXES[-1]), ranks[ranks < MOST_BOXES[-1]]
        overlaps = _overlaps(found.boxes, truth) * (found.classes[:, None] == classes)
        hit, spared = _match(overlaps, ignored, truth[:, 6] != 0)
        spared |= ~hit & _outside(areas(found.boxes)).T[:, :, None]

        outcomes = np.empty(len(found), _OUTCOME)
        outcomes["score"], outcomes["rank"] = found.scores, ranks
        outcomes["hit"], outcomes["ignored"] = (
            (flags * _BITS).sum((1, 2)) for flags in (hit, spared)
        )
        present, starts = np.unique(found.classes, return_index=True)
        parts = (part.tobytes() for part in np.split(outcomes, starts[1:]))
        self._db.executemany(
            "INSERT INTO outcomes VALUES (?, ?)", zip(present.tolist(), parts, strict=False)
        )

    def summary(self) -> dict[str, Any]:
        """The twelve COCO figures, and each class's. None stands where no box was to be found."""
        self._db.execute("CREATE INDEX IF NOT EXISTS by_class ON outcomes (class)")
        present = np.flatnonzero(self._wanted[:, 0]).tolist()
        precision = np.full((len(present), *_CASES, len(RECALL_STEPS)), np.nan)
        recall = np.full((len(present), *_CASES, len(MOST_BOXES)), np.nan)
        for row, index in enumerate(present):
            self._accumulate(index, precision[row], recall[row])

        figures = {"map50": _mean(precision[:, 0, 0]), "map75": _mean(precision[:, 0, 5])}
        for size, suffix in enumerate(SIZES):
            figures[f"map{suffix}"] = _mean(precision[:, size])
            figures[f"recall{suffix}"] = _mean(recall[:, size, :, -1])
        for column, most in enumerate(MOST_BOXES[:-1]):
            figures[f"recall_at_{most}"] = _mean(recall[:, 0, :, column])
        curves = {
            f"{IOU_STEPS[step]:.2f}": precision[:, 0, step].mean(axis=0).tolist()
            for step in ((0, 5, 8) if present else ())
        }
        classes = [
            {
                "class": index,
                "boxes": int(self._wanted[index, 0]),
                "ap": _mean(precision[row, 0]),
                "ap50": _mean(precision[row, 0, 0]),
            }
            for row, index in enumerate(present)
        ]
        return {**figures, "precision_by_recall": curves, "classes": classes}

    def _accumulate(self, index: int, precision: np.ndarray, recall: np.ndarray) -> None:
        data = bytearray()
        query = "SELECT rows FROM outcomes WHERE class = ? ORDER BY rowid"
        for (rows,) in self._db.execute(query, (index,)):
            data += rows
        outcomes = np.frombuffer(data, _OUTCOME)
        outcomes = outcomes[np.argsort(-outcomes["score"], kind="stable")]
        for (size, step), bit in np.ndenumerate(_BITS):
            if wanted := self._wanted[index, size]:
                counted = outcomes["ignored"] & bit == 0
                hits = np.flatnonzero(outcomes["hit"][counted] & bit)
                ranks = outcomes["rank"][counted][hits]
                recall[size, step] = [(ranks < most).sum() / wanted for most in MOST_BOXES]
                precision[size, step] = _interpolated_precision(hits, wanted)


def _outside(area: np.ndarray) -> np.ndarray:
    return (area < _LIMITS[:, :1]) | (area > _LIMITS[:, 1:])


def _overlaps(boxes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """IoU; for a crowd, the share of the found box that lies in it."""
    corners = np.hstack([truth[:, 1:3], truth[:, 1:3] + truth[:, 3:5]])
    shared, own = intersections(boxes, corners), areas(boxes)[:, None]
    union = np.where(truth[:, 6] != 0, own, own + truth[:, 3] * truth[:, 4] - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def _match(overlaps: np.ndarray, ignored: np.ndarray, crowd: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each found box, size and step: whether it has a partner, and whether an ignored one."""
    hit, spared = (np.zeros((len(overlaps), *_CASES), bool) for _ in range(2))
    taken = np.zeros((*_CASES, len(crowd)), bool)
    for box in np.flatnonzero(overlaps.max(axis=1, initial=0) >= IOU_STEPS[0]):
        near = np.flatnonzero(overlaps[box] >= IOU_STEPS[0])
        near = near[np.argsort(overlaps[box, near], kind="stable")]
        free = (overlaps[box, near] >= IOU_STEPS[:, None]) & (~taken[..., near] | crowd[near])
        # A box that counts outranks an ignored one; then the closest wins, and then the last.
        merit = np.arange(1, len(near) + 1) + len(near) * ~ignored[:, None, near]
        partner = near[(merit * free).argmax(axis=2)]
        hit[box] = free.any(axis=2)
        size, step = np.nonzero(hit[box])
        taken[size, step, partner[size, step]] = True
        spared[box, size, step] = ignored[size, partner[size, step]]
    return hit, spared


def _interpolated_precision(hit_positions: np.ndarray, wanted: int) -> np.ndarray:
    """The best precision at or beyond each recall step."""
    hits = np.arange(1, len(hit_positions) + 1)
    best_onward = np.maximum.accumulate((hits / (hit_positions + 1))[::-1])[::-1]
    return np.append(best_onward, 0.0)[np.searchsorted(hits / wanted, RECALL_STEPS)]


def _mean(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else None
