"""A saved prompt, put to use."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bbt.data.examples import Examples, read_examples, read_inputs, read_solved
from bbt.data.read import Parts, Rows, read_table
from bbt.errors import InputError, ServiceError
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import Origin, load_prompt, prompt_digest
from bbt.prompts.similarity import Inputs
from bbt.report.result import Bill, Estimate
from bbt.runs.models import Models, check_answers
from bbt.runs.options import Access, read_options
from bbt.runs.pending import pending_journal
from bbt.runs.predictions import Prediction, predictions
from bbt.runs.reopen import SavedModel
from bbt.runs.sheet import write_predictions
from bbt.runs.threads import in_thread
from bbt.scoring.choice import Named, find_metric, load_metric, metric_name
from bbt.scoring.evaluator import answered
from bbt.scoring.referee import Referee, longest_reply, marking_sample, marking_usage
from bbt.scoring.requests import all_requests, count_noted, requests_for
from bbt.service.budget import Caps, Usage
from bbt.service.gateway import Gateway, measure, open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend, Request
from bbt.service.remote import PROBE_QUERIES, SAMPLE_ROWS
from bbt.storage import digest

log = logging.getLogger(__name__)

OnRows = Callable[[int, int], None]
_ROWS_AT_ONCE = 256
_NOTICES = {
    "cut": "%d of %d rows were cut to fit the model's context.",
    "refused": "The service refused %d of %d rows.",
    "unread": "For %d of %d rows, the reply showed no whole answer. Their lines have a `problem`.",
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
        self._checked: Backend | None = None
        self._caps: dict[bool, Caps] = {}

    def predict(self, rows: Rows) -> list[Prediction]:
        """`{"label": ..., "probabilities": {label: p}}` or `{"output": ...}` for each row."""
        return list(self.stream(rows))

    async def apredict(self, rows: Rows) -> list[Prediction]:
        return await in_thread(lambda check: list(self.stream(rows, check)))

    def stream(
        self, rows: Rows, on_rows: OnRows | None = None, *, resume: bool = False
    ) -> Iterator[Prediction]:
        """Yield predictions as they are made. `on_rows` hears the rows done and their total.

        With `resume`, a file's replies are kept until its last row, so a repeat buys none again.
        """
        parts, counts = self._parts(rows), Counter[str]()
        # A bad row is found before anything is spent.
        if not (total := sum(map(len, self._inputs(parts)))):
            return
        with self._ledger(rows, self._inputs(parts), None, resume=resume) as ledger:
            for gateway, inputs in self._batches(
                self._inputs(parts), total, ledger, counts, on_rows
            ):
                lines = predictions(gateway, self.prompt, inputs)
                problems = [line["problem"] for line in lines if "problem" in line]
                counts.update("refused" if one == "refused" else "unread" for one in problems)
                yield from lines

    def predict_file(
        self, rows: Rows, out: str | os.PathLike[str], on_rows: OnRows | None = None
    ) -> None:
        """Write a new `.csv` or `.tsv` that keeps the rows' columns, or a `.jsonl`. It resumes."""
        rows = rows if isinstance(rows, str | os.PathLike) else read_table(rows).rows
        added = ["prediction", *["probability"] * (not self.prompt.writes)]
        added += [*["reasoning"] * bool(self.prompt.members[0].reasoning), "problem"]
        write_predictions(
            Path(out), self._parts(rows), self.stream(rows, on_rows, resume=True), added
        )

    async def aevaluate(self, rows: Rows, **options: Any) -> dict[str, Any]:
        return await in_thread(lambda check: self.evaluate(rows, on_rows=check, **options))

    def evaluate(
        self,
        rows: Rows,
        *,
        metric: Named | None = None,
        label: str | None = None,
        on_rows: OnRows | None = None,
        resume: bool = False,
    ) -> dict[str, Any]:
        """Score rows whose answers are known. The metric and their column default to the run's."""
        # It brings SciPy, which would double the start-up time of a prediction.
        from bbt.scoring.text_examiners import open_examiner

        # The run's own is only looked up, since a run folder must never make bbt import code.
        named = load_metric(metric) if metric else self.metric
        chosen, examples = find_metric(named, text=self.prompt.writes), self._examples(rows, label)
        judged = examples if named == "judge" else None
        counts, parts, done = Counter[str](), [], 0
        with self._ledger(rows, _in_parts(examples.rows), judged, resume=resume) as ledger:
            referee = self._referee(ledger) if judged else None
            batches = self._batches(
                _in_parts(examples.rows), len(examples), ledger, counts, on_rows
            )
            for gateway, inputs in batches:
                some = examples.take(range(done, done := done + len(inputs)))
                examiner = open_examiner(gateway, chosen, referee)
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
        judged = self._examples(rows, label) if metric == "judge" and self.prompt.writes else None
        parts = _in_parts(judged.rows) if judged else self._inputs(self._parts(rows))
        (usage, total), facts = self._checked_usage(parts, judged), self._model.backend.facts
        bill = Bill.of(usage, self._priced(judged))
        return Estimate(model=facts.name, endpoint=facts.endpoint, rows=total, usage=bill)

    def _parts(self, rows: Rows) -> Parts:
        return Parts(rows, self.prompt.columns, _ROWS_AT_ONCE)

    def _inputs(self, parts: Parts) -> Iterator[Inputs]:
        return (read_inputs(table, self.prompt.columns) for table in parts)

    def _examples(self, rows: Rows, label: str | None) -> Examples:
        label = label or self.origin.label
        if not (table := read_table(rows, [label])).rows:
            raise InputError("The data holds no rows.")
        column = table.find(label, "Name the answer column with --label.")
        if self.prompt.writes:
            return read_solved(table, self.prompt.columns, column)
        return read_examples(table, self.prompt.columns, column, self.prompt.verbalizer.labels)

    def _priced(self, judged: Examples | None) -> Caps:
        if (key := bool(judged)) not in self._caps:
            models = Models(self._model.backend, judge=self._judge.backend if judged else None)
            self._caps[key] = self._access.caps(models.priced(self._access))
        return self._caps[key]

    @contextmanager
    def _ledger(
        self, rows: Rows, parts: Iterable[Inputs], judged: Examples | None, *, resume: bool
    ) -> Iterator[Ledger]:
        caps, name = self._priced(judged), ""
        if (caps.max_queries, caps.max_tokens, caps.max_cost) != (None, None, None):
            self._checked_usage(parts, judged)
        if resume and isinstance(rows, str | os.PathLike):
            file, facts = Path(rows).resolve(), self._model.backend.facts
            asked = prompt_digest(self.prompt, self.origin), facts.name, facts.endpoint
            name = digest(str(file), asked)
        with pending_journal(name) if name else nullcontext() as journal:
            yield Ledger(caps, journal)

    def _checked_usage(self, parts: Iterable[Inputs], judged: Examples | None) -> tuple[Usage, int]:
        """Also counts the rows. Half a file's answers are of little use, so a low cap refuses."""
        backend, caps, usage, last = self._model.backend, self._priced(judged), Usage(), Usage()
        total = 0
        for inputs in parts:
            total += len(inputs)
            for request in all_requests(self.prompt, inputs, backend.facts):
                sizes = measure(backend, request)
                usage, last = usage + sizes.usage(), max(last, sizes.reserved, key=_tokens)
        # The last request must still find room for the most that it can cost.
        usage = caps.priced("model", _probed(usage, self._model) + replace(last, queries=0))
        if judged:
            reply = longest_reply(self.prompt)
            replies = [(*pair, reply) for pair in zip(judged.rows, judged.solutions, strict=True)]
            marking = marking_usage(self._judge.backend, self.origin.rubric, replies)
            usage += caps.priced("judge", _probed(marking, self._judge))
        if needed := caps.needed(usage):
            raise InputError(f"These {total:,} rows need {needed}. Nothing was sent.")
        return usage, total

    def _referee(self, ledger: Ledger) -> Referee:
        rubric = self.origin.rubric
        backend = self._judge.ready(lambda: marking_sample(rubric), ledger, self._throttle)
        return Referee(open_gateway(backend, ledger, role="judge", throttle=self._throttle), rubric)

    def _batches(
        self,
        parts: Iterable[Inputs],
        total: int,
        ledger: Ledger,
        counts: Counter[str],
        on_rows: OnRows | None,
    ) -> Iterator[tuple[Gateway, Inputs]]:
        """A gateway for each part of the rows. `counts` has the rows of each kind in `_NOTICES`."""
        done = before = size = 0
        served: set[str] = set()

        def on_queries(asked: int) -> None:
            if on_rows:
                on_rows(done + min((asked - before) // self.prompt.queries, size), total)

        for inputs in parts:
            backend = self._ready(inputs, ledger)
            before, size = ledger.asked.queries, len(inputs)
            gateway = open_gateway(backend, ledger, throttle=self._throttle, on_queries=on_queries)
            yield gateway, inputs
            done += size
            counts["cut"] += count_noted([self.prompt], inputs, gateway.cut)
            self._model.compare(gateway.served)
            served.update(model for model, _ in gateway.served)
        if len(served) > 1:
            log.warning("These answers come from several models: %s.", ", ".join(sorted(served)))
        for kind, notice in _NOTICES.items():
            if counts[kind]:
                log.warning(notice, counts[kind], total)

    def _ready(self, inputs: Inputs, ledger: Ledger) -> Backend:
        def sample() -> Request:
            member, asked = self.prompt.jobs(inputs[:SAMPLE_ROWS])[0]
            asked = asked[:SAMPLE_ROWS] or [dict.fromkeys(member.columns, "a")]
            return requests_for(member.direct(), asked, self._model.backend.facts)[0]

        if self._checked is None:
            backend = self._model.ready(sample, ledger, self._throttle)
            check_answers(backend.facts, self.prompt)
            self._checked = backend
        return self._checked


def _in_parts(inputs: Inputs) -> Iterator[Inputs]:
    return (inputs[at : at + _ROWS_AT_ONCE] for at in range(0, len(inputs), _ROWS_AT_ONCE))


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
