"""Adding records up to the figures of a report."""

import heapq
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kneron_mdl.data.samples import Sample
from kneron_mdl.evaluation.average_precision import AveragePrecision
from kneron_mdl.evaluation.ground_truth import in_stated_size, truth_boxes
from kneron_mdl.evaluation.scorer import Record
from kneron_mdl.postprocess import Detections, iou

_CONFIDENCE_BINS = 10
_WORST_MISTAKES = 12
_CONFIDENT = 0.25  # the boxes that two models are expected to share


class Tally(ABC):
    """Some figures of a report, added up one picture at a time."""

    @abstractmethod
    def add(self, sample: Sample, record: Record) -> None:
        """Count one picture."""

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The figures, under their keys in the report."""

    def close(self) -> None:  # noqa: B027
        """Release what the tally keeps on disk."""


class ClassTally(Tally):
    """Accuracy and confusion. `key` is "found" for the chip's answers, or "float"."""

    def __init__(self, numbers: Mapping[str, int], key: str = "found") -> None:
        self._numbers, self._key = numbers, key
        self._pairs: Counter[tuple[int, int]] = Counter()
        self._in_top5: Counter[int] = Counter()
        self._predicted: Counter[int] = Counter()
        self._confidence = {name: [0] * _CONFIDENCE_BINS for name in ("right", "wrong")}
        self._mistakes: list[tuple[float, str, str, int, int]] = []

    def add(self, sample: Sample, record: Record) -> None:
        best, confidence = record[self._key][0]
        self._predicted[best] += 1
        if sample.label is None:
            return
        truth = self._numbers[sample.label]
        self._pairs[truth, best] += 1
        self._in_top5[truth] += any(index == truth for index, _ in record[self._key])
        column = int(np.clip(np.nan_to_num(confidence) * _CONFIDENCE_BINS, 0, _CONFIDENCE_BINS - 1))
        self._confidence["right" if best == truth else "wrong"][column] += 1
        if best != truth:
            heapq.heappush(self._mistakes, (confidence, sample.name, str(sample.path), truth, best))
            if len(self._mistakes) > _WORST_MISTAKES:
                heapq.heappop(self._mistakes)

    def summary(self) -> dict[str, Any]:
        pictures: Counter[int] = Counter()
        for (truth, _), count in self._pairs.items():
            pictures[truth] += count
        classes = [
            {
                "class": index,
                "pictures": pictures[index],
                "predicted": self._predicted[index],
                "top1": _share(self._pairs[index, index], pictures[index]),
                "top5": _share(self._in_top5[index], pictures[index]),
            }
            for index in sorted(pictures | self._predicted)
        ]
        fields = ("confidence", "picture", "path", "truth", "predicted")
        mistakes = sorted(self._mistakes, reverse=True)
        return {
            "labelled": pictures.total(),
            "top1": _share(sum(self._pairs[i, i] for i in pictures), pictures.total()),
            "top5": _share(self._in_top5.total(), pictures.total()),
            "classes": classes,
            "confusion": [[*pair, count] for pair, count in sorted(self._pairs.items())],
            "confidence": self._confidence,
            "mistakes": [dict(zip(fields, mistake, strict=True)) for mistake in mistakes],
        }


class BoxTally(Tally):
    """mAP. `to_dataset` gives the data set's class for each of the model's that it has."""

    def __init__(self, to_dataset: Mapping[int, int], key: str = "found") -> None:
        self._to_dataset, self._key = to_dataset, key
        self._precision = AveragePrecision(max(to_dataset.values(), default=0) + 1)
        self._labelled = 0

    def close(self) -> None:
        self._precision.close()

    def add(self, sample: Sample, record: Record) -> None:
        self._labelled += sample.boxes is not None
        truth = truth_boxes(sample, record["size"])
        truth = truth[np.isin(truth[:, 0], list(self._to_dataset.values()))]
        rows = [
            [self._to_dataset[index], *rest]
            for index, *rest in in_stated_size(record[self._key], sample, record["size"])
            if index in self._to_dataset
        ]
        self._precision.add(_detections(rows), truth)

    def summary(self) -> dict[str, Any]:
        summary = self._precision.summary()
        to_model = {theirs: ours for ours, theirs in self._to_dataset.items()}
        for row in summary["classes"]:
            row["class"] = to_model[row["class"]]
        return {"labelled": self._labelled, **summary}


class AgreementTally(Tally):
    """How close the chip's results are to the float model's."""

    def __init__(self, names: Sequence[str], boxes: bool) -> None:
        self._names, self._boxes = names, boxes
        self._noise = np.zeros((len(names), 3))
        self._agreed = self._compared = 0

    def add(self, sample: Sample, record: Record) -> None:
        noise = np.array(record["noise"])
        self._noise[:, :2] += noise[:, :2]
        self._noise[:, 2] = np.maximum(self._noise[:, 2], noise[:, 2])
        if not self._boxes:
            if record["found"]:
                self._agreed += record["found"][0][0] == record["float"][0][0]
                self._compared += 1
            return
        found, expected = _detections(record["found"]), _detections(record["float"])
        for own, other in ((found, expected), (expected, found)):
            sure = own.select(own.scores >= _CONFIDENT)
            alike = (iou(sure.boxes, other.boxes) >= 0.5) & (sure.classes[:, None] == other.classes)
            alike &= other.scores >= _CONFIDENT / 2
            self._agreed += int(alike.any(axis=1).sum())
            self._compared += len(sure)

    def summary(self) -> dict[str, Any]:
        outputs = [
            {"name": name, "snr_db": _decibels(signal, error), "max_error": largest}
            for name, (signal, error, largest) in zip(
                self._names, self._noise.tolist(), strict=True
            )
        ]
        return {"agreement": _share(self._agreed, self._compared), "outputs": outputs}


def _detections(rows: Sequence[Sequence[float]]) -> Detections:
    table = np.array(rows, np.float64).reshape(-1, 6)
    return Detections(table[:, 2:], table[:, 1], table[:, 0].astype(np.intp))


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _decibels(signal: float, error: float) -> float | None:
    return 10 * math.log10(signal / error) if signal > 0 and error > 0 else None
