"""Holds the caps on every attempt, and keeps the bill."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bbt.errors import ServiceError
from bbt.service.budget import Caps, Role, Usage
from bbt.service.journal import Journal


class CapReached(ServiceError):
    """The next request could pass a cap, so it was not sent."""


@dataclass
class Attempt:
    """Its sender fills in what it cost, and the reply to keep. Until then it costs its most."""

    usage: Usage
    reply: bytes | None = None


class Ledger:
    """One for a whole run, shared by its models and threads.

    `spent` is the bill. `asked` counts only distinct answered requests, whether bought now or
    replayed. A search plans on `asked`, so neither a retry nor a resume changes its path.
    """

    def __init__(
        self, caps: Caps, journal: Journal | None = None, *, compares: bool = False
    ) -> None:
        """With `compares`, replies are set against each other, and must come from one model."""
        self.caps, self._journal, self.compares = caps, journal, compares
        # Entered directly: Ctrl-C inside a Condition's own `with` can leave it held.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._in_flight = 0
        self._seen: set[str] = set()
        self._asked: dict[Role, Usage] = {}
        self._spent = journal.usage() if journal else {}

    @property
    def spent(self) -> Usage:
        return self._total(self._spent)

    @property
    def asked(self) -> Usage:
        return self._total(self._asked)

    @property
    def replays(self) -> bool:
        return self._journal is not None

    @property
    def seconds(self) -> float:
        return self._journal.seconds if self._journal else 0.0

    @property
    def lost(self) -> Usage:
        """The part of the bill that bought no reply."""
        with self._lock:
            return self._total(self._journal.usage(lost=True) if self._journal else {})

    def start_search(self) -> None:
        """A resume skips the probe, so a search must count even a request that the probe made."""
        self._seen.clear()

    def close(self) -> None:
        with self._lock:
            if self._journal:
                self._journal.close()

    def recall(self, role: Role, key: str) -> bytes | None:
        with self._lock:
            found = self._journal.get(key) if self._journal else None
            if found and key not in self._seen:
                self._count(role, key, found[1])
            return found[0] if found else None

    def checkpoint(self, key: str, data: bytes) -> bytes:
        with self._lock:
            return self._journal.checkpoint(key, data) if self._journal else data

    @contextmanager
    def attempt(self, role: Role, key: str, most: Usage, *, remote: bool) -> Iterator[Attempt]:
        """Reserve the most that a request can cost, and settle it however the request ends."""
        with self._lock:
            # Requests in flight mostly cost less than they reserved.
            while passed := self.caps.passed(self.spent + self.caps.priced(role, most)):
                if not self._in_flight:
                    raise CapReached(
                        f"The next request could pass {' and '.join(passed)}. Earlier ones were "
                        "paid for but lost, or took more than planned. Raise the cap to continue."
                    )
                self._changed.wait()
            # Work that dies with this process has reached no service, so nobody is billed for it.
            owed = most if remote else Usage()
            number = self._journal.attempt(role, owed) if self._journal else 0
            _add(self._spent, role, most)
            self._in_flight += 1
        attempt = Attempt(owed)
        try:
            yield attempt
        finally:
            with self._lock:
                self._in_flight -= 1
                _add(self._spent, role, attempt.usage - most)
                self._changed.notify_all()
                entry = None if attempt.reply is None else (key, attempt.reply)
                if self._journal:
                    self._journal.settle(number, role, owed, attempt.usage, entry)
                if entry:
                    self._count(role, key, attempt.usage)

    def _count(self, role: Role, key: str, usage: Usage) -> None:
        _add(self._asked, role, usage)
        # Only a search needs to tell a repeat, and a prediction's memory must not grow.
        if self.compares and self._journal:
            self._seen.add(key)

    def _total(self, by_role: dict[Role, Usage]) -> Usage:
        with self._lock:
            return sum((self.caps.priced(*item) for item in by_role.items()), Usage())


def _add(totals: dict[Role, Usage], role: Role, usage: Usage) -> None:
    totals[role] = totals.get(role, Usage()) + usage
