"""The report of a run: which figures apply, and the names of the classes in them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

from kneron_mdl._support.notices import Findings, warn
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.cells import as_number
from kneron_mdl.data.class_names import label_of, names_for
from kneron_mdl.data.class_numbers import (
    category_positions,
    number_classes,
    pair_categories,
    warn_if_names_differ,
)
from kneron_mdl.data.samples import Dataset, Sample
from kneron_mdl.dram_formats.fixed_point import POOR_SNR
from kneron_mdl.evaluation.ground_truth import frame_conflict, note_odd_boxes
from kneron_mdl.evaluation.scorer import CAVEAT, Record, Task
from kneron_mdl.evaluation.tallies import AgreementTally, BoxTally, ClassTally, Tally
from kneron_mdl.parser.model import Model

REPORT_VERSION = 1
MAX_LISTED = 1000  # unreadable pictures that a report names

_FLOAT_KEYS = {
    "classification": ("top1", "top5"),
    "detection": ("map", "map50", "map75"),
    "comparison": (),
}


class Scoring:
    """Sees every sample before the run, so that labels that do not suit the model stop it early."""

    def __init__(
        self, model: Model, task: Task, dataset: Dataset, class_count: int, labels: Sequence[str]
    ) -> None:
        self.dataset, self._model, self._task = dataset, model, task
        first = task.detector.first_class if task.detector else 0
        self._classes = range(first, first + class_count)
        self._kind = "detection" if task.detector else "classification"
        if not class_count:
            self._kind = "comparison"
        if task.detector:
            self._labels = task.detector.class_names(labels, class_count)
        else:
            self._labels = names_for(labels, class_count)
        self.names = [label_of(index, self._labels) for index in range(self._classes.stop)]
        self._label_places: dict[str, str] = {}
        self._box_counts: Counter[int] = Counter()
        self._with_boxes = 0
        self._without_boxes: str | None = None
        self._numbers: dict[str, int] = {}
        self._to_dataset: dict[int, int] = {}

    def note(self, sample: Sample) -> None:
        """Check one sample's labels against the model."""
        if sample.label is not None:
            self._label_places.setdefault(sample.label, sample.place or sample.name)
        if sample.boxes is None:
            self._without_boxes = self._without_boxes or sample.name
            return
        self._with_boxes += 1
        self._box_counts.update(int(box[0]) for box in sample.boxes)
        highest = max((box[0] for box in sample.boxes), default=0)
        if self._task.detector and not self.dataset.categories and highest >= len(self._classes):
            raise InputError(
                f"{sample.place or sample.name} is labelled with class {highest}, but the model's "
                f"classes are 0 to {len(self._classes) - 1}"
            )

    def settle_classes(self, skip_classes: Collection[str], needs_boxes: bool) -> None:
        """Pair the labels that were noted with the model's classes."""
        skipped = category_positions(self.dataset.categories, skip_classes)
        if self._kind == "detection":
            self._settle_boxes(skipped, needs_boxes)
        elif self._label_places and self._kind == "comparison":
            warn("the labels are not used; to score them, name the class scores with --output")
        elif places := self._label_places:
            self._numbers = number_classes(places, len(self._classes), self._labels, places)
            for label, index in self._numbers.items():
                is_number = as_number(label) is not None
                self.names[index] = self.names[index] or ("" if is_number else label)

    def _settle_boxes(self, skipped: set[int], needs_boxes: bool) -> None:
        categories = self.dataset.categories
        if self._without_boxes and self._with_boxes:
            raise InputError(f"{self._without_boxes} has no boxes to score a detector against")
        if self._without_boxes and needs_boxes:
            raise InputError(
                f"no picture in {next(iter(self.dataset.files), 'the data')} has a YOLO .txt file, "
                "and there is no COCO .json file; name the labels with --annotations, or give "
                "--unlabelled"
            )
        if self._with_boxes and not self._box_counts:
            warn("the labels hold no box, so there is no mAP")
        if not categories:
            self._to_dataset = {index: position for position, index in enumerate(self._classes)}
            own_names = self._labels[self._classes.start :]
            warn_if_names_differ(self.dataset.class_names, own_names, self._box_counts)
            return
        self._to_dataset = pair_categories(
            categories, self._classes, self._labels, self._box_counts, skipped
        )
        for index, position in self._to_dataset.items():
            self.names[index] = categories[position][1]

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
        found = summaries.get("found", {"labelled": 0, "top1": None, "top5": None, "classes": []})
        for row in found["classes"]:
            row["name"] = self.names[row["class"]]
        report = {
            "version": REPORT_VERSION,
            "task": self._kind,
            "model": {"id": self._model.id, "target": self._model.target, "device": task.device},
            "preprocessing": asdict(task.preprocessing),
            "data": "no labels"
            if task.detector and self._without_boxes
            else self.dataset.description,
            **counts,
            **found,
        }
        if task.against:
            report["float"] = {key: summaries["float"][key] for key in _FLOAT_KEYS[self._kind]}
            report["float"] |= summaries["agreement"]
            _warn_if_noisy(report["float"]["outputs"])
        return report

    def _tallies(self) -> dict[str, Tally]:
        tallies: dict[str, Tally] = {}
        for key in ("found", "float") if self._task.against else ("found",):
            if self._kind == "detection":
                tallies[key] = BoxTally(self._to_dataset, key)
            elif self._kind == "classification":
                tallies[key] = ClassTally(self._numbers, key)
        if self._task.against:
            names = [tensor.name or f"output {i}" for i, tensor in enumerate(self._model.outputs)]
            tallies["agreement"] = AgreementTally(names, self._task.detector is not None)
        return tallies


def _add_all(results: Iterable[tuple[Sample, Record]], tallies: Sequence[Tally]) -> dict[str, Any]:
    scored = failed = 0
    unreadable: list[dict[str, str]] = []
    findings = Findings()
    for sample, record in results:
        if error := record.get("error") or frame_conflict(sample, record["size"]):
            failed += 1
            if failed <= MAX_LISTED:
                unreadable.append({"picture": sample.name, "error": error})
            continue
        scored += 1
        if CAVEAT in record:
            findings.note(f"picture(s) gave the warning ({record[CAVEAT]})", sample.name)
        note_odd_boxes(sample, record["size"], findings)
        for tally in tallies:
            tally.add(sample, record)
    if not scored:
        first = unreadable[0]
        raise InputError(
            f"none of the {failed} pictures could be used; {first['picture']}: {first['error']}"
        )
    findings.warn()
    if failed:
        first = unreadable[0]
        warn(
            f"{failed} of the {failed + scored} pictures cannot be used and are left out; "
            f"{first['picture']} {first['error']}"
        )
    return {"pictures": scored, "unreadable_count": failed, "unreadable": unreadable}


def _warn_if_noisy(outputs: Sequence[dict[str, Any]]) -> None:
    measured = [output for output in outputs if output["snr_db"] is not None]
    worst = min(measured, key=lambda output: output["snr_db"], default=None)
    if worst and worst["snr_db"] < POOR_SNR:
        warn(
            f"{worst['name']} keeps a signal-to-noise ratio of only {worst['snr_db']:.1f} dB; "
            "check that this is the model that was compiled, and give --mean and --std as then"
        )
