"""The run's memory: every attempt, reply and checkpoint, in one SQLite file."""

import sqlite3
import time
from pathlib import Path

from bbt.errors import ServiceError
from bbt.service.budget import Role, Usage
from bbt.storage import digest

# The write-ahead log survives a kill without a flush for each reply. With an exclusive lock it
# needs no shared memory, which network file systems lack.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS attempts (
    id INTEGER PRIMARY KEY,
    role TEXT NOT NULL,
    remote INTEGER NOT NULL,
    queries INTEGER NOT NULL,  -- the counts are the most that it can cost until it is settled
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    written_tokens INTEGER NOT NULL,
    settled_at REAL  -- seconds of search, over all resumes; null while in flight
);
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY,
    attempt INTEGER,  -- null for a checkpoint
    data BLOB NOT NULL,
    digest TEXT NOT NULL
);
-- Work that died with its process reached no service, so nobody was billed for it.
DELETE FROM attempts WHERE settled_at IS NULL AND NOT remote;
"""
_COUNTS = ("queries", "input_tokens", "output_tokens", "cached_tokens", "written_tokens")


class Journal:
    """Each write is one transaction, so a kill or a full disk loses only what was in flight.

    Any thread may call it, one at a time.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = sqlite3.connect(path, check_same_thread=False)
        try:
            self._db.executescript(_SCHEMA)
            (before,) = self._db.execute("SELECT max(settled_at) FROM attempts").fetchone()
        except sqlite3.Error:
            self._db.close()
            raise
        self._started: float = time.perf_counter() - (before or 0.0)

    def close(self) -> None:
        self._db.close()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def usage(self, *, lost: bool = False) -> dict[Role, Usage]:
        """The total of all attempts, or of those that got no reply."""
        sums = ", ".join(f"sum({count})" for count in _COUNTS)
        which = "WHERE id NOT IN (SELECT attempt FROM entries WHERE attempt NOT NULL)" * lost
        totals = self._db.execute(f"SELECT role, {sums} FROM attempts {which} GROUP BY role")
        return {role: Usage(*counts) for role, *counts in totals}

    def attempt(self, role: Role, remote: bool, most: Usage) -> int | None:
        """Write a request down before it is sent. Returns the id that `settle` takes."""
        with self._db:
            return self._db.execute(
                "INSERT INTO attempts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL)",
                (role, remote, *_counts(most)),
            ).lastrowid

    def settle(self, attempt: int | None, usage: Usage, entry: tuple[str, bytes] | None) -> None:
        """Record what an attempt cost, and its reply under a key if it got one."""
        changes = ", ".join(f"{count} = ?" for count in _COUNTS)
        with self._db:
            if entry:
                self._insert(*entry, attempt)
            self._db.execute(
                f"UPDATE attempts SET {changes}, settled_at = ? WHERE id = ?",
                (*_counts(usage), self.seconds, attempt),
            )

    def checkpoint(self, key: str, data: bytes) -> bytes:
        """Return what was first stored under this key, storing `data` if nothing was."""
        if stored := self.get(key):
            return stored[0]
        with self._db:
            self._insert(key, data, None)
        return data

    def get(self, key: str) -> tuple[bytes, Usage] | None:
        """An entry, and what it cost."""
        found = self._db.execute(
            f"SELECT data, digest, {', '.join(_COUNTS)} FROM entries "
            "LEFT JOIN attempts ON id = attempt WHERE key = ?",
            (key,),
        ).fetchone()
        if found is None:
            return None
        data, expected, *counts = found
        # SQLite checks its own structure but not the bytes of a value.
        if digest(data) != expected:
            raise ServiceError(
                f"{self._path} holds a damaged reply. Restore the file, or use a new --out."
            )
        return data, Usage(*(count or 0 for count in counts))

    def _insert(self, key: str, data: bytes, attempt: int | None) -> None:
        self._db.execute(
            "INSERT INTO entries VALUES (?, ?, ?, ?)", (key, attempt, data, digest(data))
        )


def _counts(usage: Usage) -> list[int]:
    return [getattr(usage, count) for count in _COUNTS]
