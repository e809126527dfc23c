"""Divides a budget between stages and the verdict, before anything is spent."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from bbt.errors import InputError
from bbt.methods import METHODS, make_method
from bbt.methods.base import Method
from bbt.prompts.prompt import Prompt
from bbt.runs.options import Options
from bbt.runs.task import Task
from bbt.scoring.evaluator import request_for
from bbt.service.budget import Caps, Usage
from bbt.service.protocol import Backend
from bbt.storage import Record

# The most of a budget that the default held-out rows may take.
_VERDICT_SHARE = 0.25
# Of the queries left once every stage has its least, a search takes this many for each that a
# stage of fixed work takes.
_SEARCH_WEIGHT = 20
_FEWEST_ROWS = 8
# A remote service bills requests whose replies a kill loses, so its plan stays under the caps.
_REMOTE_HEADROOM = 1.05
_MOST_QUERIES = 1 << 40


class Stage(Record):
    method: str
    queries: int
    train_rows: int
    selection_rows: int


class Plan(Record):
    stages: tuple[Stage, ...]
    holdout_rows: int
    # Bought under lower caps and of no use under these: verdicts, and what followed a search.
    sunk: Usage = Usage()


def check_methods(options: Options) -> None:
    """Refuse unknown methods and settings before a model is loaded."""
    named = () if options.method in (("auto",), ("none",)) else options.method
    for name in (*named, *options.settings):
        make_method(name, options.settings)


class Planner:
    def __init__(self, task: Task, options: Options, backend: Backend, caps: Caps) -> None:
        self._task, self._options, self._backend, self._caps = task, options, backend, caps
        self._methods = {name: make_method(name, options.settings) for name in METHODS}
        self._forms = cache(self._find_forms)
        self._row_tokens: dict[tuple[tuple[str, ...], str], list[int]] = {}

    def first(self) -> Plan:
        """The largest plan that the caps hold."""
        for chain in self._chains():
            budget = self._least_budget(chain)
            if self._fits(smallest := self._sized(chain, budget)):
                return self._largest(partial(self._sized, chain), budget)
        least = self._padded(smallest)
        needed = " and ".join(
            f"{option} {math.ceil(value * 1e6) / 1e6:.6f}".rstrip("0").rstrip(".")
            for option, value in self._caps.passed(least).items()
        )
        raise InputError(
            f"The budget is too small for the baseline and one step. The least that would do is "
            f"{needed}."
        )

    def continued(self, old: Plan) -> Plan:
        """Give new caps' room to the last search, or to one that `auto` could not afford before."""
        if not self._fits(old):
            raise InputError(
                "This run was planned under higher caps. Keep or raise them, or use a new --out."
            )
        names = [stage.method for stage in old.stages]
        searches = [i for i, name in enumerate(names) if self._methods[name].open_ended]
        missing = [n for n in self._chains()[0] if n not in names and self._methods[n].open_ended]
        if not searches and not missing:
            return old
        at = searches[-1] if searches else len(names)
        sunk = old.sunk + self._redone(old, at)

        def grown(queries: int) -> Plan:
            if searches:
                stage = old.stages[at].model_copy(update={"queries": queries})
            else:
                stage = self._stage(missing[0], queries)
            stages = (*old.stages[:at], stage, *old.stages[at + 1 :])
            return Plan(stages=stages, holdout_rows=old.holdout_rows, sunk=sunk)

        least = old.stages[at].queries + 1 if searches else self._least(missing[0], 0)
        return self._largest(grown, least) if self._fits(grown(least)) else old

    def usage(self, plan: Plan) -> Usage:
        """The most that a plan can spend."""
        total = plan.sunk + self._verdict(plan, 0)
        if plan.stages:
            total += self._verdict(plan, len(plan.stages))
        return sum((self._stage_usage(plan, i) for i in range(len(plan.stages))), total)

    def _redone(self, plan: Plan, at: int) -> Usage:
        """What is bought again if stage `at` goes on: its last check, later stages, the verdict."""
        total = self._verdict(plan, len(plan.stages))
        if at < len(plan.stages):
            rows = plan.stages[at].selection_rows
            total += Usage(rows, self._tokens(plan, at + 1, "selection", rows))
        return sum((self._stage_usage(plan, i) for i in range(at + 1, len(plan.stages))), total)

    def _chains(self) -> list[tuple[str, ...]]:
        """The chains that the options allow, best first."""
        offered = set(self._backend.facts.capabilities)
        if self._options.method == ("auto",):
            searchable = self._methods["soft"].needs <= offered
            return [("soft",), ("calibrate",)] if searchable else [("calibrate",)]
        chain = () if self._options.method == ("none",) else self._options.method
        for name in chain:
            if lacking := self._methods[name].needs - offered:
                raise InputError(
                    f"The method {name} needs {' and '.join(sorted(lacking))}, which "
                    f"{self._backend.facts.name} does not offer."
                )
        return [chain]

    def _largest(self, plan: Callable[[int], Plan], least: int) -> Plan:
        # Doubling first, so that only about as many rows are tokenized as will be used.
        low = high = max(1, least)
        while high < _MOST_QUERIES and self._fits(plan(high)):
            low, high = high, high * 2
        too_many = bisect_left(range(high), True, low, key=lambda n: not self._fits(plan(n)))
        return plan(max(least, too_many - 1))

    def _fits(self, plan: Plan) -> bool:
        return not self._caps.passed(self._padded(plan))

    def _padded(self, plan: Plan) -> Usage:
        usage = self.usage(plan)
        room = _REMOTE_HEADROOM if self._backend.facts.endpoint else 1
        return Usage(math.ceil(usage.queries * room), math.ceil(usage.input_tokens * room))

    def _holdout_rows(self, chain: Sequence[str], budget: int) -> int:
        rows = len(self._task.split.holdout)
        if self._options.holdout is not None:
            return rows
        affordable = int(budget * _VERDICT_SHARE / 2) if chain else budget
        return min(rows, max(_FEWEST_ROWS, affordable))

    def _least_budget(self, chain: Sequence[str]) -> int:
        search = budget = sum(self._least(name, 0) for name in chain)
        while budget < (needed := search + (2 if chain else 1) * self._holdout_rows(chain, budget)):
            budget = needed
        return budget

    def _sized(self, chain: Sequence[str], budget: int) -> Plan:
        holdout = self._holdout_rows(chain, budget)
        leasts = [self._least(name, 0) for name in chain]
        weights = [_SEARCH_WEIGHT if self._methods[name].open_ended else 1 for name in chain]
        spare = max(0, budget - 2 * holdout - sum(leasts))
        stages = tuple(
            self._stage(name, least + spare * weight // sum(weights))
            for name, least, weight in zip(chain, leasts, weights, strict=True)
        )
        return Plan(stages=stages, holdout_rows=holdout)

    def _stage(self, name: str, queries: int) -> Stage:
        method = self._methods[name]
        wanted = range(min(method.wanted_rows(queries), len(self._task.split.train)) + 1)
        rows = bisect_left(wanted, True, key=lambda n: self._least(name, n) > queries) - 1
        train, selection = self._rows(method, rows)
        allowed = queries if method.open_ended else self._least(name, rows)
        return Stage(method=name, queries=allowed, train_rows=train, selection_rows=selection)

    def _rows(self, method: Method, wanted: int) -> tuple[int, int]:
        split = self._task.split
        fewest = max(_FEWEST_ROWS, 2 * len(self._task.baseline.verbalizer.labels))
        rows = len(self._task.examples) if self._options.shots else max(fewest, wanted)
        selects = method.least_calls()[1] > 0
        return min(rows, len(split.train)), min(rows, len(split.selection)) if selects else 0

    def _least(self, name: str, wanted_rows: int) -> int:
        method = self._methods[name]
        return int(np.dot(method.least_calls(), self._rows(method, wanted_rows)))

    def _stage_usage(self, plan: Plan, index: int) -> Usage:
        stage = plan.stages[index]
        parts = {"train": stage.train_rows, "selection": stage.selection_rows}
        dearest = max(self._tokens(plan, index + 1, p, n) / n for p, n in parts.items() if n)
        return Usage(stage.queries, math.ceil(stage.queries * dearest))

    def _verdict(self, plan: Plan, stages: int) -> Usage:
        """The held-out rows under the prompt that the first `stages` stages give."""
        return Usage(plan.holdout_rows, self._tokens(plan, stages, "holdout", plan.holdout_rows))

    def _find_forms(self, chain: tuple[str, ...]) -> Prompt:
        if not chain:
            return self._task.baseline
        return self._methods[chain[-1]].start(self._forms(chain[:-1]), self._backend)

    def _tokens(self, plan: Plan, stages: int, part: str, rows: int) -> int:
        """Of one call on a part's first rows, under the prompt that the first `stages` give."""
        chain = tuple(stage.method for stage in plan.stages[:stages])
        known = self._row_tokens.setdefault((chain, part), [])
        if len(known) < rows:
            more = self._task.examples.take(getattr(self._task.split, part)[len(known) : rows])
            request = request_for(self._forms(chain), more.rows)
            known += self._backend.measure(request).tokens.tolist()
        return sum(known[:rows])
