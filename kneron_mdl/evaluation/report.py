"""The report of a run: which figures apply, and the names of the classes in them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.class_names import label_of
from kneron_mdl.data.class_numbers import number_classes, pair_categories
from kneron_mdl.data.samples import Dataset, Sample
from kneron_mdl.evaluation.scorer import CAVEAT, Record, Task
from kneron_mdl.evaluation.tallies import AgreementTally, BoxTally, ClassTally, Tally
from kneron_mdl.parser.model import Model

REPORT_VERSION = 1
MAX_LISTED = 1000  # unreadable pictures that a report names


class Scoring:
    """Sees every sample before the run, so that labels that do not suit the model stop it early."""

    def __init__(
        self, model: Model, task: Task, dataset: Dataset, class_count: int, labels: Sequence[str]
    ) -> None:
        self.dataset, self._model, self._task = dataset, model, task
        first = task.detector.first_class if task.detector else 0
        self._classes = range(first, first + class_count)
        self._labels = task.detector.class_names(labels) if task.detector else list(labels)
        self.names = [label_of(index, self._labels) for index in range(self._classes.stop)]
        self._seen_labels: set[str] = set()
        self._numbers: dict[str, int] = {}
        self._to_dataset: dict[int, int] = {}

    def note(self, sample: Sample) -> None:
        """Check one sample's labels against the model."""
        if sample.label is not None:
            self._seen_labels.add(sample.label)
        if self._task.detector and sample.boxes is None:
            raise InputError(f"{sample.name} has no boxes to score a detector against")
        highest = max((box[0] for box in sample.boxes or ()), default=0)
        if not self.dataset.categories and highest >= len(self._classes):
            raise InputError(
                f"{sample.name} is labelled with class {highest}, but the model's classes are "
                f"0 to {len(self._classes) - 1}"
            )

    def settle_classes(self) -> None:
        """Pair the labels that were noted with the model's classes."""
        if self._labels and len(self._labels) != self._classes.stop:
            warn(f"there are {len(self._labels)} class names for {self._classes.stop} classes")
        if self._task.detector and self.dataset.categories:
            self._to_dataset = pair_categories(self.dataset.categories, self._classes, self._labels)
            for index, position in self._to_dataset.items():
                self.names[index] = self.dataset.categories[position][1]
        elif self._task.detector:
            self._to_dataset = {index: position for position, index in enumerate(self._classes)}
        elif self._seen_labels:
            self._numbers = number_classes(self._seen_labels, len(self._classes), self._labels)
            for label, index in self._numbers.items():
                self.names[index] = self.names[index] or ("" if label[0].isdigit() else label)

    def category_ids(self) -> dict[int, int]:
        """The data set's own number for each class of a detector."""
        ids = [category for category, _ in self.dataset.categories] or range(len(self._classes))
        return {index: ids[position] for index, position in self._to_dataset.items()}

    def report(self, results: Iterable[tuple[Sample, Record]]) -> dict[str, Any]:
        """Add the records up."""
        task = self._task
        with ExitStack() as stack:
            tallies = {key: stack.enter_context(closing(t)) for key, t in self._tallies().items()}
            counts = _add_all(results, list(tallies.values()))
            summaries = {key: tally.summary() for key, tally in tallies.items()}
        for row in summaries["found"]["classes"]:
            row["name"] = self.names[row["class"]]
        report = {
            "version": REPORT_VERSION,
            "task": "detection" if task.detector else "classification",
            "model": {"id": self._model.id, "target": self._model.target, "device": task.device},
            "preprocessing": asdict(task.preprocessing),
            "data": self.dataset.description,
            **counts,
            **summaries["found"],
        }
        if task.against:
            keys = ("map", "map50", "map75") if task.detector else ("top1", "top5")
            report["float"] = {key: summaries["float"][key] for key in keys}
            report["float"] |= summaries["agreement"]
        return report

    def _tallies(self) -> dict[str, Tally]:
        tallies: dict[str, Tally] = {}
        for key in ("found", "float") if self._task.against else ("found",):
            boxes = self._task.detector is not None
            tallies[key] = (
                BoxTally(self._to_dataset, key) if boxes else ClassTally(self._numbers, key)
            )
        if self._task.against:
            names = [tensor.name or f"output {i}" for i, tensor in enumerate(self._model.outputs)]
            tallies["agreement"] = AgreementTally(names, self._task.detector is not None)
        return tallies


def _add_all(results: Iterable[tuple[Sample, Record]], tallies: Sequence[Tally]) -> dict[str, Any]:
    scored = failed = 0
    unreadable: list[dict[str, str]] = []
    caveats: Counter[str] = Counter()
    for sample, record in results:
        if "error" in record:
            failed += 1
            if failed <= MAX_LISTED:
                unreadable.append({"picture": sample.name, "error": record["error"]})
            continue
        scored += 1
        caveats.update([record[CAVEAT]] if CAVEAT in record else [])
        for tally in tallies:
            tally.add(sample, record)
    if not scored:
        first = unreadable[0]
        raise InputError(
            f"none of the {failed} pictures could be used; {first['picture']}: {first['error']}"
        )
    for caveat, count in caveats.items():
        warn(f"for {count} picture(s), {caveat}")
    return {"pictures": scored, "unreadable_count": failed, "unreadable": unreadable}
