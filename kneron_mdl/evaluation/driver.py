"""One evaluation from start to end: list the pictures, run those that remain, add up."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from kneron_mdl import parser
from kneron_mdl._support.files import PathLike, atomic_writer, write_atomically
from kneron_mdl._support.guard import note_output, one_job
from kneron_mdl._support.notices import Findings
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.class_names import read_labels
from kneron_mdl.data.datasets import RESULT_FILES, open_dataset, unlabelled_pictures
from kneron_mdl.data.description import ModelDescription, read_description
from kneron_mdl.data.input_checks import check_preprocessing
from kneron_mdl.data.samples import Dataset
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.evaluation import exports
from kneron_mdl.evaluation.batches import Backlog
from kneron_mdl.evaluation.float_model import cut_as_compiled, read_original
from kneron_mdl.evaluation.journal import Journal, open_journal
from kneron_mdl.evaluation.report import Scoring
from kneron_mdl.evaluation.scorer import Scorer, Task
from kneron_mdl.postprocess import Detector
from kneron_mdl.postprocess.heads import Anchors

# mAP is measured over boxes of nearly every score, with the thresholds that YOLO's authors use.
SCORE_THRESHOLD, IOU_THRESHOLD = 0.001, 0.6

Options = TypeVar("Options", Preprocessing, Detector)


@one_job()
def evaluate(
    source: PathLike | bytes | parser.Nef,
    data: PathLike | Dataset,
    *,
    model_id: int | None = None,
    labels: PathLike | Sequence[str] | None = (),
    annotations: PathLike | None = None,
    label_column: str | None = None,
    picture_column: str | None = None,
    yolo_lines: str | None = None,
    encoding: str | None = None,
    skip_classes: Collection[str] = (),
    unlabelled: bool = False,
    preprocessing: Preprocessing | None = None,
    image_format: str | None = None,
    resize: str | None = None,
    normalize: str | None = None,
    crop: tuple[int, int, int, int] | None = None,
    post: str | None = None,
    detector: Detector | None = None,
    anchors: Anchors | None = None,
    variances: tuple[float, float] | None = None,
    threshold: float | None = None,
    iou: float | None = None,
    max_boxes: int | None = None,
    output: int | str | None = None,
    against: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    out: PathLike | None = None,
    save_outputs: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    device: str = "sim",
    engine: str = "auto",
    device_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Score a compiled model on pictures, and return the report that docs/evaluating.md describes.

    The same call after an interruption goes on where it stopped. Unless `jobs` is 1, worker
    processes import the main module, so a script needs `if __name__ == "__main__":`.

    Args:
        source: The compiled model, in any form that `km.load` takes.
        data: A folder of pictures, a table or COCO file that lists them, or a `Dataset`.
        model_id: Needed when the file holds several models.
        labels: The model's class names, or a file of them.
        annotations: A table, a COCO file or a folder of YOLO files that lies elsewhere.
        label_column: The title or the position, from 1, of a table's column of labels.
        picture_column: The same for its column of pictures.
        yolo_lines: "pose" or "outline", for YOLO lines with more than five numbers.
        encoding: Of label files that are not Unicode.
        skip_classes: Names of COCO categories to leave out.
        unlabelled: Take the folder's pictures, and no labels.
        preprocessing: What the device does with each picture; by default as in the NEF's
            description.
        image_format: Replaces that field of `preprocessing`.
        resize: Likewise.
        normalize: Likewise.
        crop: Likewise.
        post: The kind of detector, such as "yolov5". Without one, the model is a classifier.
        detector: In place of `post`, with all its settings.
        anchors: Replaces that field of the detector.
        variances: Likewise.
        threshold: The score that a box must exceed; with `post`, 0.001.
        iou: Suppress a box that overlaps a better one by more; with `post`, 0.6.
        max_boxes: Of one picture.
        output: The name or index of the output with the class scores.
        against: A float ONNX or TFLite model to compare with.
        mean: With `std`, says that the float model takes `(pixel - mean) / std`.
        std: See `mean`.
        bgr: The float model takes blue first. If none of these three is given, they come from the
            NEF's description.
        out: A folder for the report and each picture's result.
        save_outputs: Keep every raw output in `out` too.
        jobs: The number of processes. None uses all cores where that pays.
        scheduler: The address of a Dask cluster to run on.
        device: As in `Session`.
        engine: As in `Session`.
        device_options: As in `Session`.
        progress: Called with (stage, done, total).
    """
    if save_outputs and out is None:
        raise InputError("saving the outputs needs a folder for them; give --out")
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs counts from 1, not {jobs}")
    if device != "sim" and (scheduler or (jobs or 1) > 1):
        raise InputError(
            f"the device {device} serves one process; leave out --jobs and --scheduler"
        )
    folder = Path(out) if out else None
    for name in RESULT_FILES if folder else ():
        note_output(Path(out or "", name))
    description = read_description(source, model_id) or ModelDescription()
    if against and mean is None and std is None and not bgr:
        mean, std, bgr = description.mean, description.std, description.bgr
    preprocessing = _changed(
        preprocessing or description.preprocessing or Preprocessing(),
        image_format=image_format,
        resize=resize,
        normalize=normalize,
        crop=crop,
    )
    detector = _detector(
        post,
        detector,
        anchors=anchors,
        variances=variances,
        score_threshold=threshold,
        iou_threshold=iou,
        max_boxes=max_boxes,
    )
    if isinstance(labels, str | os.PathLike):
        labels = read_labels(labels, encoding)
    if not isinstance(data, Dataset):
        data = (
            unlabelled_pictures(data)
            if unlabelled
            else open_dataset(
                data,
                annotations,
                boxes=bool(detector),
                label_column=label_column,
                picture_column=picture_column,
                yolo_lines=yolo_lines,
                encoding=encoding,
            )
        )
    nef = parser.load(source)
    model = nef.model(model_id)
    original = read_original(against, mean, std, bgr)
    if original and "kneron_mdl" in nef.header.compiler_version:
        original = cut_as_compiled(original, model, description)
    task = Task(
        parser.nef_bytes(nef),
        model.id,
        preprocessing,
        detector,
        output,
        original,
        save_outputs,
        device,
        engine,
        dict(device_options or {}),
    )
    origin = os.path.abspath(data.files[0]) if data.files else data.description

    with ExitStack() as stack:
        scorer = stack.enter_context(closing(Scorer(task)))
        check_preprocessing(model.inputs[0], preprocessing, description.preprocessing)
        journal = stack.enter_context(open_journal(task, folder, origin))
        scoring = Scoring(model, task, data, scorer.class_count, () if labels is None else labels)
        _enlist(journal, scoring, folder if save_outputs else None)
        resumed, total = journal.counts()
        if not total:
            raise InputError(f"there are no pictures in {origin}")
        scoring.settle_classes(skip_classes, needs_boxes=not (unlabelled or against))

        backlog = Backlog(task, journal, folder, progress or silent)
        backlog.finish(scorer, 1 if device != "sim" else jobs, scheduler)
        report = scoring.report(journal.results()) | {"resumed": resumed}
        if folder:
            _export(folder, journal, scoring, report)
    return report


def _changed(options: Options, **fields: Any) -> Options:
    return replace(options, **{name: value for name, value in fields.items() if value is not None})


def _detector(post: str | None, detector: Detector | None, **fields: Any) -> Detector | None:
    kind = None if post is None or post.lower() == "softmax" else post.lower()
    if detector and post and detector.kind != kind:
        raise InputError(f"post is {post!r}, but the detector is {detector.kind!r}; give one")
    if kind and not detector:
        detector = Detector(kind, None, SCORE_THRESHOLD, IOU_THRESHOLD)
    if not detector and any(value is not None for value in fields.values()):
        raise InputError("anchors, thresholds and the number of boxes need a detector; give post")
    return detector and _changed(detector, **fields)


def _enlist(journal: Journal, scoring: Scoring, saved_in: Path | None) -> None:
    """With `saved_in`, a picture is run again unless its raw outputs lie there."""
    findings = Findings()
    for sample in scoring.dataset.samples:
        can_reuse = not saved_in or os.path.isfile(exports.raw_outputs_path(saved_in, sample))
        if journal.enlist(sample, can_reuse):
            scoring.note(sample)
        else:
            findings.note("picture(s) are listed again and count once", sample.place or sample.name)
    findings.warn()


def _export(folder: Path, journal: Journal, scoring: Scoring, report: dict[str, Any]) -> None:
    inputs = scoring.dataset.files
    if report["task"] == "detection":
        with atomic_writer(folder / "detections.json", inputs) as stream:
            exports.write_detections(stream, journal.results(), scoring.category_ids())
    elif report["task"] == "classification":
        with atomic_writer(folder / "predictions.csv", inputs) as stream:
            exports.write_predictions(stream, journal.results(), scoring.names)
    write_atomically(folder / "report.json", json.dumps(report, indent=1).encode(), inputs)
