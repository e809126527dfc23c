"""How many calls a service takes at once, and how long it is waited for."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakSet

from bbt.service.budget import Usage
from bbt.service.remote import Transient

log = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 16
DEFAULT_MAX_WAIT = 300.0
# An address that has never answered is more often mistyped than down.
_FIRST_CONTACT_WAIT = 4.0
_SECONDS_BETWEEN_NOTICES = 30
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
# At which a server reads a batch: a large model on a busy CPU.
_SLOWEST_TOKENS_A_SECOND = 20


class Stopped(Exception):
    """The work that a call belonged to has ended, so the call is not sent."""


class Cancellation:
    """Lets another thread end the calls of some work, also while they wait to be tried again."""

    def __init__(self) -> None:
        self.is_set, self._lock = False, threading.Lock()
        self._stops: WeakSet[threading.Event] = WeakSet()

    def set(self) -> None:
        with self._lock:
            self.is_set = True
            for stop in self._stops:
                stop.set()

    def watch(self, stop: threading.Event) -> None:
        with self._lock:
            self._stops.add(stop)
            if self.is_set:
                stop.set()


CANCELLATION: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


class Throttle:
    """Calls in flight rise by one a round of successes, and halve when the service is busy.

    While only failures that may be billed come back, single calls go at growing intervals.
    """

    def __init__(self, concurrency: int | None = None, max_wait: float | None = None) -> None:
        self.concurrency = concurrency or DEFAULT_CONCURRENCY
        self._max_wait = max_wait
        self._changed = threading.Condition()
        self._limit, self._in_flight = float(self.concurrency), 0
        self._paused_until = self._last_cut = self._last_success = self._slowest = 0.0
        self._last_notice = -float("inf")
        self._dear_pause = 0.0
        self.successes = 0

    @contextmanager
    def slot(self, stop: threading.Event) -> Iterator[None]:
        with self._changed:
            while not stop.is_set():
                pause = self._paused_until - time.monotonic()
                if pause <= 0 and self._in_flight < int(self._limit):
                    break
                self._changed.wait(min(pause, 0.2) if pause > 0 else 0.2)
            if stop.is_set():
                raise Stopped
            self._in_flight += 1
        started = time.monotonic()
        try:
            yield
        except Transient as failure:
            self._slow_down(failure, started)
            raise
        else:
            with self._changed:
                self._last_success, self._dear_pause = time.monotonic(), 0.0
                self.successes += 1
                self._slowest = max(self._slowest, self._last_success - started)
                self._limit = min(self.concurrency, self._limit + 1 / self._limit)
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify(2)

    def deadline(self, most: Usage, timeouts: int) -> float:
        """Seconds for one attempt: well above any reply so far, and twice that after a timeout."""
        # Whoever will sit out a long outage would rather wait for a slow server than pay twice.
        least = max(10.0, min(60.0, self._patience), self._patience / 5) + most.output_tokens / 10
        least += most.input_tokens / _SLOWEST_TOKENS_A_SECOND if most.queries > 1 else 0
        return max(least, 4 * self._slowest) * 2.0**timeouts

    def time_left(self, failure: Transient, failing_since: float) -> float:
        """How much longer a failing call is tried. While others succeed, there is no outage."""
        patience = self._patience
        doubtful = failure.kind == "unreachable" or failure.may_be_billed
        if self._max_wait is None and not self._last_success and doubtful:
            patience = _FIRST_CONTACT_WAIT
        return max(failing_since, self._last_success) + patience - time.monotonic()

    @property
    def _patience(self) -> float:
        return DEFAULT_MAX_WAIT if self._max_wait is None else self._max_wait

    def _slow_down(self, failure: Transient, started: float) -> None:
        with self._changed:
            now = time.monotonic()
            # Calls that left before the last cut tell nothing new.
            if (failure.kind != "broken" or failure.may_be_billed) and started > self._last_cut:
                self._limit, self._last_cut = max(1.0, self._limit / 2), now
                if failure.may_be_billed:
                    self._pause_for_outage(now)
            if failure.wait and failure.wait <= self._patience:
                self._paused_until = max(self._paused_until, now + failure.wait)
            if now - self._last_notice > _SECONDS_BETWEEN_NOTICES:
                self._last_notice = now
                log.warning("%s Trying again.", failure)

    def _pause_for_outage(self, now: float) -> None:
        """The first failure after a success may be a single one, and costs no pause."""
        if self._dear_pause:
            pause = min(self._dear_pause, self._patience / 4)
            self._limit, self._paused_until = 1.0, max(self._paused_until, now + pause)
        self._dear_pause = min(_LONGEST_PAUSE, max(_FIRST_PAUSE, 2 * self._dear_pause))
