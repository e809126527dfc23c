"""The journal's SQLite file. Each row has a seal, and what is whole in a damaged file is saved."""

import logging
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

from bbt.storage import digest

log = logging.getLogger(__name__)

Row = Sequence[Any]
COUNTS = ("queries", "input_tokens", "output_tokens", "cached_tokens", "written_tokens")
_COUNTS = ", ".join(f"{name} INTEGER NOT NULL" for name in COUNTS)
# The write-ahead log survives a kill without a flush for each reply. With an exclusive lock it
# needs no shared memory, which network file systems lack.
_PRAGMAS = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
_TABLES = {
    # The counts are the most that it can cost until it is settled, at these seconds of search.
    "attempts": f"id INTEGER PRIMARY KEY, role TEXT, {_COUNTS}, settled_at REAL, seal TEXT",
    # A checkpoint has no role.
    "entries": f"key TEXT PRIMARY KEY, role TEXT, {_COUNTS}, data BLOB NOT NULL, seal TEXT",
}
_SCHEMA = [f"CREATE TABLE {name} ({columns})" for name, columns in _TABLES.items()]
_PAGE = 4096
_OUTSIDE = tuple(
    f"SQLITE_{name}" for name in ("FULL", "IOERR", "BUSY", "LOCKED", "CANTOPEN", "PERM", "NOMEM")
)


def open_tables(path: Path) -> sqlite3.Connection:
    try:
        return _open(path)
    except (sqlite3.DatabaseError, UnicodeError) as error:
        # Not a full disk, a lock or the like, which a new file would not mend.
        if getattr(error, "sqlite_errorname", "").startswith(_OUTSIDE):
            raise
    _salvage(path)
    return _open(path)


def put(db: sqlite3.Connection, table: str, *row: Any) -> None:
    db.execute(f"REPLACE INTO {table} VALUES ({'?, ' * len(row)}?)", (*row, _seal(row)))


def is_whole(row: Row) -> bool:
    """SQLite checks its own structure, but not the bytes of a value."""
    return bool(row[-1] == _seal(row[:-1]))


def _seal(row: Row) -> str:
    blobs = [value for value in row if isinstance(value, bytes)]
    return digest([value for value in row if not isinstance(value, bytes)], *blobs)[:32]


def _connect(path: Path) -> sqlite3.Connection:
    db = sqlite3.connect(path, check_same_thread=False)
    db.text_factory = lambda text: text.decode(errors="replace")
    return db


def _open(path: Path) -> sqlite3.Connection:
    db = _connect(path)
    try:
        db.executescript(_PRAGMAS)
        schema = [sql for (sql,) in db.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL")]
        if not schema:
            db.executescript(f"BEGIN; {'; '.join(schema := _SCHEMA)}; COMMIT")
        sound = schema == _SCHEMA and db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        if not (sound and all(map(is_whole, db.execute("SELECT * FROM attempts")))):
            raise sqlite3.DatabaseError("the file is damaged")
    except BaseException:
        db.close()
        raise
    return db


def _salvage(path: Path) -> None:
    """The damaged file stays beside the new one."""
    copy, new = (path.with_name(f".{path.name}.{name}") for name in ("copy", "new"))
    remove(copy, new)
    content = path.read_bytes()
    # SQLite reads nothing of a file that is shorter than its header says.
    pages = min(int.from_bytes(content[28:32], "big"), 100 * (1 + len(content) // _PAGE))
    copy.write_bytes(content.ljust(pages * _PAGE, b"\0"))
    if _log_of(path).exists():
        _log_of(copy).write_bytes(_log_of(path).read_bytes())
    with closing(_connect(copy)) as old, closing(_open(new)) as db, db:
        for table in _TABLES:
            for row in filter(is_whole, _readable(old, table, len(content))):
                put(db, table, *row[:-1])
        (saved,) = db.execute("SELECT count(role) FROM entries").fetchone()
    kept = path.with_name(f"damaged-{path.name}")
    remove(copy, kept)
    if _log_of(path).exists():
        _log_of(path).replace(_log_of(kept))
    kept.write_bytes(content)
    new.replace(path)
    log.warning("%s was damaged. %d replies are saved, and others are bought again.", path, saved)


def _readable(db: sqlite3.Connection, table: str, size: int) -> Iterator[Row]:
    """Row by row, so that a bad page costs only its own."""
    misses = 0
    for number in count(1):
        row = None
        with suppress(sqlite3.Error, UnicodeError):
            row = db.execute(f"SELECT * FROM {table} WHERE rowid = ?", (number,)).fetchone()
        misses = 0 if row else misses + 1
        # No stretch of the file has held more rows than this.
        if misses > 1000 + size // 400:
            return
        if row:
            yield row


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def remove(*paths: Path) -> None:
    for path in paths:
        for own in (path, _log_of(path), path.with_name(f"{path.name}-shm")):
            own.unlink(missing_ok=True)
