"""A saved prompt, put to use."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import read_examples, read_inputs
from bbt.data.read import Rows, read_table
from bbt.errors import InputError
from bbt.prompts.file import Origin, load_prompt
from bbt.prompts.prompt import Prompt
from bbt.scoring.evaluator import Evaluator, Inputs
from bbt.scoring.metrics import find_metric
from bbt.service.discovery import open_backend
from bbt.service.gateway import Gateway
from bbt.service.protocol import Backend

log = logging.getLogger(__name__)

OnRows = Callable[[int, int], None]
_ROWS_AT_ONCE = 256


class Predictor:
    """Safe to share between threads. The model is loaded on first use."""

    def __init__(
        self, prompt: Prompt, origin: Origin, model: str | Backend, **options: str | None
    ) -> None:
        self.prompt, self.origin = prompt, origin
        self._model, self._options = model, options
        self._backend: Backend | None = None
        self._lock = threading.Lock()

    def predict(self, rows: Rows) -> list[dict[str, Any]]:
        """`{"label": ..., "probabilities": {label: p}}` for each row, in order."""
        return list(self.stream(rows))

    async def apredict(self, rows: Rows) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self.predict, rows)

    def stream(self, rows: Rows, on_rows: OnRows | None = None) -> Iterator[dict[str, Any]]:
        """Yield predictions as they are made. `on_rows` hears the rows done and their total."""
        labels = self.prompt.verbalizer.labels
        inputs = read_inputs(read_table(rows), self.prompt.template.columns)
        for logprobs, _ in self._batches(inputs, on_rows):
            for row in logprobs:
                probabilities = dict(zip(labels, np.exp(row).tolist(), strict=True))
                yield {"label": labels[row.argmax()], "probabilities": probabilities}

    def evaluate(
        self,
        rows: Rows,
        *,
        metric: str | None = None,
        label: str | None = None,
        on_rows: OnRows | None = None,
    ) -> dict[str, Any]:
        """Score labelled rows. The metric and the label column default to the run's."""
        name = metric or self.origin.metric
        chosen, table = find_metric(name), read_table(rows)
        if not table.rows:
            raise InputError("The data holds no rows.")
        column = table.find(label or self.origin.label, "Name the answer column with --label.")
        prompt = self.prompt
        examples = read_examples(table, prompt.template.columns, column, prompt.verbalizer.labels)
        parts, cuts = zip(*self._batches(examples.rows, on_rows), strict=True)
        score = chosen.score(np.concatenate(parts), examples.targets)
        return {"metric": name, "score": score, "rows": len(examples), "rows_cut": sum(cuts)}

    def _batches(self, inputs: Inputs, on_rows: OnRows | None) -> Iterator[tuple[Floats, int]]:
        """Label log-probabilities, and how many of the batch's rows were cut."""
        start = cut = 0

        def on_queries(done: int) -> None:
            if on_rows:
                on_rows(start + done, len(inputs))

        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            gateway = Gateway(self._open(), on_queries=on_queries)
            rows = inputs[start : start + _ROWS_AT_ONCE]
            logprobs = Evaluator(gateway).logprobs(self.prompt, rows)
            cut_here = sum(self.prompt.render(r) in gateway.cut for r in rows) if gateway.cut else 0
            cut += cut_here
            yield logprobs, cut_here
        if cut:
            log.warning("%d of %d rows were cut to fit the model's context.", cut, len(inputs))

    def _open(self) -> Backend:
        with self._lock:
            if self._backend is None:
                model, tuned_on = self._model, self.origin.model
                backend = open_backend(model, **self._options) if isinstance(model, str) else model
                if backend.facts.revision != tuned_on.revision:
                    log.warning(
                        "This prompt was tuned on %s at revision %.12s, but runs on %s at %.12s.",
                        tuned_on.name,
                        tuned_on.revision,
                        backend.facts.name,
                        backend.facts.revision,
                    )
                self._backend = backend
            return self._backend


def load(
    run: str | os.PathLike[str],
    *,
    model: str | Backend | None = None,
    device: str | None = None,
    dtype: str | None = None,
) -> Predictor:
    """Open a run folder or its `prompt.json`. `model` defaults to the run's."""
    prompt, origin = load_prompt(Path(run))
    return Predictor(prompt, origin, model or origin.model.name, device=device, dtype=dtype)
