"""Divides a budget between stages and the verdict, before anything is spent."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bbt.errors import InputError
from bbt.methods import METHODS, make_method
from bbt.methods.base import Method
from bbt.runs.chains import Chain, allowed_chains
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.runs.result import Stage
from bbt.runs.sizing import Sizer
from bbt.runs.task import Task
from bbt.service.budget import Caps, Usage
from bbt.storage import Record

# The most of a budget that the default held-out rows may take.
_VERDICT_SHARE = 0.25
# Of the queries left once every stage has its least, a search takes this many for each that a
# stage of fixed work takes.
_SEARCH_WEIGHT = 20
_FEWEST_ROWS = 8
# A service bills requests whose replies a kill loses, so its plan stays under the caps.
_REMOTE_HEADROOM = 1.05
# A request reserves several times the tokens that it takes, and the last must still find room.
_SPARE_REQUESTS = 8
_MOST_QUERIES = 1 << 40


class Plan(Record):
    stages: tuple[Stage, ...]
    holdout_rows: int
    # The probe's share, and what was bought under lower caps and is of no use under these.
    sunk: Usage = Usage()

    @property
    def chain(self) -> Chain:
        return tuple(stage.method for stage in self.stages)


class Planner:
    """`lost` is what earlier attempts cost without bringing a reply."""

    def __init__(
        self, task: Task, options: Options, models: Models, caps: Caps, lost: Usage | None = None
    ) -> None:
        self._task, self._options, self._caps, self._lost = task, options, caps, lost or Usage()
        self._methods = {name: make_method(name, options.settings) for name in METHODS}
        self._chains = allowed_chains(options, models)
        self._sizer = Sizer(task, self._methods, models, caps)
        self._billed = any(backend.facts.endpoint for backend in models.by_role.values())

    def first(self, probe: Usage | None = None) -> Plan:
        """The largest plan that the caps hold, beside what the probe took or may take."""
        sunk = probe or self._sizer.probes()
        for chain in self._chains:
            budget, sized = self._least_budget(chain), partial(self._sized, chain, sunk)
            if self._fits(smallest := sized(budget)):
                return self._largest(sized, budget)
        raise InputError(
            "The budget is too small for the baseline and one step. The least that would do is "
            f"{self._caps.needed(self._padded(smallest))}."
        )

    def continued(self, old: Plan, *, raised: bool) -> Plan:
        """Give raised caps' room to the last search if it can go on, and else to new stages."""
        if self._caps.passed(self._padded(old)):
            raise InputError(
                "This run was planned under higher caps. Keep or raise them, or use a new --out."
            )
        if not raised:
            return old
        searches = [i for i, name in enumerate(old.chain) if self._methods[name].growth != "none"]
        if searches and self._methods[old.chain[searches[-1]]].growth == "continues":
            at = searches[-1]
            options = [(partial(self._grown, old, at), old.stages[at].queries + 1)]
        else:
            chains = [[n for n in c if self._methods[n].growth != "none"] for c in self._chains]
            options = [
                (partial(self._appended, old, tuple(chain)), self._least_search(tuple(chain)))
                for chain in chains
                if chain
            ]
        fitting = ((plan, least) for plan, least in options if self._fits(plan(least)))
        return next((self._largest(plan, least) for plan, least in fitting), old)

    def usage(self, plan: Plan) -> Usage:
        """The most that a plan can spend."""
        total = plan.sunk + self._sizer.call((), "holdout", plan.holdout_rows)
        if plan.stages:
            total += self._winners_verdict(plan)
        return sum((self._stage_usage(plan, i) for i in range(len(plan.stages))), total)

    def _grown(self, old: Plan, at: int, queries: int) -> Plan:
        """Stage `at` goes on, so its last check, later stages and the verdict are bought again."""
        check = self._sizer.call(old.chain[: at + 1], "selection", old.stages[at].selection_rows)
        later = (self._stage_usage(old, i) for i in range(at + 1, len(old.stages)))
        sunk = sum(later, old.sunk + check + self._winners_verdict(old))
        stage = old.stages[at].model_copy(update={"queries": queries, "tokens": 0})
        stages = (*old.stages[:at], stage, *old.stages[at + 1 :])
        return self._after(old, stages, queries, sunk)

    def _appended(self, old: Plan, chain: Chain, queries: int) -> Plan:
        stages, sunk = old.stages + self._stages(chain, queries), self._winners_verdict(old)
        return self._after(old, stages, queries, old.sunk + sunk)

    def _after(self, old: Plan, stages: tuple[Stage, ...], queries: int, sunk: Usage) -> Plan:
        """The verdict grows with the search, or a small first cap would blunt it for good."""
        budget = int(queries / (1 - _VERDICT_SHARE))
        holdout = max(old.holdout_rows, self._holdout_rows(old.chain, budget))
        if holdout > old.holdout_rows:
            # A batch is stored whole, so the baseline may have to answer its old rows again.
            sunk += self._sizer.call((), "holdout", old.holdout_rows)
        return Plan(stages=stages, holdout_rows=holdout, sunk=sunk)

    def _largest(self, plan: Callable[[int], Plan], least: int) -> Plan:
        # Doubling first, so that only about as many rows are tokenized as will be used.
        low = high = max(1, least)
        while high < _MOST_QUERIES and self._fits(plan(high)):
            low, high = high, high * 2
        if not self._fits(plan(high)):
            high = bisect_left(range(high), True, low, key=lambda n: not self._fits(plan(n))) - 1
        chosen = plan(max(least, high))
        stages = tuple(
            stage.model_copy(update={"tokens": stage.tokens or self._stage_usage(chosen, i).tokens})
            for i, stage in enumerate(chosen.stages)
        )
        return chosen.model_copy(update={"stages": stages})

    def _fits(self, plan: Plan) -> bool:
        return not self._caps.passed(self._padded(plan) + self._lost)

    def _padded(self, plan: Plan) -> Usage:
        usage = self.usage(plan)
        if not self._billed:
            return usage
        spare = self._sizer.call(plan.chain, "train", 1).times(_SPARE_REQUESTS)
        return usage.times(_REMOTE_HEADROOM) + replace(spare, queries=0)

    def _holdout_rows(self, chain: Chain, budget: int) -> int:
        rows = len(self._task.split.holdout)
        if self._options.holdout is not None:
            return rows
        affordable = int(budget * _VERDICT_SHARE / 2) if chain else budget
        return min(rows, max(_FEWEST_ROWS, affordable))

    def _least_search(self, chain: Chain) -> int:
        return sum(self._least(name, 0) for name in chain)

    def _least_budget(self, chain: Chain) -> int:
        search = budget = self._least_search(chain)
        while budget < (needed := search + (2 if chain else 1) * self._holdout_rows(chain, budget)):
            budget = needed
        return budget

    def _sized(self, chain: Chain, sunk: Usage, budget: int) -> Plan:
        holdout = self._holdout_rows(chain, budget)
        stages = self._stages(chain, budget - 2 * holdout)
        return Plan(stages=stages, holdout_rows=holdout, sunk=sunk)

    def _stages(self, chain: Chain, queries: int) -> tuple[Stage, ...]:
        weights = [1 if self._methods[name].growth == "none" else _SEARCH_WEIGHT for name in chain]
        spare = max(0, queries - self._least_search(chain))
        return tuple(
            self._stage(name, self._least(name, 0) + spare * weight // sum(weights))
            for name, weight in zip(chain, weights, strict=True)
        )

    def _stage(self, name: str, queries: int) -> Stage:
        method = self._methods[name]
        wanted = range(min(method.wanted_rows(queries), len(self._task.split.train)) + 1)
        rows = bisect_left(wanted, True, key=lambda n: self._least(name, n) > queries) - 1
        train, selection = self._rows(method, rows)
        allowed = min(queries, method.most_queries(train, selection) or queries)
        return Stage(method=name, queries=allowed, train_rows=train, selection_rows=selection)

    def _rows(self, method: Method, wanted: int) -> tuple[int, int]:
        split = self._task.split
        fewest = max(_FEWEST_ROWS, 2 * len(self._task.baseline.verbalizer.labels))
        rows = len(self._task.examples) if self._options.shots else max(fewest, wanted)
        return min(rows, len(split.train)), min(method.selection_rows(rows), len(split.selection))

    def _least(self, name: str, wanted_rows: int) -> int:
        method = self._methods[name]
        return method.least_queries(*self._rows(method, wanted_rows))

    def _stage_usage(self, plan: Plan, index: int) -> Usage:
        stage = plan.stages[index]
        rows = {"train": stage.train_rows, "selection": stage.selection_rows}
        return self._sizer.stage(plan.chain[: index + 1], stage.queries, rows)

    def _winners_verdict(self, plan: Plan) -> Usage:
        return self._sizer.call(plan.chain, "holdout", plan.holdout_rows)
