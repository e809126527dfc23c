"""The run's memory: every attempt, reply and checkpoint, in one SQLite file."""

import sqlite3
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from bbt.arrays import Floats
from bbt.errors import ServiceError
from bbt.service.budget import Usage
from bbt.storage import digest

_SCHEMA = """
CREATE TABLE IF NOT EXISTS attempts (
    id INTEGER PRIMARY KEY,
    queries INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    answered_at REAL  -- seconds of search, over all resumes; null while in flight
);
CREATE TABLE IF NOT EXISTS arrays (key TEXT PRIMARY KEY, data BLOB NOT NULL, digest TEXT NOT NULL);
"""


class Journal:
    """Each write is one transaction, so a kill or a full disk loses only what was in flight."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect(path)
        try:
            self._db.executescript(_SCHEMA)
            (before,) = self._db.execute("SELECT max(answered_at) FROM attempts").fetchone()
        except sqlite3.Error:
            self._db.close()
            raise
        self._started: float = time.perf_counter() - (before or 0.0)

    def close(self) -> None:
        self._db.close()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def usage(self) -> Usage:
        """The total of all attempts, answered or not."""
        totals = self._db.execute(
            "SELECT total(queries), total(input_tokens), total(output_tokens) FROM attempts"
        ).fetchone()
        return Usage(*map(int, totals))

    def forget_unanswered(self) -> None:
        with self._db:
            self._db.execute("DELETE FROM attempts WHERE answered_at IS NULL")

    def attempt(self, usage: Usage) -> int | None:
        """Write a request down before it is sent. Returns the id that `answer` takes."""
        with self._db:
            return self._db.execute(
                "INSERT INTO attempts (queries, input_tokens, output_tokens) VALUES (?, ?, ?)",
                (usage.queries, usage.input_tokens, usage.output_tokens),
            ).lastrowid

    def answer(self, attempt: int | None, key: str, reply: Floats) -> None:
        with self._db:
            self._insert(key, reply)
            self._db.execute(
                "UPDATE attempts SET answered_at = ? WHERE id = ?", (self.seconds, attempt)
            )

    def checkpoint(self, key: str, array: Floats) -> Floats:
        """Return the array that was first stored under this key, storing this one if none was."""
        stored = self.get(key)
        if stored is not None:
            return stored
        with self._db:
            self._insert(key, array)
        return array

    def get(self, key: str) -> Floats | None:
        found = self._db.execute("SELECT data, digest FROM arrays WHERE key = ?", (key,)).fetchone()
        if found is None:
            return None
        # SQLite checks its own structure but not the bytes of a value.
        if digest(found[0]) != found[1]:
            raise ServiceError(
                f"{self._path} holds a damaged reply. Restore the file, or use a new --out."
            )
        return safetensors.numpy.load(found[0])["array"]

    def _insert(self, key: str, array: Floats) -> None:
        data = safetensors.numpy.save({"array": np.ascontiguousarray(array)})
        self._db.execute("INSERT INTO arrays VALUES (?, ?, ?)", (key, data, digest(data)))
