"""One evaluation from start to end: list the pictures, run those that remain, add up."""

import hashlib
import json
import os
import sqlite3
import time
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import platformdirs

from kneron_mdl import parser
from kneron_mdl._support.extras import require
from kneron_mdl._support.files import PathLike, atomic_writer, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import Error, InputError, StateError
from kneron_mdl.data.datasets import open_dataset
from kneron_mdl.data.samples import Dataset, Sample
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.evaluation import exports
from kneron_mdl.evaluation.float_model import Original
from kneron_mdl.evaluation.journal import Journal
from kneron_mdl.evaluation.report import Scoring
from kneron_mdl.evaluation.scorer import Result, Scorer, Task
from kneron_mdl.evaluation.workers import on_processes, usable_cores
from kneron_mdl.postprocess import Detector

# A batch is large enough to hide the cost of sending it, and small enough to keep memory flat.
_BATCH_PICTURES = 32
_BATCH_BYTES = 4 << 20
_BATCHES_A_WORKER = 8  # at least, so that all end at about the same time
_ASSUMED_CLUSTER_WORKERS = 4
_TIMED_PICTURES = 3
_WORTH_PROCESSES_SECONDS = 1.0  # less work is done before they have started
# Raised only when records change their meaning; never with the version of the package.
_RECORDS_SINCE = "0.1.0"
_FIRST_FIELDS = {
    *("image_format", "resize", "normalize", "crop", "mean", "std", "kind", "anchors"),
    *("score_threshold", "iou_threshold", "max_boxes", "variances", "activated"),
}


def evaluate(
    source: PathLike | bytes | parser.Nef,
    data: PathLike | Dataset,
    *,
    model_id: int | None = None,
    preprocessing: Preprocessing | None = None,
    labels: Sequence[str] = (),
    detector: Detector | None = None,
    output: int | str | None = None,
    against: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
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
        preprocessing: What the device does with each picture.
        labels: The model's class names.
        detector: Decodes the outputs into boxes. Without one, the model is a classifier.
        output: The name or index of the output with the class scores.
        against: A float ONNX or TFLite model to compare with.
        mean: With `std`, says that the float model takes `(pixel - mean) / std`.
        std: See `mean`.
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
    nef = parser.load(source)
    task = Task(
        parser.nef_bytes(nef),
        nef.model(model_id).id,
        preprocessing or Preprocessing(),
        detector,
        output,
        _read_original(against, mean, std),
        save_outputs,
        device,
        engine,
        dict(device_options or {}),
    )
    dataset = data if isinstance(data, Dataset) else open_dataset(data, boxes=bool(detector))
    folder = Path(out) if out else None
    origin = os.path.abspath(dataset.files[0]) if dataset.files else dataset.description

    with ExitStack() as stack:
        scorer = stack.enter_context(closing(Scorer(task)))
        journal = stack.enter_context(_open_journal(task, folder, origin))
        scoring = Scoring(nef.model(model_id), task, dataset, scorer.class_count, labels)
        for sample in dataset.samples:
            saved = not save_outputs or exports.raw_outputs_path(folder or Path(), sample).is_file()
            journal.enlist(sample, can_reuse=saved)
            scoring.note(sample)
        resumed, total = journal.counts()
        if not total:
            raise InputError(f"there are no pictures in {origin}")
        scoring.settle_classes()

        run = _Run(task, journal, folder, progress or silent)
        run.finish(scorer, 1 if device != "sim" else jobs, scheduler)
        report = scoring.report(journal.results())
        report |= {"resumed": resumed}
        if folder:
            _export(folder, journal, scoring, report)
    return report


def _read_original(
    path: PathLike | None, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Original | None:
    if path is None:
        if mean is not None or std is not None:
            raise InputError("mean and std describe the float model; give it with --against")
        return None
    if not os.path.isfile(path):
        raise InputError(f"{path}: no such file")
    return Original(Path(path).read_bytes(), mean, std)


@contextmanager
def _open_journal(task: Task, folder: Path | None, origin: str) -> Iterator[Journal]:
    """Without an output folder, the journal lies in the user's cache until the run is complete."""
    fingerprint = _fingerprint(task)
    path: Path | None
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "progress.sqlite"
        journal = Journal(path, fingerprint)
    else:
        name = hashlib.sha256(f"{fingerprint} {origin!a}".encode()).hexdigest()[:32]
        try:
            cache = platformdirs.user_cache_path("kneron_mdl", appauthor=False, opinion=False)
            path = cache / "eval" / f"{name}.sqlite"
            path.parent.mkdir(parents=True, exist_ok=True)
            journal = Journal(path, fingerprint)
        except (Error, OSError, RuntimeError) as error:
            warn(f"this run cannot be resumed if it is interrupted: {error}")
            path, journal = None, Journal(None, fingerprint)
    worthless = False
    try:
        with closing(journal):
            try:
                yield journal
                worthless = not folder
            finally:
                worthless = worthless or journal.is_empty()
    except sqlite3.Error as error:
        raise StateError(f"cannot keep the results in {path or 'a file'}: {error}") from error
    finally:
        if worthless and path:
            with suppress(OSError):
                path.unlink()


def _fingerprint(task: Task) -> str:
    """Of all that a picture's record depends on. The engines agree, so they do not count.

    Journals store it, so the text that is hashed must stay the same for the same task.
    """
    models = (task.nef, task.against.data if task.against else b"")
    files = [hashlib.sha256(data).hexdigest() for data in models]
    options = task.model_id, task.preprocessing, task.detector, task.output, task.device
    spelled = ", ".join(map(_spelled, (*options, task.against)))
    return hashlib.sha256(f"({_RECORDS_SINCE!r}, {files}, ({spelled}))".encode()).hexdigest()


def _spelled(option: Any) -> str:
    """As `repr`, without the later fields of a dataclass while they have their defaults."""
    if not is_dataclass(option):
        return repr(option)
    values = ((field, getattr(option, field.name)) for field in fields(option) if field.repr)
    shown = [
        f"{field.name}={value!r}"
        for field, value in values
        if field.name in _FIRST_FIELDS or value != field.default
    ]
    return f"{type(option).__name__}({', '.join(shown)})"


class _Run:
    """Runs the pictures that the journal lacks."""

    def __init__(
        self, task: Task, journal: Journal, folder: Path | None, progress: Progress
    ) -> None:
        self._task, self._journal, self._folder, self._progress = task, journal, folder, progress
        self._done, self._total = journal.counts()
        self._remaining = journal.remaining()
        self._under_way: deque[Sample] = deque()

    def finish(self, scorer: Scorer, jobs: int | None, scheduler: str | None) -> None:
        self._progress("Scoring", self._done, self._total)
        if jobs is None and not scheduler:
            jobs = self._choose_jobs(scorer)
        left = self._total - self._done
        if not left:
            return
        workers = _ASSUMED_CLUSTER_WORKERS if scheduler else jobs or 1
        batches = self._batches(min(max(left // (_BATCHES_A_WORKER * workers), 1), _BATCH_PICTURES))
        if scheduler:
            require("distributed", "cluster")
            from kneron_mdl.evaluation.cluster import on_cluster

            self._record(on_cluster(self._task, batches, scheduler))
        elif workers > 1:
            scorer.close()
            self._record(on_processes(self._task, batches, min(workers, left)))
        else:
            self._record(self._here(scorer, self._batches(1)))

    def _choose_jobs(self, scorer: Scorer) -> int:
        """All cores, unless the first pictures show that the rest takes no time."""
        started, done_before = time.perf_counter(), self._done
        self._record(self._here(scorer, islice(self._batches(1), _TIMED_PICTURES)))
        each = (time.perf_counter() - started) / max(self._done - done_before, 1)
        return usable_cores() if each * (self._total - self._done) > _WORTH_PROCESSES_SECONDS else 1

    def _here(self, scorer: Scorer, batches: Iterator[list[Path]]) -> Generator[Result, None, None]:
        for batch in batches:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="PIL")  # about a picture's metadata
                results = scorer.score_all(batch)
            yield from results

    def _batches(self, count: int) -> Iterator[list[Path]]:
        batch: list[Path] = []
        size_bytes = 0
        for sample in self._remaining:
            self._under_way.append(sample)
            batch.append(sample.path)
            with suppress(OSError, ValueError):
                size_bytes += sample.path.stat().st_size
            if len(batch) == count or size_bytes > _BATCH_BYTES:
                yield batch
                batch, size_bytes = [], 0
        if batch:
            yield batch

    def _record(self, results: Generator[Result, None, None]) -> None:
        with closing(results):
            for record, raw_outputs in results:
                sample = self._under_way.popleft()
                if raw_outputs and self._folder:
                    write_atomically(exports.raw_outputs_path(self._folder, sample), raw_outputs)
                self._journal.add(sample, record)
                self._done += 1
                self._progress("Scoring", self._done, self._total)


def _export(folder: Path, journal: Journal, scoring: Scoring, report: dict[str, Any]) -> None:
    inputs = scoring.dataset.files
    if report["task"] == "detection":
        with atomic_writer(folder / "detections.json", inputs) as stream:
            exports.write_detections(stream, journal.results(), scoring.category_ids())
    else:
        with atomic_writer(folder / "predictions.csv", inputs) as stream:
            exports.write_predictions(stream, journal.results(), scoring.names)
    write_atomically(folder / "report.json", json.dumps(report, indent=1).encode(), inputs)
