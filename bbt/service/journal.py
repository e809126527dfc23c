"""The run's memory: every attempt, reply and checkpoint."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path

from bbt.service.budget import Role, Usage
from bbt.service.tables import COUNTS, is_whole, open_tables, put, remove
from bbt.service.tally import Tally

log = logging.getLogger(__name__)

Entry = tuple[str, bytes]


class Journal:
    """Each write is one transaction, so a kill or a full disk loses only what was in flight.

    Any thread may call it, one at a time.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with ExitStack() as opened:
            self._db = open_tables(path)
            opened.callback(self._db.close)
            self._tally = Tally(_tally_of(path))
            opened.callback(self._tally.close)
            query = "SELECT max(id), max(settled_at) FROM attempts"
            last, before = self._db.execute(query).fetchone()
            self._last: int = last or 0
            self._started: float = time.perf_counter() - (before or 0.0)
            self._reconcile()
            self.close = opened.pop_all().close

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def usage(self, *, lost: bool = False) -> dict[Role, Usage]:
        """The total of all attempts, or of those that got no reply."""
        totals, answered = self._totals("attempts"), self._totals("entries") if lost else {}
        return {role: _beyond(own, answered.get(role, Usage())) for role, own in totals.items()}

    def attempt(self, role: Role, most: Usage) -> int:
        """Write a request down before it is sent, with what it costs if it is never settled."""
        self._last += 1
        with self._db:
            put(self._db, "attempts", self._last, role, *_counts(most), None)
        self._tally.add(role, 1, most)
        return self._last

    def settle(
        self, number: int, role: Role, most: Usage, usage: Usage, entry: Entry | None
    ) -> None:
        """Record what an attempt cost in the place of `most`, and its reply if it got one."""
        with self._db:
            if entry:
                put(self._db, "entries", entry[0], role, *_counts(usage), entry[1])
            put(self._db, "attempts", number, role, *_counts(usage), self.seconds)
        self._tally.add(role, 0, usage - most)

    def checkpoint(self, key: str, data: bytes) -> bytes:
        """Return what was first stored under this key, storing `data` if nothing was."""
        if stored := self.get(key):
            return stored[0]
        with self._db:
            put(self._db, "entries", key, None, *_counts(Usage()), data)
        return data

    def get(self, key: str) -> tuple[bytes, Usage] | None:
        """An entry, and what it cost."""
        if not (row := self._db.execute("SELECT * FROM entries WHERE key = ?", (key,)).fetchone()):
            return None
        if not is_whole(row):
            log.warning("%s holds a damaged entry, which is made again.", self._path)
            return None
        return row[-2], Usage(*row[2:-2])

    def _totals(self, table: str) -> dict[Role, Usage]:
        sums = ", ".join(f"cast(total({count}) AS INTEGER)" for count in COUNTS)
        rows = self._db.execute(f"SELECT role, {sums} FROM {table} GROUP BY role")
        return {role: Usage(*counts) for role, *counts in rows}

    def _reconcile(self) -> None:
        """Attempts that the file has lost stay on the bill."""
        tally, held = self._tally, self.usage()
        (attempts,) = self._db.execute("SELECT count(*) FROM attempts").fetchone()
        with self._db:
            for role, total in tally.totals.items() if attempts < tally.attempts else ():
                missing = _counts(_beyond(total, held.get(role, Usage())))
                self._last, attempts = self._last + 1, attempts + 1
                put(self._db, "attempts", self._last, role, *missing, self.seconds)
        tally.attempts, tally.totals = attempts, self.usage()
        tally.store()


def delete_journal(path: Path) -> None:
    remove(_tally_of(path), path, path.with_name(f"damaged-{path.name}"))


def _tally_of(path: Path) -> Path:
    return path.with_suffix(".tally")


def _beyond(usage: Usage, part: Usage) -> Usage:
    return Usage(*(max(0, count) for count in _counts(usage - part)))


def _counts(usage: Usage) -> list[int]:
    return [int(getattr(usage, count)) for count in COUNTS]
