"""What has been run so far, on disk: memory stays flat, and an interrupted run can go on."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from kneron_mdl.core.errors import FormatError, InputError, StateError, UnsupportedError
from kneron_mdl.data.samples import Sample
from kneron_mdl.evaluation.scorer import Record

VERSION = 1

_APPLICATION_ID = 0x4B4D4556  # "KMEV"
_COMMIT_SECONDS = 0.5
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS run (fingerprint TEXT);
    CREATE TABLE IF NOT EXISTS records (path TEXT PRIMARY KEY, stamp TEXT, record TEXT);
    CREATE TEMP TABLE samples (path TEXT UNIQUE, stamp TEXT, sample TEXT, done INTEGER);
"""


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

    def enlist(self, sample: Sample, can_reuse: bool = True) -> None:
        """Add a picture to this run. One that is listed twice counts once."""
        path, stamp = _key(sample.path), _stamp(sample.path)
        listed = self._db.execute("SELECT sample FROM samples WHERE path = ?", (path,)).fetchone()
        if listed:
            earlier = _sample(path, listed[0])
            if (earlier.label, earlier.id) != (sample.label, sample.id):
                raise FormatError(f"{sample.name} is listed twice, with different labels")
            return
        query = "SELECT record FROM records WHERE path = ? AND stamp = ?"
        known = self._db.execute(query, (path, stamp)).fetchone()
        done = can_reuse and known is not None and not known[0].startswith('{"error"')
        fields = json.dumps(vars(sample) | {"path": None})
        self._db.execute("INSERT INTO samples VALUES (?, ?, ?, ?)", (path, stamp, fields, done))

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


def _key(path: Path) -> str:
    return json.dumps(os.path.abspath(path))  # a file's name need not be valid Unicode


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _sample(path: str, fields: str) -> Sample:
    return Sample(**json.loads(fields) | {"path": Path(json.loads(path))})
