"""What `predict` and `evaluate` share: a saved prompt's models, caps and journal."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from bbt.data.examples import Examples
from bbt.data.read import Rows
from bbt.errors import InputError
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import Origin, prompt_digest
from bbt.prompts.similarity import Inputs
from bbt.runs.models import Models, check_answers
from bbt.runs.options import Access
from bbt.runs.pending import pending_journal
from bbt.runs.reopen import SavedModel
from bbt.scoring.referee import Referee, longest_answers, marking_sample, marking_usage
from bbt.scoring.requests import all_requests, count_noted, requests_for
from bbt.service.budget import Caps, Usage
from bbt.service.gateway import Gateway, measure, open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend, Facts, Request
from bbt.service.remote import PROBE_QUERIES, SAMPLE_ROWS
from bbt.storage import digest

log = logging.getLogger(__name__)

OnRows = Callable[[int, int], None]
NOTICES = {
    "cut": "%d of %d rows were cut to fit the model's context.",
    "refused": "The service refused %d of %d rows.",
    "unread": "For %d of %d rows, the reply showed no whole answer. Their lines have a `problem`.",
}


class Answering:
    """Safe to share between threads. `judged` are the rows that a judge will mark, if any."""

    def __init__(
        self,
        prompt: Answerer,
        origin: Origin,
        model: str | Backend | None,
        access: Access,
        judge: str | Backend | None,
    ) -> None:
        self._prompt, self._origin = prompt, origin
        self._access, self._throttle = access, access.throttle()
        self._model = SavedModel("model", origin.model, model, access)
        self._judge = SavedModel("judge", origin.judge, judge, access.of_judge())
        self._caps: dict[bool, Caps] = {}

    @property
    def facts(self) -> Facts:
        return self._model.backend.facts

    def caps(self, judged: Examples | None) -> Caps:
        if (key := bool(judged)) not in self._caps:
            models = Models(self._model.backend, judge=self._judge.backend if judged else None)
            self._caps[key] = self._access.caps(models.priced(self._access))
        return self._caps[key]

    @contextmanager
    def ledger(
        self, rows: Rows, parts: Iterable[Inputs], judged: Examples | None, *, resume: bool
    ) -> Iterator[Ledger]:
        caps, name = self.caps(judged), ""
        if (caps.max_queries, caps.max_tokens, caps.max_cost) != (None, None, None):
            self.checked_usage(parts, judged)
        if resume and isinstance(rows, str | os.PathLike):
            file, facts = Path(rows).resolve(), self._model.backend.facts
            asked = prompt_digest(self._prompt, self._origin), facts.name, facts.endpoint
            name = digest(str(file), asked)
        with pending_journal(name) if name else nullcontext() as journal:
            yield Ledger(caps, journal)

    def checked_usage(self, parts: Iterable[Inputs], judged: Examples | None) -> tuple[Usage, int]:
        """Also counts the rows. Half a file's answers are of little use, so a low cap refuses."""
        backend, caps, usage, last = self._model.backend, self.caps(judged), Usage(), Usage()
        total = 0
        for inputs in parts:
            total += len(inputs)
            for request in all_requests(self._prompt, inputs, backend.facts):
                sizes = measure(backend, request)
                usage, last = usage + sizes.usage(), max(last, sizes.reserved, key=_tokens)
        # The last request must still find room for the most that it can cost.
        usage = caps.priced("model", _probed(usage, self._model) + replace(last, queries=0))
        if judged:
            replies = longest_answers(self._prompt, judged)
            marking = marking_usage(self._judge.backend, self._origin.rubric, replies)
            usage += caps.priced("judge", _probed(marking, self._judge))
        if needed := caps.needed(usage):
            raise InputError(f"These {total:,} rows need {needed}. Nothing was sent.")
        return usage, total

    def referee(self, ledger: Ledger) -> Referee:
        rubric = self._origin.rubric
        backend = self._judge.ready(lambda: marking_sample(rubric), ledger, self._throttle)
        return Referee(open_gateway(backend, ledger, role="judge", throttle=self._throttle), rubric)

    def batches(
        self,
        parts: Iterable[Inputs],
        total: int,
        ledger: Ledger,
        counts: Counter[str],
        on_rows: OnRows | None,
    ) -> Iterator[tuple[Gateway, Inputs]]:
        """A gateway for each part of the rows. `counts` has the rows of each kind in `NOTICES`."""
        done = before = size = 0
        served: set[str] = set()

        def on_queries(asked: int) -> None:
            if on_rows:
                on_rows(done + min((asked - before) // self._prompt.queries, size), total)

        for inputs in parts:
            backend = self._ready(inputs, ledger)
            before, size = ledger.asked.queries, len(inputs)
            gateway = open_gateway(backend, ledger, throttle=self._throttle, on_queries=on_queries)
            yield gateway, inputs
            done += size
            counts["cut"] += count_noted([self._prompt], inputs, gateway.cut)
            self._model.compare(gateway.served)
            served.update(model for model, _ in gateway.served)
        if len(served) > 1:
            log.warning("These answers come from several models: %s.", ", ".join(sorted(served)))
        for kind, notice in NOTICES.items():
            if counts[kind]:
                log.warning(notice, counts[kind], total)

    def _ready(self, inputs: Inputs, ledger: Ledger) -> Backend:
        def sample() -> Request:
            member, asked = self._prompt.jobs(inputs[:SAMPLE_ROWS])[0]
            asked = asked[:SAMPLE_ROWS] or [dict.fromkeys(member.columns, "a")]
            return requests_for(member.direct(), asked, self._model.backend.facts)[0]

        backend = self._model.ready(sample, ledger, self._throttle)
        check_answers(backend.facts, self._prompt)
        return backend


def _tokens(usage: Usage) -> int:
    return usage.tokens


def _probed(usage: Usage, model: SavedModel) -> Usage:
    due = usage.queries and model.is_unprobed
    return usage.times(1 + PROBE_QUERIES / usage.queries) if due else usage
