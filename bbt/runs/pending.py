"""The journal of a `predict` or `evaluate` that has not finished, in the user's state folder."""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from platformdirs import user_state_path

from bbt.errors import ServiceError
from bbt.service.journal import Journal, delete_journal

log = logging.getLogger(__name__)

_KEPT_SECONDS = 14 * 24 * 3600


@contextmanager
def pending_journal(name: str) -> Iterator[Journal | None]:
    """Deleted once the work is done, since its replies can quote the rows."""
    folder = user_state_path("bbt") / "pending"
    path = folder / f"{name[:32]}.sqlite"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for old in folder.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
                    old.unlink()
        journal = Journal(path)
    except (OSError, sqlite3.Error) as error:
        log.warning("Cannot keep %s (%s), so a repeat would pay again.", path, error)
        journal = None
    if journal is None:
        yield None
        return
    try:
        with closing(journal):
            if journal.usage():
                log.info("Going on from where this command was stopped.")
            yield journal
    except sqlite3.Error as error:
        raise ServiceError(f"Cannot use {path}: {error}. Mend that, or delete the file.") from error
    delete_journal(path)
