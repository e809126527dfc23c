"""The journal's SQLite file. Each row has a seal, and what is whole in a damaged file is saved."""

import logging
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import product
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
# Of SQLite's file format: a page's size, the first byte of one that holds rows, and where the
# header counts them.
_PAGE, _LEAF, _PAGE_COUNT = 4096, 13, slice(28, 32)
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


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, check_same_thread=False)
    db.text_factory = lambda text: text.decode(errors="replace")
    return db


def _open(path: Path) -> sqlite3.Connection:
    db = _connect(path)
    try:
        db.executescript(f"PRAGMA page_size = {_PAGE}; {_PRAGMAS}")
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
    kept, new = path.with_name(f"damaged-{path.name}"), path.with_name(f".{path.name}.new")
    remove(kept, new)
    for own, copy in ((path, kept), (_log_of(path), _log_of(kept))):
        if own.exists():
            shutil.copyfile(own, copy)
    # Brings in what the write-ahead log holds.
    with suppress(sqlite3.Error, UnicodeError), closing(_connect(kept)) as old:
        old.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with closing(_open(new)) as db, db:
        # A freed page may hold an attempt as it was before it was settled.
        for table, row in sorted(_readable(kept.read_bytes()), key=lambda one: bool(one[1][-2])):
            put(db, table, *row[:-1])
        (saved,) = db.execute("SELECT count(role) FROM entries").fetchone()
    _log_of(path).unlink(missing_ok=True)
    new.replace(path)
    log.warning("%s was damaged. %d replies are saved, and others are bought again.", path, saved)


def _readable(content: bytes) -> Iterator[tuple[str, Row]]:
    """The whole rows. Each page of rows is read as a table of its own, so it needs no other."""
    pages = max(1 + len(content) // _PAGE, len(_TABLES) + 2)
    with closing(_connect(":memory:")) as db:
        db.executescript(f"PRAGMA page_size = {_PAGE}; {'; '.join(_SCHEMA)}")
        image = bytearray(db.serialize()[:_PAGE] + content[_PAGE:]).ljust(pages * _PAGE, b"\0")
        image[_PAGE_COUNT] = pages.to_bytes(4, "big")
        db.deserialize(bytes(image))
        for page, table in product(range(2, pages + 1), _TABLES):
            if image[(page - 1) * _PAGE] != _LEAF:
                continue
            db.executescript(
                f"PRAGMA writable_schema = ON; UPDATE sqlite_master SET rootpage = {page} WHERE "
                f"name = '{table}'; PRAGMA writable_schema = RESET"
            )
            with suppress(sqlite3.Error):
                rows = db.execute(f"SELECT * FROM {table} NOT INDEXED")
                yield from ((table, row) for row in rows if is_whole(row))


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def remove(*paths: Path) -> None:
    for path in paths:
        for own in (path, _log_of(path), path.with_name(f"{path.name}-shm")):
            own.unlink(missing_ok=True)
