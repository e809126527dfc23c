"""A saved prompt, put to use."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bbt.data.examples import Examples, read_examples, read_inputs, read_solved
from bbt.data.read import Parts, Rows, read_table
from bbt.errors import InputError, ServiceError
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import Origin, load_prompt
from bbt.prompts.similarity import Inputs
from bbt.report.result import Bill, Estimate
from bbt.runs.answering import NOTICES, Answering, OnRows
from bbt.runs.options import Access, read_options
from bbt.runs.predictions import Prediction, predictions
from bbt.runs.sheet import write_predictions
from bbt.runs.threads import in_thread
from bbt.scoring.choice import Named, find_metric, load_metric, metric_name
from bbt.scoring.evaluator import answered
from bbt.scoring.text_examiners import open_examiner
from bbt.service.protocol import Backend

_ROWS_AT_ONCE = 256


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
        self.metric = "judge" if judge else origin.metric
        self._answering = Answering(prompt, origin, model, access, judge)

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
        with self._answering.ledger(rows, self._inputs(parts), None, resume=resume) as ledger:
            for gateway, inputs in self._answering.batches(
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
        # The run's own is only looked up, since a run folder must never make bbt import code.
        named = load_metric(metric) if metric else self.metric
        chosen, examples = find_metric(named, text=self.prompt.writes), self._examples(rows, label)
        judged = examples if named == "judge" else None
        counts, parts, done = Counter[str](), [], 0
        with self._answering.ledger(
            rows, _in_parts(examples.rows), judged, resume=resume
        ) as ledger:
            referee = self._answering.referee(ledger) if judged else None
            batches = self._answering.batches(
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
            **{f"rows_{kind}": counts[kind] for kind in NOTICES},
            "usage": Bill.of(ledger.spent, ledger.caps).model_dump(),
        }

    def dry_run(
        self, rows: Rows, *, metric: Named | None = None, label: str | None = None
    ) -> Estimate:
        """What predicting would cost, or with `metric="judge"` evaluating. It sends no query."""
        judged = self._examples(rows, label) if metric == "judge" and self.prompt.writes else None
        parts = _in_parts(judged.rows) if judged else self._inputs(self._parts(rows))
        (usage, total), facts = self._answering.checked_usage(parts, judged), self._answering.facts
        bill = Bill.of(usage, self._answering.caps(judged))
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


def _in_parts(inputs: Inputs) -> Iterator[Inputs]:
    return (inputs[at : at + _ROWS_AT_ONCE] for at in range(0, len(inputs), _ROWS_AT_ONCE))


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
