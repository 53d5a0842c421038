"""Running the pictures that a journal lacks, here or on workers."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from kneron_mdl._support.extras import require
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.progress import Progress
from kneron_mdl.data.samples import Sample
from kneron_mdl.evaluation import exports
from kneron_mdl.evaluation.journal import Journal
from kneron_mdl.evaluation.scorer import Result, Scorer, Task
from kneron_mdl.evaluation.workers import on_processes, usable_cores

# A batch is large enough to hide the cost of sending it, and small enough to keep memory flat.
_BATCH_PICTURES = 32
_BATCH_BYTES = 4 << 20
_BATCHES_A_WORKER = 8  # at least, so that all end at about the same time
_ASSUMED_CLUSTER_WORKERS = 4
_TIMED_PICTURES = 3
_WORTH_PROCESSES_SECONDS = 1.0  # less work is done before they have started


class Backlog:
    """The pictures that are still to be run."""

    def __init__(
        self, task: Task, journal: Journal, folder: Path | None, progress: Progress
    ) -> None:
        self._task, self._journal, self._folder, self._progress = task, journal, folder, progress
        self._done, self._total = journal.counts()
        self._remaining = journal.remaining()
        self._under_way: deque[Sample] = deque()

    def finish(self, scorer: Scorer, jobs: int | None, scheduler: str | None) -> None:
        """Run them all, and record their results."""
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
            yield from scorer.score_all(batch)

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
