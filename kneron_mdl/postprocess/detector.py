"""Decoding a detector's outputs into boxes on the picture."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kneron_mdl.core.errors import InputError
from kneron_mdl.data.class_names import names_for
from kneron_mdl.dram_formats import Geometry
from kneron_mdl.postprocess.boxes import Detections, areas, nms
from kneron_mdl.postprocess.classes import softmax
from kneron_mdl.postprocess.heads import FAMILIES, Anchors, Cells, Parts

DETECTORS = tuple(FAMILIES)
MAX_CANDIDATES = 30_000  # the best this many boxes go into suppression
# A table has a box for every cell, so in pixels its centres reach across the input. Those of
# TFLite exports are fractions of the input, and an empty cell's may lie somewhat outside it.
_MAX_FRACTION = 4

_Grid = tuple[tuple[int, int], np.ndarray, Parts]  # (columns, rows), anchor sizes, its numbers


@dataclass(frozen=True)
class Detector:
    """Turns the float outputs for one picture into `Detections`.

    Outputs are paired by the size of their grid, so their order does not matter.
    """

    kind: str
    anchors: Anchors | None = None  # YOLO: input pixels; SSD: fractions of the input
    score_threshold: float = 0.5
    iou_threshold: float = 0.45
    max_boxes: int = 100
    variances: tuple[float, float] = (1.0, 1.0)  # SSD: factors on the offsets and on the sizes
    activated: bool | None = None  # the model ends in its sigmoid or softmax; None: tell by range

    def __post_init__(self) -> None:
        if self.kind not in FAMILIES:
            raise InputError(f"unknown detector {self.kind!r}; choose from {', '.join(FAMILIES)}")
        if not (0 <= self.score_threshold <= 1 and 0 <= self.iou_threshold <= 1):
            raise InputError("the score and IoU thresholds lie between 0 and 1")
        if self.anchors is None:
            return
        if not FAMILIES[self.kind].default_anchors:
            raise InputError(f"{self.kind} takes no anchors")
        for grid in self.anchors:
            if not len(grid) or any(len(size) != 2 or not min(size) > 0 for size in grid):
                raise InputError("anchors are positive (width, height) pairs, a list for each grid")

    @property
    def first_class(self) -> int:
        """The number of the first real class: an SSD's class 0 is the background."""
        return int(self.kind == "ssd")

    def class_names(self, labels: Sequence[str], count: int | None = None) -> list[str]:
        """`labels` indexed as `Detections.classes` is, whether or not they name a background.

        With the model's `count` of real classes, it warns if they do not fit.
        """
        if not len(labels):
            return []
        has_background = labels[0].strip("_").lower() in ("background", "???")
        if has_background and (self.first_class or len(labels) - 1 == count):
            background, labels = labels[0], labels[1:]
        else:
            background = "background"
        names = list(labels) if count is None else names_for(labels, count)
        return [background, *names] if self.first_class else names

    def class_count(self, shapes: Sequence[Sequence[int]]) -> int:
        """The real classes of a model with these outputs; raises if they do not suit."""
        outputs = [np.broadcast_to(np.float32(0), shape) for shape in shapes]
        if _is_decoded(outputs):
            return self._decoded_parts(outputs[0])[2].shape[1]
        return max(parts[2].shape[1] for _, _, parts in self._grids(outputs)) - self.first_class

    def __call__(self, outputs: Sequence[np.ndarray], geometry: Geometry) -> Detections:
        """The boxes in picture pixels, after suppression. `geometry` is that of the input."""
        if _is_decoded(outputs):
            found = [self._decode_table(outputs[0], geometry.input_size)]
        else:
            grids = list(self._grids(outputs))
            activated = self.activated
            if activated is None:
                activated = all(_holds_probabilities(parts) for _, _, parts in grids)
            found = [self._decode_grid(grid, activated, geometry.input_size) for grid in grids]
        centres, sizes, scores, classes = map(np.concatenate, zip(*found, strict=True))
        boxes = geometry.to_picture(np.hstack([centres - sizes / 2, centres + sizes / 2]))
        candidates = Detections(boxes, scores, classes)
        if len(candidates) > MAX_CANDIDATES:
            candidates = candidates.select(np.argsort(-scores, kind="stable")[:MAX_CANDIDATES])
        kept = nms(candidates, self.iou_threshold, self.max_boxes)
        x, y, width, height = geometry.crop
        np.clip(kept.boxes, (x, y) * 2, (x + width, y + height) * 2, out=kept.boxes)
        return kept.select(areas(kept.boxes) > 0)

    def _grids(self, outputs: Sequence[np.ndarray]) -> Iterator[_Grid]:
        family = FAMILIES[self.kind]
        heads: dict[tuple[int, int], list[np.ndarray]] = {}
        for output in outputs:
            if output.ndim != 4 or len(output) != 1:
                raise InputError(
                    f"{self.kind} decodes outputs of shape (1, channels, rows, columns), "
                    f"not {output.shape}"
                )
            heads.setdefault((output.shape[3], output.shape[2]), []).append(output[0])
        if set(heads) == {(1, 1)}:
            raise InputError(f"{self.kind} decodes grids, but the model's outputs are vectors")
        sizes = sorted(heads, key=lambda size: -size[0] * size[1])
        for size, anchors in zip(sizes, self._anchors_for(len(sizes)), strict=True):
            parts = family.split(heads[size], len(anchors))
            if parts is None:
                channels = " and ".join(str(len(output)) for output in heads[size])
                count = f" with {len(anchors)} anchors" if family.default_anchors else ""
                raise InputError(
                    f"the model has {channels} channels on its {size[0]}x{size[1]} grid, "
                    f"but {self.kind}{count} expects {family.expects}"
                )
            yield size, np.array(anchors, np.float64), parts

    def _anchors_for(self, grids: int) -> Anchors:
        defaults = FAMILIES[self.kind].default_anchors
        if not defaults:
            return (((1.0, 1.0),),) * grids
        choices = defaults if self.anchors is None else (self.anchors,)
        for anchors in choices:
            if len(anchors) == grids:
                return anchors
        known = " or ".join(str(len(anchors)) for anchors in choices)
        raise InputError(
            f"the model's outputs have {grids} grid size(s), but the {self.kind} anchors are for "
            f"{known}; if it is such a detector, give its anchors"
        )

    def _decode_grid(
        self, grid: _Grid, activated: bool, input_size: tuple[int, int]
    ) -> tuple[np.ndarray, ...]:
        family = FAMILIES[self.kind]
        size, anchors, (numbers, objectness, scores) = grid
        anchor, cell, classes, chosen = self._choose(objectness, scores, activated)
        numbers = numbers[anchor, :, cell].astype(np.float64)
        if not activated:
            numbers[:, : family.squashed_boxes] = _sigmoid(numbers[:, : family.squashed_boxes])
        if self.kind == "ssd":
            numbers *= np.repeat(self.variances, 2)
        position = np.stack([cell % size[0], cell // size[0]], axis=1)
        stride = np.divide(input_size, size)
        cells = Cells(numbers, position, anchors[anchor], stride, np.array(input_size))
        return (*family.place(cells), chosen, classes)

    def _choose(
        self, objectness: np.ndarray | None, scores: np.ndarray, activated: bool
    ) -> tuple[np.ndarray, ...]:
        """Anchor, cell, class and score of all that pass the threshold."""
        if self.kind == "ssd" and not activated:
            scores, activated = softmax(scores, axis=1), True
        scores = scores[:, self.first_class :]
        squash = _as_float64 if activated else _sigmoid

        # Most cells are empty, so only the promising ones have all their classes worked out.
        weight = np.ones_like(scores[:, 0]) if objectness is None else squash(objectness[:, 0])
        anchor, cell = np.nonzero(weight * squash(scores.max(axis=1)) > self.score_threshold)
        table = squash(scores[anchor, :, cell]) * weight[anchor, cell, None]
        row, classes = np.nonzero(table > self.score_threshold)
        return anchor[row], cell[row], classes + self.first_class, table[row, classes]

    def _decoded_parts(self, output: np.ndarray) -> Parts:
        """A YOLO export that decodes its own boxes has one table of them."""
        if self.kind == "yolov8" and output.shape[1] > 4:
            return output[:, :4], None, output[:, 4:]
        if self.kind in ("yolov3", "yolov5") and output.shape[2] > 5:
            table = output.transpose(0, 2, 1)
            return table[:, :4], table[:, 4:5], table[:, 5:]
        raise InputError(f"{self.kind} cannot decode one output of shape {output.shape}")

    def _decode_table(
        self, output: np.ndarray, input_size: tuple[int, int]
    ) -> tuple[np.ndarray, ...]:
        numbers, objectness, scores = self._decoded_parts(output)
        _, cell, classes, chosen = self._choose(objectness, scores, activated=True)
        boxes = numbers[0][:, cell].T.astype(np.float64)
        if numbers[0, :2].max(initial=0) < _MAX_FRACTION:
            boxes *= np.tile(input_size, 2)
        return boxes[:, :2], boxes[:, 2:], chosen, classes


def _is_decoded(outputs: Sequence[np.ndarray]) -> bool:
    return len(outputs) == 1 and outputs[0].ndim == 3 and len(outputs[0]) == 1


def _holds_probabilities(parts: Parts) -> bool:
    # Quantisation can lift 1.0 a little. Logits of empty cells are far below zero.
    return all(part is None or (part.min() >= 0 and part.max() <= 1.02) for part in parts[1:])


def _as_float64(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits.astype(np.float64), 700)))
