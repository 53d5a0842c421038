"""Frames from a video file or a camera, through OpenCV."""

import os
import re
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kneron_mdl._support.extras import require
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.guard import refuse_overwrite
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import DeviceError, FormatError, InputError

T = TypeVar("T")

_USUAL_RATE = 30.0  # frames a second, for a source that does not say
_CODECS = {".mp4": "mp4v", ".mov": "mp4v", ".mkv": "mp4v", ".avi": "MJPG"}


class Video:
    """A video file, or a camera: "camera" or "camera:N"."""

    def __init__(self, source: PathLike) -> None:
        self._cv2 = require("cv2", "video")
        self.name = os.fspath(source)
        camera = re.fullmatch(r"camera(?::(\d{1,4}))?", self.name)
        self.is_camera = camera is not None
        self.frames_seen = self.frames_run = 0
        if not camera and not os.path.isfile(source):
            raise InputError(f"{self.name}: no such file")
        # OpenCV would take a relative name with a colon for a network address.
        self._capture = self._cv2.VideoCapture(
            int(camera[1] or 0) if camera else os.path.abspath(source)
        )
        if not self._capture.isOpened():
            raise self._failure()
        rate = self._capture.get(self._cv2.CAP_PROP_FPS)
        self.frame_rate = rate if 0.01 <= rate <= 1000 else _USUAL_RATE

    def close(self) -> None:
        """Let go of the file or the camera."""
        self._capture.release()

    def map(
        self, work: Callable[[np.ndarray], T], drop: bool = True, limit: int | None = None
    ) -> Generator[tuple[int, T], None, None]:
        """Yield (frame number, `work(RGB frame)`) for the first `limit` frames.

        With `drop`, frames that `work` is too slow for are left out. A file is never slowed down
        to its frame rate.
        """
        if self.is_camera and drop:
            yield from self._map_live(work, limit)
        else:
            yield from self._map_in_turn(work, drop, limit)
        if self.frames_seen == limit:
            return
        if self.is_camera or not self.frames_seen:
            raise self._failure()
        listed = self._capture.get(self._cv2.CAP_PROP_FRAME_COUNT)
        if self.frames_seen < 0.95 * listed - 1:  # some formats only estimate the count
            warn(f"{self.name} ends after {self.frames_seen} of its {listed:.0f} frames")

    def _map_in_turn(
        self, work: Callable[[np.ndarray], T], drop: bool, limit: int | None
    ) -> Iterator[tuple[int, T]]:
        started = None
        for number in islice(self._grabs(), limit):
            if drop and started and time.monotonic() - started > (number + 1) / self.frame_rate:
                continue
            started = started or time.monotonic()
            result = work(self._retrieve())
            self.frames_run += 1
            yield number, result

    def _map_live(
        self, work: Callable[[np.ndarray], T], limit: int | None
    ) -> Iterator[tuple[int, T]]:
        """The camera is read all the time, or its driver would queue up stale frames."""

        def finished(number: int, future: Future[T]) -> tuple[int, T]:
            self.frames_run += 1
            return number, future.result()

        running: tuple[int, Future[T]] | None = None
        skipped = None  # the latest frame, if it came while `work` was busy
        with ThreadPoolExecutor(1) as pool:
            for number in islice(self._grabs(), limit):
                frame, previous = self._retrieve(), running
                if previous is not None and not previous[1].done():
                    skipped = number, frame
                    continue
                running, skipped = (number, pool.submit(work, frame)), None
                if previous is not None:
                    yield finished(*previous)
            if running is not None:
                yield finished(*running)
            if skipped is not None:
                yield finished(skipped[0], pool.submit(work, skipped[1]))

    def _grabs(self) -> Iterator[int]:
        while self._capture.grab():
            self.frames_seen += 1
            yield self.frames_seen - 1

    def _retrieve(self) -> np.ndarray:
        found, frame = self._capture.retrieve()
        if not found:
            raise self._failure()
        return self._cv2.cvtColor(frame, self._cv2.COLOR_BGR2RGB)

    def _failure(self) -> Exception:
        if self.is_camera:
            return DeviceError(
                f"{self.name} gives no frames; is it connected, allowed, and not in use?"
            )
        return FormatError(f"{self.name} is damaged, or not a video that OpenCV can read")


@contextmanager
def video_writer(path: Path, frame_rate: float) -> Iterator[Callable[[int, np.ndarray], None]]:
    """Yield `write(frame number, RGB frame)`. A frame stands in for those dropped before it."""
    cv2 = require("cv2", "video")
    codec = _CODECS.get(path.suffix.lower())
    if codec is None:
        raise InputError(f"cannot write a video to {path}; end the name in {', '.join(_CODECS)}")
    refuse_overwrite(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.absolute().with_name(f".{os.urandom(4).hex()}.partial{path.suffix}")
    writer: Any = None
    written = 0

    def write(number: int, rgb: np.ndarray) -> None:
        nonlocal writer, written
        if writer is None:
            code = cv2.VideoWriter_fourcc(*codec)
            writer = cv2.VideoWriter(str(partial), code, frame_rate, rgb.shape[1::-1])
        if not writer.isOpened():
            raise InputError(f"OpenCV cannot write {path}")
        frame = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
        while written <= number:
            writer.write(frame)
            written += 1

    try:
        yield write
    finally:
        # A camera's frames cannot be had again, so those before a failure are kept too.
        if writer is not None:
            writer.release()
        if written:
            os.replace(partial, path)
        partial.unlink(missing_ok=True)
