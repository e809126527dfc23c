"""A saved prompt, put to use."""

import asyncio
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import read_examples, read_inputs
from bbt.data.read import Rows, read_table
from bbt.errors import InputError, ServiceError
from bbt.prompts.ensemble import Answerer
from bbt.prompts.file import Origin, load_prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.verbalizer import unread
from bbt.runs.models import Models
from bbt.runs.options import Access, read_options
from bbt.runs.reopen import reopen
from bbt.runs.result import Bill, Estimate
from bbt.scoring.evaluator import Evaluator, answered, request_for
from bbt.scoring.metrics import find_metric
from bbt.service.budget import Caps, Usage
from bbt.service.gateway import check_top, measure, open_gateway
from bbt.service.ledger import Ledger
from bbt.service.protocol import Backend
from bbt.service.remote import PROBE_QUERIES, SAMPLE_ROWS, is_other

log = logging.getLogger(__name__)

OnRows = Callable[[int, int], None]
_ROWS_AT_ONCE = 256
_NOTICES = {
    "cut": "%d of %d rows were cut to fit the model's context.",
    "refused": "The service refused %d of %d rows.",
    "unread": "For %d of %d rows, the reply showed no label, so the label is a guess.",
}


class Predictor:
    """Safe to share between threads. The model is opened on first use. Caps hold for each call."""

    def __init__(
        self, prompt: Answerer, origin: Origin, model: str | Backend | None, access: Access
    ) -> None:
        self.prompt, self.origin = prompt, origin
        self._model, self._access, self._throttle = model, access, access.throttle()
        self._lock = threading.RLock()
        self._backend: Backend | None = None
        self._connected = False
        self._said: set[str] = set()

    def predict(self, rows: Rows) -> list[dict[str, Any]]:
        """`{"label": ..., "probabilities": {label: p}}` for each row, in order."""
        return list(self.stream(rows))

    async def apredict(self, rows: Rows) -> list[dict[str, Any]]:
        return await asyncio.to_thread(self.predict, rows)

    def stream(self, rows: Rows, on_rows: OnRows | None = None) -> Iterator[dict[str, Any]]:
        """Yield predictions as they are made. `on_rows` hears the rows done and their total."""
        verbalizer, inputs = self.prompt.verbalizer, self._inputs(rows)
        if not inputs:
            return
        for scores in self._batches(inputs, self._ledger(inputs), Counter(), on_rows):
            for row, guessed in zip(verbalizer.read(scores), unread(scores), strict=True):
                if np.isnan(row[0]):
                    yield {"label": None, "probabilities": {}, "problem": "refused"}
                    continue
                probabilities = dict(zip(verbalizer.labels, np.exp(row).tolist(), strict=True))
                label = verbalizer.labels[verbalizer.tilted(row).argmax()]
                line = {"label": label, "probabilities": probabilities}
                yield line | {"problem": "unread"} if guessed else line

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
        verbalizer = self.prompt.verbalizer
        examples = read_examples(table, self.prompt.columns, column, verbalizer.labels)
        ledger, counts = self._ledger(examples.rows), Counter[str]()
        scores = np.concatenate(list(self._batches(examples.rows, ledger, counts, on_rows)))
        if not (kept := answered(scores)):
            raise ServiceError("The service refused every row, so there is no score.")
        logprobs = verbalizer.read(scores[kept])
        logprobs = verbalizer.tilted(logprobs) if chosen.of_labels else logprobs
        return {
            "metric": name,
            "score": chosen.score(logprobs, examples.targets[kept]),
            "rows": len(kept),
            **{f"rows_{kind}": counts[kind] for kind in _NOTICES},
            "usage": Bill.of(ledger.spent, ledger.caps).model_dump(),
        }

    def dry_run(self, rows: Rows) -> Estimate:
        """What predicting or evaluating these rows would cost. It sends no query."""
        inputs, facts = self._inputs(rows), self._open().facts
        usage = Bill.of(self._checked_usage(inputs), self._caps)
        return Estimate(model=facts.name, endpoint=facts.endpoint, rows=len(inputs), usage=usage)

    def _inputs(self, rows: Rows) -> Inputs:
        return read_inputs(read_table(rows), self.prompt.columns)

    @cached_property
    def _caps(self) -> Caps:
        return self._access.caps(Models(self._open()).priced(self._access))

    def _ledger(self, inputs: Inputs) -> Ledger:
        caps = self._caps
        if (caps.max_queries, caps.max_tokens, caps.max_cost) != (None, None, None):
            self._checked_usage(inputs)
        return Ledger(caps)

    def _checked_usage(self, inputs: Inputs) -> Usage:
        """Half a file's labels are of little use, so a cap that is too low is refused at once."""
        backend, caps, usage, last = self._open(), self._caps, Usage(), Usage()
        for member, start in product(self.prompt.members, range(0, len(inputs), _ROWS_AT_ONCE)):
            sizes = measure(backend, request_for(member, inputs[start : start + _ROWS_AT_ONCE]))
            usage, last = usage + sizes.usage(), max(last, sizes.reserved, key=lambda u: u.tokens)
        if inputs and _is_unprobed(backend):
            usage = usage.times(1 + PROBE_QUERIES / usage.queries)
        # The last request must still find room for the most that it can cost.
        usage = caps.priced("model", usage + replace(last, queries=0))
        if needed := caps.needed(usage):
            raise InputError(f"These {len(inputs):,} rows need {needed}. Nothing was sent.")
        return usage

    def _batches(
        self, inputs: Inputs, ledger: Ledger, counts: Counter[str], on_rows: OnRows | None
    ) -> Iterator[Floats]:
        """Uncalibrated scores. `counts` gathers the rows of each kind in `_NOTICES`."""
        backend = self._ready(inputs, ledger)
        probed = ledger.asked.queries

        def on_queries(done: int) -> None:
            if on_rows:
                on_rows(min((done - probed) // len(self.prompt.members), len(inputs)), len(inputs))

        for start in range(0, len(inputs), _ROWS_AT_ONCE):
            gateway = open_gateway(backend, ledger, throttle=self._throttle, on_queries=on_queries)
            rows = inputs[start : start + _ROWS_AT_ONCE]
            scores = Evaluator(gateway).scores(self.prompt, rows)
            if gateway.cut:
                texts = self.prompt.members[0].render(rows)
                counts["cut"] += sum(text.row in gateway.cut for text in texts)
            counts["refused"] += len(rows) - len(answered(scores))
            counts["unread"] += int(unread(scores).sum())
            self._compare_served(gateway.served)
            yield scores
        for kind, notice in _NOTICES.items():
            if counts[kind]:
                log.warning(notice, counts[kind], len(inputs))

    def _open(self) -> Backend:
        with self._lock:
            if self._backend is None:
                self._backend = reopen(self.origin.model, self._model, self._access)
                now, then = self._backend.facts, self.origin.model
                # The same name at another address is checked by what it says that it is.
                if now.revision != then.revision and not (now.endpoint and now.name == then.name):
                    self._say(
                        f"This prompt was tuned on {then.name} at revision {then.revision:.12}, "
                        f"but runs on {now.name} at {now.endpoint or now.revision[:12]}."
                    )
            return self._backend

    def _ready(self, inputs: Inputs, ledger: Ledger) -> Backend:
        with self._lock:
            backend = self._open()
            if not self._connected:
                models = Models(backend)
                models.connect()
                if _is_unprobed(backend):
                    sample = request_for(self.prompt.members[0], inputs[:SAMPLE_ROWS])
                    backend = self._backend = models.probed(sample, ledger, self._throttle).model
                tops = (request_for(member, ()).top for member in self.prompt.members)
                check_top(backend.facts, max(tops))
                self._connected = True
            return backend

    def _compare_served(self, served: set[tuple[str, str]]) -> None:
        then = self.origin.model
        for model, fingerprint in served if served and self._open().facts.name == then.name else ():
            if is_other(model, then.revision):
                self._say(
                    f"The model behind {then.name} has changed since the run, from "
                    f"{then.revision} to {model}. Evaluate the prompt again before you rely on it."
                )
            elif fingerprint and then.fingerprints and fingerprint not in then.fingerprints:
                self._say(
                    f"The model behind {then.name} may have changed since the run: the service "
                    "reports a fingerprint that the run never saw."
                )

    def _say(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.warning("%s", notice)


def _is_unprobed(backend: Backend) -> bool:
    return bool(Models(backend).remote) and backend.facts.findings is None


def load(
    run: str | os.PathLike[str], *, model: str | Backend | None = None, **options: Any
) -> Predictor:
    """Open a run folder or its `prompt.json`. `model` defaults to the run's.

    `options` are those of `bbt predict`, with underscores.
    """
    access = read_options(Access, options)
    return Predictor(*load_prompt(Path(run)), model, access)
