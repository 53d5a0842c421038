"""What has been run so far, on disk: memory stays flat, and an interrupted run can go on."""

import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import platformdirs

from kneron_mdl._support.guard import note_output
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import Error, FormatError, InputError, StateError, UnsupportedError
from kneron_mdl.data.samples import Sample
from kneron_mdl.evaluation.scorer import Record, Task

VERSION = 1

_APPLICATION_ID = 0x4B4D4556  # "KMEV"
_COMMIT_SECONDS = 0.5
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS run (fingerprint TEXT);
    CREATE TABLE IF NOT EXISTS records (path TEXT PRIMARY KEY, stamp TEXT, record TEXT);
    CREATE TEMP TABLE samples (path TEXT UNIQUE, stamp TEXT, sample TEXT, done INTEGER);
"""
# Raised only when records change their meaning; never with the version of the package.
_RECORDS_SINCE = "0.1.0"
_FIRST_FIELDS = {
    *("image_format", "resize", "normalize", "crop", "mean", "std", "kind", "anchors"),
    *("score_threshold", "iou_threshold", "max_boxes", "variances", "activated"),
}


class Journal:
    """Records by picture. One counts only while its file keeps its size and time of change.

    With `path=None` nothing outlives the object. One process at a time can have a path open.
    """

    def __init__(self, path: Path | None, fingerprint: str) -> None:
        self._committed_at = time.monotonic()
        try:
            self._db = sqlite3.connect(path or "", timeout=0.2)
        except sqlite3.Error as error:
            raise InputError(f"cannot write {path}: {error}") from error
        try:
            self._claim(path, fingerprint)
        except BaseException:
            self._db.close()
            raise

    def _claim(self, path: Path | None, fingerprint: str) -> None:
        db = self._db
        try:
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            (application,) = db.execute("PRAGMA application_id").fetchone()
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if (
                application != _APPLICATION_ID
                and db.execute("SELECT 1 FROM sqlite_master").fetchone()
            ):
                raise FormatError(f"{path} is another program's database")
            if version > VERSION:
                raise UnsupportedError(f"{path} was written by a newer kneron_mdl; upgrade it")
            db.executescript(
                f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {VERSION};"
                + _SCHEMA
            )
            earlier = db.execute("SELECT fingerprint FROM run, records LIMIT 1").fetchone()
        except sqlite3.OperationalError as error:
            raise StateError(f"{path} is in use by another run, or read-only ({error})") from error
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{path} is damaged ({error}); delete it to start again") from error
        if earlier not in (None, (fingerprint,)):
            raise StateError(
                f"{path} holds results of another model or other options; "
                "choose another folder, or delete that file"
            )
        db.execute("DELETE FROM run")
        db.execute("INSERT INTO run VALUES (?)", (fingerprint,))
        db.commit()

    def close(self) -> None:
        """Save what is pending and release the file."""
        try:
            self._db.commit()
        finally:
            self._db.close()

    def enlist(self, sample: Sample, can_reuse: bool = True) -> bool:
        """Add a picture to this run. False if it is listed already, for it counts once."""
        path, stamp = _key(sample.path), _stamp(sample.path)
        listed = self._db.execute("SELECT sample FROM samples WHERE path = ?", (path,)).fetchone()
        if listed:
            earlier = _sample(path, listed[0])
            if (earlier.label, earlier.id) != (sample.label, sample.id):
                places = f" ({earlier.place}; {sample.place})" if sample.place else ""
                raise FormatError(f"{sample.name} is listed twice, with different labels{places}")
            return False
        query = "SELECT record FROM records WHERE path = ? AND stamp = ?"
        known = self._db.execute(query, (path, stamp)).fetchone()
        done = can_reuse and known is not None and not known[0].startswith('{"error"')
        stored = json.dumps(vars(sample) | {"path": None})
        self._db.execute("INSERT INTO samples VALUES (?, ?, ?, ?)", (path, stamp, stored, done))
        return True

    def is_empty(self) -> bool:
        """Whether no picture has a record."""
        return self._db.execute("SELECT 1 FROM records LIMIT 1").fetchone() is None

    def counts(self) -> tuple[int, int]:
        """How many pictures an earlier run has done, and how many there are."""
        done, total = self._db.execute("SELECT total(done), count(*) FROM samples").fetchone()
        return int(done), total

    def remaining(self) -> Iterator[Sample]:
        """The pictures of this run that have no record yet."""
        return (_sample(*row) for row in self._pages("path, sample", "samples", "NOT done"))

    def add(self, sample: Sample, record: Record) -> None:
        """Keep a picture's record."""
        self._db.execute(
            "INSERT OR REPLACE INTO records SELECT path, stamp, ? FROM samples WHERE path = ?",
            (json.dumps(record), _key(sample.path)),
        )
        if time.monotonic() - self._committed_at > _COMMIT_SECONDS:
            self._db.commit()
            self._committed_at = time.monotonic()

    def results(self) -> Iterator[tuple[Sample, Record]]:
        """Each picture of this run with its record, in the order of listing."""
        self._db.commit()
        rows = self._pages("path, sample, record", "samples CROSS JOIN records USING (path)", "1")
        return ((_sample(path, sample), json.loads(record)) for path, sample, record in rows)

    def _pages(self, columns: str, tables: str, condition: str) -> Iterable[tuple[str, ...]]:
        """Rows fetched a few at a time, so that no query stays open across a commit."""
        query = (
            f"SELECT samples.rowid, {columns} FROM {tables} "
            f"WHERE {condition} AND samples.rowid > ? ORDER BY samples.rowid LIMIT 128"
        )
        last = 0
        while rows := self._db.execute(query, (last,)).fetchall():
            last = rows[-1][0]
            yield from (row[1:] for row in rows)


@contextmanager
def open_journal(task: Task, folder: Path | None, origin: str) -> Iterator[Journal]:
    """Without an output folder, the journal lies in the user's cache until the run is complete."""
    fingerprint = _fingerprint(task)
    path: Path | None
    if folder:
        path = folder / "progress.sqlite"
        note_output(path)
        folder.mkdir(parents=True, exist_ok=True)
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


def _key(path: Path) -> str:
    return json.dumps(os.path.abspath(path))  # a file's name need not be valid Unicode


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _sample(path: str, stored: str) -> Sample:
    return Sample(**json.loads(stored) | {"path": Path(json.loads(path))})
