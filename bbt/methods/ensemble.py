"""`ensemble`: adds prompts that came close, for as long as each is worth a query a prediction."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import ClassVar

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.errors import InputError
from bbt.methods.base import Search
from bbt.methods.finals import LabelRace
from bbt.methods.race import RACE_ROWS, Entrant, Race, Racing
from bbt.methods.templates import Templates, general
from bbt.prompts.ensemble import MOST_MEMBERS, Answerer, Ensemble, Rule, Vote, ballots
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Calibration, Verbalizer
from bbt.scoring.calibration import fit_blend
from bbt.scoring.evaluator import answered
from bbt.scoring.text_metrics import MERIT
from bbt.scoring.trial import LabelTrial, TextTrial, Trial
from bbt.service.protocol import Backend

_FEWEST_ROWS, _WORTHWHILE_ROWS = 16, 100
# Members that a race has chosen are about equally good.
_EVENNESS = 20.0
# Wrong texts seldom agree. They count as spread over so many.
_WRONG_ANSWERS = 10


class Ensembling(Racing):
    ends_chain: ClassVar[bool] = True
    share: ClassVar[int] = 25

    rows: int = Field(3000, ge=8, le=10_000)
    members: int = Field(3, ge=2, le=MOST_MEMBERS)
    candidates: int = Field(4, ge=1, le=50)
    vote: Vote = "weighted"
    gain: float = Field(0.01, ge=0, lt=1)

    def for_text(self) -> "Ensembling":
        return _TextEnsembling(**self.model_dump(exclude_unset=True))

    @property
    def queries_a_row(self) -> int:
        return self.members

    @property
    def makes(self) -> Features:
        return {Feature.ENSEMBLE, Feature.CALIBRATION, Feature.FILTERS}

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        return Templates().largest(prompt, train)

    def least_queries(self, train: int, selection: int) -> int:
        return (1 + self._field) * min(_FEWEST_ROWS, train + selection)

    def worthwhile_queries(self, train: int, selection: int) -> int:
        # An earlier stage has paid for the first member's rows.
        return (self.members - 1) * min(_WORTHWHILE_ROWS, train + selection)

    def most_queries(self, train: int, selection: int) -> int:
        rows = min(self.rows, train + selection)
        return max(0, rows - RACE_ROWS) * self.members + min(rows, RACE_ROWS) * (1 + self._field)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        race = LabelRace(self, search, prompt, fits=True)
        known = [replace(p, reader=prompt.reader) for p in search.board.shortlist if p.queries == 1]
        # Several races can name one prompt, and it enters once.
        unlike = _unlike_first([prompt, *(known or general(prompt, search))])
        field = race.enter(unlike[: 1 + 2 * self._field])[: 1 + self._field]
        depth = race.extend(field, search.queries_left, RACE_ROWS)
        if not depth:
            return search.incumbent
        chosen, trial = self._choose(race, field, depth)
        # The members then learn from more rows, where fewer of them may be needed.
        if (further := race.extend(chosen, search.queries_left)) > depth:
            _, trial = self._choose(race, chosen, further)
        return search.board.note(trial)

    @property
    def _field(self) -> int:
        return max(self.candidates, self.members - 1)

    def _choose(self, race: Race, field: list[Entrant], depth: int) -> tuple[list[Entrant], Trial]:
        """Greedily, from the first of the field on."""
        trials = {
            e: race.trial(e, depth) for e in field if e is field[0] or race.is_sound(e, depth)
        }
        chosen, best, reader = field[:1], trials[field[0]], field[0].prompt.verbalizer
        # Two votes can only agree or tie, so a majority grows by two.
        step = 2 if self.vote == "majority" and self.members > 2 else 1
        while len(chosen) + step <= self.members and answered(best.results):
            others = combinations([e for e in trials if e not in chosen], step)
            joined = {
                more: pooled([trials[e] for e in (*chosen, *more)], best.rows, reader, self.vote)
                for more in others
            }
            more = min(joined, key=lambda m: round(joined[m].loss, 9), default=None)
            if more is None or joined[more].loss > (1 - self.gain) ** step * best.loss:
                break
            chosen, best = [*chosen, *more], joined[more]
        return chosen, best


class _TextEnsembling(Ensembling):
    """The members' written answers vote."""

    rows: int = Field(RACE_ROWS, ge=8, le=10_000)

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if self.members < 3:
            raise InputError(
                "Two texts can only agree or tie, so ensemble.members must be 3 or more."
            )
        return prompt

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        examiner, rows = search.board.examiner, (search.selection + search.train).first(self.rows)
        field: list[Prompt] = []
        for one in (prompt, *(search.board.shortlist or general(prompt, search))):
            field += [one] * (one.queries == 1 and one not in field and len(field) <= self._field)
        depth = search.deepest(len(rows), lambda n: [(p, rows.first(n)) for p in field], examiner)
        rows = rows.first(depth)
        if not depth or not answered(*examiner.results([(one, rows) for one in field])):
            return search.incumbent

        def tried(members: tuple[Prompt, ...]) -> Trial:
            # The log odds of being right are the best weights for voters who err apart.
            merits = [
                np.nanmean(own[:, MERIT]) for own in examiner.results([(m, rows) for m in members])
            ]
            odds = np.log(
                (depth * np.array(merits) + 1)
                * _WRONG_ANSWERS
                / (depth * (1 - np.array(merits)) + 1)
            )
            weights = odds.clip(0.01) if self.vote == "weighted" else np.ones(len(members))
            shares = tuple((weights / weights.sum()).round(9).tolist())
            one = Ensemble(members, shares, self.vote, prompt.reader) if members[1:] else prompt
            return TextTrial(one, rows, examiner.results([(one, rows)])[0], "overlap")

        best = tried((prompt,))
        # Two answers can only agree or differ, so the vote grows by two.
        while len(chosen := best.answerer.members) + 2 <= self.members:
            pairs = combinations([one for one in field if one not in chosen], 2)
            trials = (tried((*chosen, *pair)) for pair in pairs)
            more = max(trials, key=lambda trial: round(trial.score(search.metric), 9), default=best)
            left = [1 - trial.score(search.metric) for trial in (best, more)]
            if round(left[1] - (1 - self.gain) ** 2 * left[0], 9) >= 0:
                break
            best = more
        return search.board.note(best)


def _unlike_first(prompts: list[Prompt]) -> list[Prompt]:
    """Prompts that differ only in their instruction, or in which examples they show, err alike."""
    kinds = [(prompt.template, bool(prompt.demos)) for prompt in prompts]
    order = sorted(range(len(prompts)), key=lambda i: kinds[i] in kinds[:i])
    return [prompts[i] for i in order]


def pooled(
    trials: Sequence[Trial], rows: Examples, reader: Verbalizer, vote: Vote, rule: Rule = ()
) -> Trial:
    """Of the trials' prompts together, with their weights and the pool's calibration fitted."""
    kept = answered(*(trial.results for trial in trials))
    parts = ballots([trial.results for trial in trials], vote, rule)
    blended = parts if vote == "weighted" else parts.sum(axis=0, keepdims=True)
    weights, bias = fit_blend(list(blended[:, kept]), rows.targets[kept], _EVENNESS)
    weights = np.broadcast_to(weights, len(trials)) + 1e-12
    members = tuple(trial.answerer.members[0] for trial in trials)
    reader = reader.but(
        calibration=Calibration(scale=weights.sum(), bias=bias.tolist()), readout=None
    )
    weights /= weights.sum()
    ensemble = Ensemble(members, tuple(weights.tolist()), vote, reader, rule)
    return LabelTrial(ensemble, rows, reader.read(np.tensordot(weights, parts, axes=1)))
