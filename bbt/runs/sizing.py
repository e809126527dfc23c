"""What a stage or a verdict can cost, worked out without sending anything."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from bbt.data.examples import Examples
from bbt.methods.base import Method
from bbt.prompts.prompt import Prompt
from bbt.runs.chains import Chain
from bbt.runs.models import Models
from bbt.runs.task import Task
from bbt.scoring.evaluator import request_for
from bbt.service.budget import Caps, Usage
from bbt.service.gateway import estimate, measure
from bbt.service.remote import PROBE_QUERIES, WRITER_PROBE_QUERIES

# A method that watches its own tokens is sized on a sample.
_SAMPLE_ROWS = 128
# Of a probe's request that carries none of the user's rows.
_SHORT_QUERY = Usage(1, 64, 16)


class Sizer:
    """A chain stands for the longest prompt that its methods can give."""

    def __init__(
        self, task: Task, methods: Mapping[str, Method], models: Models, caps: Caps
    ) -> None:
        self._task, self._methods, self._models, self._caps = task, methods, models, caps
        self._form = cache(self._find_form)
        self._proposing = cache(self._find_proposing)
        self._sizes: dict[tuple[Chain, str], tuple[list[int], int]] = {}

    def call(self, chain: Chain, part: str, rows: int) -> Usage:
        """One prompt on the first rows of a part of the split."""
        tokens, output = self._sizes.get((chain, part), ([], 0))
        if len(tokens) < rows:
            more = self._task.examples.take(getattr(self._task.split, part)[len(tokens) : rows])
            sizes = measure(self._models.model, request_for(self._form(chain), more.rows))
            tokens, output = tokens + sizes.tokens.tolist(), sizes.output_tokens
            self._sizes[chain, part] = tokens, output
        return self._caps.priced("model", Usage(rows, sum(tokens[:rows]), rows * output))

    def stage(self, chain: Chain, queries: int, rows: Mapping[str, int]) -> Usage:
        """Of the chain's last method, given its rows by part."""
        if self._methods[chain[-1]].growth == "repeats":
            rows = {part: min(count, _SAMPLE_ROWS) for part, count in rows.items()}
        calls = (self.call(chain, part, count) for part, count in rows.items() if count)
        dearest = max(calls, key=lambda call: call.tokens / call.queries)
        # Queries that the proposer does not use go to scoring.
        proposing = replace(self._proposing(chain, queries), queries=0)
        return dearest.times(queries / dearest.queries) + proposing

    def probes(self) -> Usage:
        """The most queries of the probes that are due, at about their size."""
        total = Usage()
        for role, backend in self._models.remote.items():
            if backend.facts.findings is not None:
                continue
            each = self._caps.priced(role, _SHORT_QUERY)
            if role == "proposer":
                total += each.times(WRITER_PROBE_QUERIES)
            else:
                each = max(each, self.call((), "train", 1), key=lambda usage: usage.tokens)
                total += each.times(PROBE_QUERIES)
        return total

    def _train(self, method: Method) -> Examples:
        return self._task.examples.take(self._task.split.train[: max(1, method.wanted_rows(0))])

    def _find_form(self, chain: Chain) -> Prompt:
        if not chain:
            return self._task.baseline
        method = self._methods[chain[-1]]
        prompt = method.start(self._form(chain[:-1]), self._models.model)
        return method.largest(prompt, self._train(method))

    def _find_proposing(self, chain: Chain, queries: int) -> Usage:
        method, role = self._methods[chain[-1]], self._models.writer
        if not ((method.needs_proposer or method.uses_proposer) and role):
            return Usage()
        request, count = method.writing(self._form(chain[:-1]), self._train(method), queries)
        return self._caps.priced(role, estimate(self._models.by_role[role], request)).times(count)
