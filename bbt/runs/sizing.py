"""What a stage or a verdict can cost, worked out without sending anything."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from bbt.data.examples import Examples
from bbt.methods.base import Method
from bbt.methods.instructing import TRIES
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.report.result import Stage
from bbt.runs.chains import Chain, uses_likelihood
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.runs.task import Task
from bbt.scoring.referee import longest_answers, marking_usage
from bbt.scoring.requests import likelihood, requests_for, usage_of
from bbt.service.budget import Caps, Usage
from bbt.service.gateway import estimate, measure
from bbt.service.remote import PROBE_QUERIES, WRITER_PROBE_QUERIES

# A method that watches its own tokens is sized on a sample.
_SAMPLE_ROWS, _USUAL_ROWS = 128, 32
# Of a probe's request that carries none of the user's rows.
_SHORT_QUERY = Usage(1, 64, 16)


class Sizer:
    """A chain stands for the longest prompt that its methods can give.

    A `rough` one is right about queries alone, and takes the first row's tokens for every row's.
    """

    def __init__(
        self,
        task: Task,
        options: Options,
        models: Models,
        caps: Caps,
        *,
        rough: bool = False,
    ) -> None:
        self._task, self._models, self._caps = task, models, caps
        self._methods, self._rough = task.methods, rough
        self._options, self._marking = options, cache(self._find_marking)
        self._form = cache(self._find_form)
        self._proposing = cache(self._find_proposing)
        self._sizes: dict[tuple[Chain, str], tuple[list[int], Usage]] = {}

    def call(self, chain: Chain, part: str, rows: int) -> Usage:
        """One prompt on the first rows of a part of the split."""
        if self._rough and rows > 1:
            return self.call(chain, part, 1).times(rows)
        tokens, each = self._sizes.get((chain, part), ([], Usage()))
        if len(tokens) < rows:
            more = self._task.examples.take(getattr(self._task.split, part)[len(tokens) : rows])
            added, each = self._measure(self._form(chain), more, searched=part != "holdout")
            self._sizes[chain, part] = (tokens := tokens + added), each
        usage = replace(each.times(rows), input_tokens=sum(tokens[:rows]))
        return self._caps.priced("model", usage)

    def verdict(self, chain: Chain, rows: int) -> Usage:
        """Of the chain's winner on the held-out rows."""
        call = self.call(chain, "holdout", rows)
        width = max((self._methods[name].queries_a_row for name in chain), default=1)
        return call.times(rows * width / max(1, call.queries)) + self._marking().times(rows)

    def stage(self, chain: Chain, stage: Stage) -> Usage:
        """The allowance of the chain's last stage. A method that repeats keeps within any."""
        rows = {"train": stage.train_rows, "selection": stage.selection_rows}
        if self._methods[stage.method].growth != "repeats":
            return self.longest(chain, stage.queries, rows)
        rows = {part: min(count, _SAMPLE_ROWS) for part, count in rows.items()}
        most = self.longest(chain, stage.queries, rows)
        if stage.room == 1:
            return most
        # Which earlier stages will make the prompt longer is not known yet. A reading will stay.
        read = chain[:1] if chain[0] == "verbalizer" else ()
        count = min(_USUAL_ROWS, len(self._task.split.train))
        both = self.call(read, "train", count) + self.call((*read, chain[-1]), "train", count)
        usual = self._usual(stage.method, both, stage.queries)
        return replace(usual.times(1 - stage.room) + most.times(stage.room), queries=stage.queries)

    def longest(self, chain: Chain, queries: int, rows: Mapping[str, int]) -> Usage:
        """Of the chain's last method, if every query had the longest prompt."""
        calls = (self.call(chain, part, count) for part, count in rows.items() if count)
        dearest = max(calls, key=lambda call: call.tokens / call.queries)
        return self._with_others(dearest, self._proposing(chain, queries), queries)

    def affordable(self, stage: Stage, start: Prompt, allowance: Usage) -> int:
        """The queries that a stage's tokens and dollars pay for, once its start is known."""
        method = self._methods[stage.method]
        if method.growth != "repeats" or stage.room == 1:
            return stage.queries
        rows, both = self._task.examples.take(self._task.split.train[:_USUAL_ROWS]), Usage()
        for form in (start, method.largest(start, self._train(method))):
            tokens, each = self._measure(form, rows, searched=True)
            both += replace(each.times(len(rows)), input_tokens=sum(tokens))

        def too_dear(queries: int) -> bool:
            usual = self._usual(stage.method, self._caps.priced("model", both), queries)
            return not self._caps.within(usual, allowance)

        least = method.least_queries(stage.train_rows, stage.selection_rows)
        fitting = bisect_left(range(1, stage.queries + 1), True, key=too_dear)
        return min(stage.queries, max(least, fitting))

    def _usual(self, name: str, both: Usage, queries: int) -> Usage:
        """Candidates lie between `both` their start and their longest. Few are written twice."""
        return self._with_others(both, self._proposing((name,), queries).times(1 / TRIES), queries)

    def _with_others(self, call: Usage, proposing: Usage, queries: int) -> Usage:
        # Queries that the proposer does not use go to scoring. A judge sees a reply at most once.
        others = proposing + self._marking().times(queries / 2)
        return call.times(queries / call.queries) + replace(others, queries=0)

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
                row = self._marking() if role == "judge" else self.call((), "train", 1)
                each = max(each, row, key=lambda usage: usage.tokens)
                total += each.times(PROBE_QUERIES)
        return total

    def _measure(
        self, prompt: Answerer, rows: Examples, *, searched: bool
    ) -> tuple[list[int], Usage]:
        """Each row's input tokens, and the queries and output tokens of any one."""
        model = self._models.model
        if not isinstance(prompt, Prompt):
            # Its rows differ in their queries, so the mean query stands for each.
            each = [usage_of(model, prompt, [row]) for row in rows.rows]
            means = [own.times(1 / max(1, own.queries)) for own in each]
            return [own.input_tokens for own in means], Usage(
                1, 0, max(m.output_tokens for m in means)
            )
        sizes = [measure(model, one) for one in requests_for(prompt, rows.rows, model.facts)]
        tokens = np.sum([own.tokens for own in sizes], axis=0)
        if (
            searched
            and not prompt.reasoning
            and uses_likelihood(self._task, self._options, model.facts)
        ):
            answers = [solution.answers for solution in rows.solutions]
            likely = measure(model, likelihood(prompt, rows.rows, answers)).tokens
            tokens = np.maximum(tokens, likely)
        return tokens.tolist(), Usage(len(sizes), 0, sum(own.output_tokens for own in sizes))

    def _find_marking(self) -> Usage:
        """What the judge takes for one reply, as a mean over the longest that rows can get."""
        if not (judge := self._models.judge):
            return Usage()
        rows = self._task.examples.take(self._task.split.train[:_SAMPLE_ROWS])
        replies = longest_answers(self._task.baseline, rows)
        usage = marking_usage(judge, self._options.rubric, replies)
        return self._caps.priced("judge", usage).times(1 / len(rows))

    def _train(self, method: Method) -> Examples:
        return self._task.examples.take(self._task.split.train[: max(1, method.wanted_rows(0))])

    def _find_form(self, chain: Chain) -> Answerer:
        if not chain:
            return self._task.baseline
        method = self._methods[chain[-1]]
        prompt = method.start(self._lead(chain[:-1]), self._models.model)
        return method.largest(prompt, self._train(method))

    def _lead(self, chain: Chain) -> Prompt:
        return self._form(chain).lead or self._lead(chain[:-1])

    def _find_proposing(self, chain: Chain, queries: int) -> Usage:
        method, role = self._methods[chain[-1]], self._models.writer
        if not ((method.needs_proposer or method.uses_proposer) and role):
            return Usage()
        request, count = method.writing(self._lead(chain[:-1]), self._train(method), queries)
        return self._caps.priced(role, estimate(self._models.by_role[role], request)).times(count)
