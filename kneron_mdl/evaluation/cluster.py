"""Scoring on a Dask cluster. Workers need the package, but neither the model nor the pictures."""

import os
import threading
import time
import uuid
import warnings
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import distributed

from kneron_mdl.core.errors import DeviceError, InputError
from kneron_mdl.evaluation.scorer import Picture, Result, Scorer, Task
from kneron_mdl.evaluation.workers import in_order

CONNECT_SECONDS = 10
NO_WORKER_SECONDS = 120
MAX_PICTURE_BYTES = 1 << 28

_POLL_SECONDS = 2


class _ModelPlugin(distributed.WorkerPlugin):
    """The scheduler hands this to each worker once, also to one that joins or restarts later."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def setup(self, worker: Any) -> None:
        self._scorers: dict[int, Scorer] = {}

    def teardown(self, worker: Any) -> None:
        for scorer in self._scorers.values():
            scorer.close()

    def score_all(self, pictures: list[Picture]) -> list[Result]:
        thread = threading.get_ident()
        if thread not in self._scorers:
            self._scorers[thread] = Scorer(self._task)
        return self._scorers[thread].score_all(pictures)


def on_cluster(
    task: Task, batches: Iterable[list[Path]], address: str
) -> Generator[Result, None, None]:
    """The results of the batches, in order, from the Dask cluster at `address`."""
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise DeviceError(f"no Dask scheduler answers at {address}: {error}") from error
    with client:
        run = _ClusterRun(client)
        try:
            run.register(task)
            yield from in_order(batches, run.submit, run.collect, run.window)
        except (OSError, distributed.CancelledError, distributed.KilledWorker) as error:
            raise DeviceError(
                f"the cluster at {address} failed ({error}); run the same command again to resume"
            ) from error
        finally:
            run.unregister()


class _ClusterRun:
    def __init__(self, client: distributed.Client) -> None:
        self._client = client
        self._name = f"kneron-mdl-{uuid.uuid4().hex}"
        self._threads, self._counted_at = 0, -float("inf")

    def register(self, task: Task) -> None:
        try:
            self._client.register_plugin(_ModelPlugin(task), name=self._name)
        except ImportError as error:
            raise DeviceError(
                f"a worker lacks a package; install kneron_mdl there ({error})"
            ) from error

    def unregister(self) -> None:
        # A failed cluster must not hide the error that is already on its way.
        with suppress(Exception):
            if self._client.status == "running":
                self._client.unregister_worker_plugin(self._name)

    def submit(self, batch: list[Path]) -> distributed.Future:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # each picture is sent once
            pictures = _OpaqueBatch(map(_read, batch))
            key = f"score-{uuid.uuid4().hex}"
            return self._client.submit(_score, self._name, pictures, key=key)

    def collect(self, future: distributed.Future) -> list[Result]:
        """Dask repeats the work of a lost worker by itself, but would wait for ever without any."""
        last_worker_at = time.monotonic()
        while True:
            try:
                results: list[Result] = future.result(timeout=_POLL_SECONDS)
                return results
            except distributed.TimeoutError:
                if self._thread_count():
                    last_worker_at = time.monotonic()
                elif time.monotonic() - last_worker_at > NO_WORKER_SECONDS:
                    raise OSError(f"it has had no worker for {NO_WORKER_SECONDS} s") from None

    def window(self) -> int:
        return 2 * self._thread_count() + 2

    def _thread_count(self) -> int:
        if time.monotonic() - self._counted_at > _POLL_SECONDS:
            self._threads = sum(self._client.nthreads().values())
            self._counted_at = time.monotonic()
        return self._threads


class _OpaqueBatch:
    """Keeps Dask from searching the list for tasks and keys."""

    def __init__(self, pictures: Iterable[Picture]) -> None:
        self.items = list(pictures)


def _read(path: Path) -> Picture:
    try:
        if not os.path.isfile(path) and os.path.exists(path):
            return InputError("is not a regular file")
        if os.path.getsize(path) > MAX_PICTURE_BYTES:
            return InputError(f"has more than {MAX_PICTURE_BYTES >> 20} MB")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        return InputError(f"cannot be opened: {getattr(error, 'strerror', error)}")


def _score(plugin: str, pictures: _OpaqueBatch) -> list[Result]:
    model: Any = distributed.get_worker().plugins[plugin]
    return model.score_all(pictures.items)
