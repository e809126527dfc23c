"""Divides a budget between stages and the verdict, before anything is spent."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from bbt.errors import InputError, TooLong
from bbt.methods.base import Method
from bbt.report.result import Stage
from bbt.runs.chains import Chain, allowed_chains, verdict_queries
from bbt.runs.models import Models
from bbt.runs.options import Options
from bbt.runs.sizing import Sizer
from bbt.runs.task import Task
from bbt.service.budget import Caps, Usage
from bbt.storage import Record

# The most of a budget that the default held-out rows may take, when one prompt is to be judged.
_VERDICT_SHARE = 0.25
_FEWEST_ROWS = 8
# A service bills requests whose replies a kill loses, so its plan stays under the caps.
_REMOTE_HEADROOM = 1.05
# A request reserves several times the tokens that it takes, and the last must still find room.
_SPARE_REQUESTS = 8
_MOST_QUERIES = 1 << 40
_ROOM_STEPS = 64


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
        self._sizer = self._trying = Sizer(task, options, models, caps)
        if caps.max_tokens is None and caps.max_cost is None:
            # Tokenizing for every plan that is tried would take longer than a short run.
            self._trying = Sizer(task, options, models, caps, rough=True)
        self._methods, self._chains = task.methods, allowed_chains(task, options, models)
        self._auto, self._facts = options.method == ("auto",), models.model.facts
        self._billed = any(backend.facts.endpoint for backend in models.by_role.values())

    def first(self, probe: Usage | None = None) -> Plan:
        """The largest plan that the caps hold, beside what the probe took or may take."""
        sunk = probe or self._sizer.probes()
        chains = [*filter(None, map(self._fitting, self._chains))] if self._auto else []
        options = [
            (partial(self._sized, chain, sunk), self._least_budget(chain))
            for chain in dict.fromkeys(chains or self._chains)
        ]
        if plan := self._best(options):
            return plan
        sized, budget = options[-1]
        raise InputError(
            "The budget is too small for the baseline and one step. The least that would do is "
            f"{self._caps.needed(self._padded(sized(budget)))}."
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
        return self._best(options, len(old.stages)) or old

    def usage(self, plan: Plan) -> Usage:
        """The most that a plan can spend."""
        return self._usage(plan, self._sizer)

    def _usage(self, plan: Plan, sizer: Sizer) -> Usage:
        total = plan.sunk + sizer.verdict((), plan.holdout_rows)
        if plan.stages:
            total += sizer.verdict(plan.chain, plan.holdout_rows)
        return sum(self._by_stage(plan, sizer), total)

    def _best(
        self, options: Iterable[tuple[Callable[[int], Plan], int]], kept: int = 0
    ) -> Plan | None:
        """The first that fits and gives each new stage enough to be of use, or else the last."""
        poor: list[Plan] = []
        for plan, least in options:
            with suppress(*[TooLong] * self._auto):
                if self._fits(plan(least)):
                    found = self._largest(plan, least)
                    useful = all(map(self._is_worthwhile, found.stages[kept:]))
                    if useful and (kept or not self._blunts_verdict(found)):
                        return self._roomy(found, kept)
                    poor.insert(0, found)
        for found in poor:
            with suppress(*[TooLong] * self._auto):
                return self._roomy(found, kept)
        return None

    def _fitting(self, chain: Chain) -> Chain:
        """Without the stages whose longest prompt would not fit the context."""
        kept: Chain = ()
        for name in chain:
            with suppress(TooLong):
                self._sizer.longest((*kept, name), 1, {"train": 1})
                kept += (name,)
        return kept

    def _blunts_verdict(self, plan: Plan) -> bool:
        """Room for a long shot's many queries a row must cost no held-out rows."""
        gambles = any(self._methods[name].is_long_shot for name in plan.chain)
        return gambles and plan.holdout_rows < len(self._task.split.holdout)

    def _is_worthwhile(self, stage: Stage) -> bool:
        method, rows = self._methods[stage.method], (stage.train_rows, stage.selection_rows)
        return stage.queries >= method.worthwhile_queries(*rows)

    def _grown(self, old: Plan, at: int, queries: int) -> Plan:
        """Stage `at` goes on, so its last check, later stages and the verdict are bought again."""
        rows = old.stages[at].selection_rows
        closing = self._methods[old.chain[at]].closing_queries(rows)
        check = self._sizer.longest(old.chain[: at + 1], closing, {"selection": rows})
        later = self._by_stage(old, self._sizer)[at + 1 :]
        sunk = sum(later, old.sunk + check + self._winners_verdict(old))
        stage = old.stages[at].model_copy(update={"queries": queries})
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
            sunk += self._sizer.verdict((), old.holdout_rows)
        return Plan(stages=stages, holdout_rows=holdout, sunk=sunk)

    def _largest(self, plan: Callable[[int], Plan], least: int) -> Plan:
        # Doubling first, so that only about as many rows are tokenized as will be used.
        low = high = max(1, least)
        while high < _MOST_QUERIES and self._fits(plan(high)):
            low, high = high, high * 2
        if not self._fits(plan(high)):
            high = bisect_left(range(high), True, low, key=lambda n: not self._fits(plan(n))) - 1
        return plan(max(least, high))

    def _roomy(self, plan: Plan, kept: int) -> Plan:
        """Tokens and dollars that the caps still leave go to the new stages, for longer prompts."""

        def with_room(steps: int) -> Plan:
            room = {"room": steps / _ROOM_STEPS}
            new = tuple(stage.model_copy(update=room) for stage in plan.stages[kept:])
            return plan.model_copy(update={"stages": plan.stages[:kept] + new})

        self.usage(plan)  # raises if a row that no try has sized is too long
        steps = range(1, _ROOM_STEPS + 1)
        return with_room(bisect_left(steps, True, key=lambda n: not self._fits(with_room(n))))

    def _fits(self, plan: Plan) -> bool:
        return not self._caps.passed(self._padded(plan) + self._lost)

    def _padded(self, plan: Plan) -> Usage:
        usage = self._usage(plan, self._trying)
        if not self._billed:
            return usage
        spare = self._sizer.call(plan.chain, "train", 1).times(_SPARE_REQUESTS)
        return usage.times(_REMOTE_HEADROOM) + replace(spare, queries=0)

    def _holdout_rows(self, chain: Chain, budget: int) -> int:
        rows = len(self._task.split.holdout)
        if self._options.holdout is not None:
            return rows
        # Each further member of an ensemble adds to the share, so that the rows shrink less.
        each = self._verdict_queries(chain)
        affordable = budget // (int(2 / _VERDICT_SHARE) + 2 * (each - 2) if chain else each)
        return min(rows, max(_FEWEST_ROWS, affordable))

    def _verdict_queries(self, chain: Chain) -> int:
        return verdict_queries(self._task, (self._methods[name] for name in chain))

    def _least_search(self, chain: Chain) -> int:
        return sum(self._least(name, 0) for name in chain)

    def _least_budget(self, chain: Chain) -> int:
        search = budget = self._least_search(chain)
        while budget < (
            needed := search + self._verdict_queries(chain) * self._holdout_rows(chain, budget)
        ):
            budget = needed
        return budget

    def _sized(self, chain: Chain, sunk: Usage, budget: int) -> Plan:
        holdout = self._holdout_rows(chain, budget)
        stages = self._stages(chain, budget - self._verdict_queries(chain) * holdout)
        return Plan(stages=stages, holdout_rows=holdout, sunk=sunk)

    def _stages(self, chain: Chain, queries: int) -> tuple[Stage, ...]:
        """What a stage cannot use goes to the others. In `auto`, `soft` gets only that."""
        methods = [self._methods[name] for name in chain]
        shares = [
            1
            if self._auto and m.growth == "continues"
            else m.share_for(self._task.baseline, self._facts)
            for m in methods
        ]
        least = [self._least(name, 0) for name in chain]
        full: dict[int, Stage] = {}
        while rest := [i for i in range(len(chain)) if i not in full]:
            taken = sum(stage.queries for stage in full.values()) + sum(least[i] for i in rest)
            spare, total = max(0, queries - taken), sum(shares[i] for i in rest)
            offers = {i: least[i] + spare * shares[i] // total for i in rest}
            stages = {i: self._stage(chain[i], min(offers[i], self._early(chain, i))) for i in rest}
            sated = {i: stage for i, stage in stages.items() if stage.queries < offers[i]}
            full |= sated or stages
        return tuple(full[i] for i in range(len(chain)))

    def _early(self, chain: Chain, index: int) -> int:
        """A stage that comes again does only what the stages between can use."""
        early = self._methods[chain[index]].early_queries
        return early if early and chain[index] in chain[index + 1 :] else _MOST_QUERIES

    def _stage(self, name: str, queries: int) -> Stage:
        method = self._methods[name]
        wanted = range(min(method.wanted_rows(queries), len(self._task.split.train)) + 1)
        rows = bisect_left(wanted, True, key=lambda n: self._least(name, n) > queries) - 1
        train, selection = self._rows(method, rows)
        allowed = min(queries, method.most_queries(train, selection) or queries)
        return Stage(method=name, queries=allowed, train_rows=train, selection_rows=selection)

    def _rows(self, method: Method, wanted: int) -> tuple[int, int]:
        split = self._task.split
        fewest = max(_FEWEST_ROWS, 2 * len(self._task.baseline.reader.choices))
        rows = len(self._task.examples) if self._options.shots else max(fewest, wanted)
        return min(rows, len(split.train)), min(method.selection_rows(rows), len(split.selection))

    def _least(self, name: str, wanted_rows: int) -> int:
        method = self._methods[name]
        return method.least_queries(*self._rows(method, wanted_rows))

    @staticmethod
    def _by_stage(plan: Plan, sizer: Sizer) -> list[Usage]:
        return [sizer.stage(plan.chain[: i + 1], stage) for i, stage in enumerate(plan.stages)]

    def _winners_verdict(self, plan: Plan) -> Usage:
        return self._sizer.verdict(plan.chain, plan.holdout_rows)
