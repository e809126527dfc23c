"""A saved prompt, put to use."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from bbt.data.examples import Examples, read_examples, read_inputs, read_solved
from bbt.data.read import Rows, read_table
from bbt.errors import InputError, ServiceError
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import Origin, load_prompt
from bbt.prompts.similarity import Inputs
from bbt.runs.models import Models, check_answers
from bbt.runs.options import Access, read_options
from bbt.runs.predictions import Prediction, predictions
from bbt.runs.reopen import SavedModel
from bbt.runs.result import Bill, Estimate
from bbt.scoring.choice import Named, find_metric, load_metric, metric_name
from bbt.scoring.evaluator import answered
from bbt.scoring.referee import Referee, longest_reply, marking_sample, marking_usage
from bbt.scoring.requests import requests_for
from bbt.scoring.text_examiners import open_examiner
from bbt.service.budget import Caps, Usage
from bbt.service.gateway import Gateway, measure, open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend, Request
from bbt.service.remote import PROBE_QUERIES, SAMPLE_ROWS

log = logging.getLogger(__name__)

OnRows = Callable[[int, int], None]
_ROWS_AT_ONCE = 256
_NOTICES = {
    "cut": "%d of %d rows were cut to fit the model's context.",
    "refused": "The service refused %d of %d rows.",
    "unread": "For %d of %d rows, the reply showed no whole answer. A label is then a guess.",
}


class Predictor:
    """Safe to share between threads. The model is opened on first use. Caps hold for each call."""

    def __init__(
        self,
        prompt: Answerer,
        origin: Origin,
        model: str | Backend | None,
        access: Access,
        judge: str | Backend | None = None,
    ) -> None:
        self.prompt, self.origin = prompt, origin
        self._access, self._throttle = access, access.throttle()
        self._model = SavedModel("model", origin.model, model, access)
        self._judge = SavedModel("judge", origin.judge, judge, access.of_judge())
        self.metric = "judge" if judge else origin.metric
        self._caps: dict[bool, Caps] = {}

    def predict(self, rows: Rows) -> list[Prediction]:
        """`{"label": ..., "probabilities": {label: p}}` or `{"output": ...}` for each row."""
        return list(self.stream(rows))

    async def apredict(self, rows: Rows) -> list[Prediction]:
        return await asyncio.to_thread(self.predict, rows)

    def stream(self, rows: Rows, on_rows: OnRows | None = None) -> Iterator[Prediction]:
        """Yield predictions as they are made. `on_rows` hears the rows done and their total."""
        if not (inputs := self._inputs(rows)):
            return
        counts = Counter[str]()
        for gateway, part in self._batches(inputs, self._ledger(inputs), counts, on_rows):
            lines = predictions(gateway, self.prompt, inputs[part.start : part.stop])
            problems = [line["problem"] for line in lines if "problem" in line]
            counts.update("refused" if problem == "refused" else "unread" for problem in problems)
            yield from lines

    def evaluate(
        self,
        rows: Rows,
        *,
        metric: Named | None = None,
        label: str | None = None,
        on_rows: OnRows | None = None,
    ) -> dict[str, Any]:
        """Score rows whose answers are known. The metric and their column default to the run's."""
        # The run's own is only looked up, since a run folder must never make bbt import code.
        named = load_metric(metric) if metric else self.metric
        chosen, examples = find_metric(named, text=self._writes), self._examples(rows, label)
        judged = examples if named == "judge" else None
        ledger, counts, parts = self._ledger(examples.rows, judged), Counter[str](), []
        referee = self._referee(ledger) if judged else None
        for gateway, part in self._batches(examples.rows, ledger, counts, on_rows):
            examiner, some = open_examiner(gateway, chosen, referee), examples.take(part)
            parts += examiner.results([(self.prompt, some)])
            counts["refused"] += len(some) - len(answered(parts[-1]))
            counts["unread"] += int(examiner.unread(self.prompt, some).sum())
        if not (kept := answered(results := np.concatenate(parts))):
            raise ServiceError("The service refused every row, so there is no score.")
        return {
            "metric": metric_name(named),
            "score": chosen.score(results[kept], examples.targets[kept]),
            "rows": len(kept),
            **{f"rows_{kind}": counts[kind] for kind in _NOTICES},
            "usage": Bill.of(ledger.spent, ledger.caps).model_dump(),
        }

    def dry_run(
        self, rows: Rows, *, metric: Named | None = None, label: str | None = None
    ) -> Estimate:
        """What predicting would cost, or with `metric="judge"` evaluating. It sends no query."""
        judged = self._examples(rows, label) if metric == "judge" and self._writes else None
        inputs, facts = judged.rows if judged else self._inputs(rows), self._model.backend.facts
        usage = Bill.of(self._checked_usage(inputs, judged), self._priced(judged))
        return Estimate(model=facts.name, endpoint=facts.endpoint, rows=len(inputs), usage=usage)

    @property
    def _writes(self) -> bool:
        return self.prompt.members[0].writes

    def _inputs(self, rows: Rows) -> Inputs:
        return read_inputs(read_table(rows), self.prompt.columns)

    def _examples(self, rows: Rows, label: str | None) -> Examples:
        if not (table := read_table(rows)).rows:
            raise InputError("The data holds no rows.")
        column = table.find(label or self.origin.label, "Name the answer column with --label.")
        if self._writes:
            return read_solved(table, self.prompt.columns, column)
        return read_examples(table, self.prompt.columns, column, self.prompt.verbalizer.labels)

    def _priced(self, judged: Examples | None) -> Caps:
        if (key := bool(judged)) not in self._caps:
            models = Models(self._model.backend, judge=self._judge.backend if judged else None)
            self._caps[key] = self._access.caps(models.priced(self._access))
        return self._caps[key]

    def _ledger(self, inputs: Inputs, judged: Examples | None = None) -> Ledger:
        caps = self._priced(judged)
        if (caps.max_queries, caps.max_tokens, caps.max_cost) != (None, None, None):
            self._checked_usage(inputs, judged)
        return Ledger(caps)

    def _checked_usage(self, inputs: Inputs, judged: Examples | None) -> Usage:
        """Half a file's answers are of little use, so a cap that is too low is refused at once."""
        backend, caps, usage, last = self._model.backend, self._priced(judged), Usage(), Usage()
        for member, start in product(self.prompt.members, range(0, len(inputs), _ROWS_AT_ONCE)):
            for request in requests_for(
                member, inputs[start : start + _ROWS_AT_ONCE], backend.facts
            ):
                sizes = measure(backend, request)
                usage, last = usage + sizes.usage(), max(last, sizes.reserved, key=_tokens)
        # The last request must still find room for the most that it can cost.
        usage = caps.priced("model", _probed(usage, self._model) + replace(last, queries=0))
        if judged:
            reply = longest_reply(self.prompt.members[0])
            replies = [(*pair, reply) for pair in zip(inputs, judged.solutions, strict=True)]
            marking = marking_usage(self._judge.backend, self.origin.rubric, replies)
            usage += caps.priced("judge", _probed(marking, self._judge))
        if needed := caps.needed(usage):
            raise InputError(f"These {len(inputs):,} rows need {needed}. Nothing was sent.")
        return usage

    def _referee(self, ledger: Ledger) -> Referee:
        rubric = self.origin.rubric
        backend = self._judge.ready(lambda: marking_sample(rubric), ledger, self._throttle)
        return Referee(open_gateway(backend, ledger, role="judge", throttle=self._throttle), rubric)

    def _batches(
        self, inputs: Inputs, ledger: Ledger, counts: Counter[str], on_rows: OnRows | None
    ) -> Iterator[tuple[Gateway, range]]:
        """A gateway for each part of the rows. `counts` has the rows of each kind in `_NOTICES`."""
        first = self.prompt.members[0]

        def sample() -> Request:
            return requests_for(first.direct(), inputs[:SAMPLE_ROWS], self._model.backend.facts)[0]

        backend = self._model.ready(sample, ledger, self._throttle)
        check_answers(backend.facts, self.prompt)
        each = sum(member.queries for member in self.prompt.members)
        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            part, before = range(len(inputs))[start : start + _ROWS_AT_ONCE], ledger.asked.queries

            def on_queries(done: int, part: range = part, before: int = before) -> None:
                if on_rows:
                    on_rows(min(part.start + (done - before) // each, part.stop), len(inputs))

            gateway = open_gateway(backend, ledger, throttle=self._throttle, on_queries=on_queries)
            yield gateway, part
            if gateway.cut:
                texts = first.render(inputs[part.start : part.stop])
                counts["cut"] += sum(text.row in gateway.cut for text in texts)
            self._model.compare(gateway.served)
        for kind, notice in _NOTICES.items():
            if counts[kind]:
                log.warning(notice, counts[kind], len(inputs))


def _tokens(usage: Usage) -> int:
    return usage.tokens


def _probed(usage: Usage, model: SavedModel) -> Usage:
    due = usage.queries and model.is_unprobed
    return usage.times(1 + PROBE_QUERIES / usage.queries) if due else usage


def load(
    run: str | os.PathLike[str],
    *,
    model: str | Backend | None = None,
    judge: str | Backend | None = None,
    **options: Any,
) -> Predictor:
    """Open a run folder or its `prompt.json`. `model` and `judge` default to the run's.

    `options` are those of `bbt predict`, with underscores.
    """
    access = read_options(Access, options)
    return Predictor(*load_prompt(Path(run)), model, access, judge)
