"""Sends a remote backend's calls: many at once, each replayed, or reserved and retried."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from queue import SimpleQueue
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from bbt.errors import ServiceError
from bbt.service.budget import Role, Usage
from bbt.service.ledger import Ledger
from bbt.service.remote import (
    Ask,
    Call,
    Failure,
    Rejected,
    RemoteBackend,
    Reply,
    Transient,
    is_other,
)
from bbt.service.throttle import CANCELLATION, Stopped, Throttle
from bbt.storage import digest

T = TypeVar("T")

# Replies that are on their way when work stops are paid for, so they get this long to be stored.
_GRACE_SECONDS = 3.0
_MOST_BILLED_FAILURES = 4
_MOST_TRIAL_FAILURES = 4
_backoff = wait_random_exponential(multiplier=0.25, min=0.02, max=20)


class Dispatcher:
    """`served` gathers the (model, fingerprint) pairs that have answered."""

    def __init__(
        self, backend: RemoteBackend, ledger: Ledger, role: Role, throttle: Throttle
    ) -> None:
        self._backend, self._ledger, self._throttle = backend, ledger, throttle
        self._role: Role = role
        self._facts = backend.facts
        self._turns: dict[str, threading.Lock] = {}
        self.served: set[tuple[str, str]] = set()

    def run(
        self, jobs: Sequence[Callable[[Ask], T]], on_done: Callable[[], None] = lambda: None
    ) -> list[T]:
        """The jobs' results, in order. The first error stops them all."""
        stop = threading.Event()
        if cancellation := CANCELLATION.get():
            cancellation.watch(stop)

        def ask(call: Call) -> Reply:
            return self._ask(call, stop)

        if len(jobs) == 1:
            only = jobs[0](ask)
            on_done()
            return [only]
        results: dict[int, T] = {}
        waiting = list(reversed(list(enumerate(jobs))))
        endings: SimpleQueue[BaseException | None] = SimpleQueue()
        taking = threading.Lock()

        def work() -> None:
            try:
                while not stop.is_set():
                    with taking:
                        if not waiting:
                            return
                        index, job = waiting.pop()
                    results[index] = job(ask)
                    endings.put(None)
                raise Stopped
            except BaseException as error:
                endings.put(error)
                stop.set()

        # Not an executor, whose threads would keep the process alive behind a call that hangs.
        count = min(len(jobs), self._throttle.concurrency)
        workers = [threading.Thread(target=work, daemon=True) for _ in range(count)]
        try:
            for worker in workers:
                worker.start()
            for _ in jobs:
                if error := endings.get():
                    raise error
                on_done()
        finally:
            stop.set()
            until = time.monotonic() + _GRACE_SECONDS
            for worker in filter(threading.Thread.is_alive, workers):
                worker.join(max(0.0, until - time.monotonic()))
        return [results[index] for index in range(len(jobs))]

    def _ask(self, call: Call, stop: threading.Event) -> Reply:
        if not self._ledger.replays:
            reply = self._buy(call, "", stop)
        else:
            facts = self._facts
            key = digest([facts.endpoint, facts.name, call.route, call.body, call.sample])
            # Copies of a row wait for the first, and share its reply.
            with self._turns.setdefault(key, threading.Lock()):
                stored = self._ledger.recall(self._role, key)
                reply = _unpack(stored) if stored else self._buy(call, key, stop)
        if reply.model:
            self.served.add((reply.model, reply.fingerprint))
        return reply

    def _buy(self, call: Call, key: str, stop: threading.Event) -> Reply:
        """The one retry loop."""
        failures: list[Transient] = []
        since = 0.0
        # Billed failures with no success of any call between them are one outage, and count once.
        spells: set[int] = set()

        def attempt() -> Reply:
            nonlocal since
            try:
                return self._attempt(call, key, stop, sum(f.kind == "late" for f in failures))
            except Transient as failure:
                since = since or time.monotonic()
                failures.append(failure)
                spells.update([self._throttle.successes] * failure.may_be_billed)
                self._give_up_if_due(call, failures, len(spells), since)
                raise

        def delay(state: RetryCallState) -> float:
            left = self._throttle.time_left(failures[-1], since)
            return max(failures[-1].wait or 0.0, min(_backoff(state), left))

        def sleep(seconds: float) -> None:
            if stop.wait(seconds):
                raise Stopped

        return Retrying(sleep=sleep, wait=delay, retry=retry_if_exception_type(Transient))(attempt)

    def _give_up_if_due(
        self, call: Call, failures: list[Transient], spells: int, since: float
    ) -> None:
        last = failures[-1]
        if call.trial and sum(f.kind == "broken" for f in failures) >= _MOST_TRIAL_FAILURES:
            raise Rejected(str(last), 500, str(last)) from last
        left = self._throttle.time_left(last, since)
        if spells >= _MOST_BILLED_FAILURES:
            reason = f"One request failed {len(failures)} times, and such failures may be billed."
        elif left <= 0:
            reason = f"Gave up after {time.monotonic() - since:.0f} s; --max-wait sets how long."
        elif (last.wait or 0.0) > left:
            reason = f"It asks for a pause of {last.wait:.0f} s, which is past --max-wait."
        else:
            return
        raise ServiceError(f"{last} {reason}") from last

    def _attempt(self, call: Call, key: str, stop: threading.Event, timeouts: int) -> Reply:
        throttle, ledger = self._throttle, self._ledger
        with throttle.slot(stop), ledger.attempt(self._role, key, call.most, remote=True) as bill:
            try:
                if stop.is_set():  # while it waited for room under the caps
                    bill.usage = Usage()
                    raise Stopped
                seconds = throttle.deadline(call.most, timeouts)
                reply = self._backend.send(call, seconds)
            except Failure as failure:
                bill.usage = failure.usage or call.most
                raise
            bill.usage = reply.usage
            self._check_model(reply)
            bill.reply = _pack(reply) if ledger.replays else b""
        return reply

    def _check_model(self, reply: Reply) -> None:
        """Within a run, another model's scores would pass for a gain of the prompt's."""
        facts = self._facts
        if (
            self._ledger.compares
            and self._role == "model"
            and is_other(reply.model, facts.revision)
        ):
            raise ServiceError(
                f"The model behind {facts.name} has changed during this run, from {facts.revision} "
                f"to {reply.model}, so their scores cannot be compared. Bring the first back to "
                "resume, or use a new --out."
            )


def _pack(reply: Reply) -> bytes:
    return json.dumps(
        {**vars(reply), "usage": astuple(reply.usage)}, separators=(",", ":")
    ).encode()


def _unpack(data: bytes) -> Reply:
    stored = json.loads(data)
    return Reply(**{**stored, "usage": Usage(*stored["usage"])})
