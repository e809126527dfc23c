"""Finds the best of many prompts by successive halving on shared rows."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from bbt.arrays import Floats
from bbt.methods.base import Growth, Method, Search
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.scoring.examiner import Exam, Examiner
from bbt.scoring.trial import Trial

# Rows for each prompt in the first round: what a field is sized for, and the least that will do.
_FIRST_ROWS, _FEWEST_FIRST_ROWS = 12, 4
# Standard errors behind the leader at which a prompt is dropped whatever its rank.
_HOPELESS = 3.0
RACE_ROWS = 300
# Templates differ more than instructions do, so fewer rows tell them apart.
FIRST_TEMPLATE_ROWS = 6


class Racing(Method):
    """A method that races candidates."""

    growth: ClassVar[Growth] = "repeats"
    # To the training rows, so closely that these cannot judge them.
    fits_candidates: ClassVar[bool] = False

    rows: int = Field(RACE_ROWS, ge=8, le=10_000)
    by: Literal["both", "metric", "likelihood"] = "both"

    def wanted_rows(self, queries: int) -> int:
        return self.rows

    def selection_rows(self, wanted_rows: int) -> int:
        return self.rows

    def race_queries(self, challengers: int, rows: int) -> int:
        """Beyond about a third of scoring every prompt on every row, the pick hardly changes."""
        rows = min(rows, self.rows)
        return max((challengers + 1) * rows // 3, min(challengers + 1, 6) * rows)


def least_queries(challengers: int, first_rows: int = _FEWEST_FIRST_ROWS) -> int:
    return (challengers + 1) * _rounds(challengers) * first_rows


def field_size(queries: int, most: int, first_rows: int = _FIRST_ROWS) -> int:
    """How many challengers these queries can race properly."""
    return bisect_right(range(1, most + 1), queries, key=lambda n: least_queries(n, first_rows))


def _rounds(challengers: int) -> int:
    return max(1, math.ceil(math.log2(max(1, challengers))))


@dataclass(eq=False)
class Entrant:
    """`scores` are the examiner's, for the race's first rows."""

    prompt: Prompt
    scores: Floats


class Race(ABC):
    """Keeps every score, so a prompt in a later heat pays only for rows that it has not seen."""

    def __init__(
        self,
        method: Racing,
        search: Search,
        prompt: Prompt,
        examiner: Examiner,
        *,
        fits: bool = False,
    ) -> None:
        self.fits, self.metric, self._examiner = fits, examiner.metric, examiner
        self._by, self._search, self._first = method.by, search, prompt
        # Selection rows come first, since no candidate was made from them.
        rows = search.selection if method.fits_candidates else search.selection + search.train
        self.rows = rows.first(method.rows)
        self._columns = examiner.columns(prompt)
        self._refused = np.zeros(len(self.rows), bool)
        self._as_used = cache(self._fit)
        self.entrants: list[Entrant] = []
        (self.leader,) = self.enter([prompt])
        self.standings = [self.leader]

    @property
    def refused(self) -> list[dict[str, str]]:
        return [self.rows.rows[i] for i in np.flatnonzero(self._refused)]

    def enter(self, prompts: Iterable[Prompt]) -> list[Entrant]:
        """The entrants for these prompts, each once."""
        entered: list[Entrant] = []
        for prompt in (prompt.unfitted() for prompt in prompts):
            known = next((e for e in self.entrants if e.prompt == prompt), None)
            if known is None:
                self.entrants.append(known := Entrant(prompt, self._remembered(prompt)))
            entered += [known] * (known not in entered)
        return entered

    def heat(self, challengers: Sequence[Entrant], queries: int, *, defended: bool = True) -> None:
        """Sets `leader`, and `standings`, best first. The old leader wins a tie.

        It stays in unless it is hopeless, so that nothing replaces it on few rows.
        """
        keep = self._search.queries_left - queries
        holder = [self.leader] * (defended or not challengers)
        alive = [entrant for entrant in challengers if entrant not in holder]
        out: list[Entrant] = []
        depth = 0
        while alive and len(holder + alive) > 1 and depth < len(self.rows):
            share = (self._search.queries_left - keep) // _rounds(len(alive))
            reached = self.extend(holder + alive, share)
            if reached <= depth:
                break
            depth, alive = reached, [e for e in alive if self.is_sound(e, reached)]
            ranked = self._ranked(holder + alive, depth)
            hopeful = [e for e in ranked if not self._is_hopeless(e, ranked[0], depth)]
            holder = [e for e in holder if e in hopeful]
            last = len(alive) <= 2
            alive = [e for e in hopeful if e not in holder][: math.ceil(len(alive) / 2)]
            out = [e for e in ranked if e not in holder + alive] + out
            if last:
                break
        self.standings = self._ranked(holder + alive, depth) + out or [self.leader]
        self.leader = self.standings[0]

    def decide(self, entrants: Sequence[Entrant], depth: int) -> None:
        """Rank these on the first rows, which they have all seen."""
        sound = [e for e in entrants if e is self.leader or self.is_sound(e, depth)]
        self.standings = self._ranked(sound, depth)
        self.leader = self.standings[0]

    def extend(self, entrants: Sequence[Entrant], queries: int, most: int | None = None) -> int:
        """Score these on as many rows as the queries allow. Returns how many all have seen."""

        def cost(depth: int) -> int:
            each = self._examiner.queries_a_row
            return sum(max(0, depth - len(e.scores)) * each(e.prompt) for e in entrants)

        def unscored(depth: int) -> dict[Entrant, list[int]]:
            return {e: rows for e in entrants if (rows := self._unscored(e, depth))}

        def exams(depth: int) -> list[Exam]:
            return [(e.prompt, self.rows.take(rows)) for e, rows in unscored(depth).items()]

        most = len(self.rows) if most is None else min(most, len(self.rows))
        most = bisect_right(range(1, most + 1), max(0, queries), key=cost)
        depth = self._search.deepest(most, exams, self._examiner)
        wanted, bought = unscored(depth), self._examiner.scores(exams(depth))
        for entrant in entrants:
            gap = np.full((max(0, depth - len(entrant.scores)), self._columns), np.nan)
            entrant.scores = np.concatenate([entrant.scores, gap])
        for (entrant, rows), scores in zip(wanted.items(), bought, strict=True):
            entrant.scores[rows] = scores
        for entrant in entrants:
            if entrant is self.entrants[0] or self.is_sound(entrant, depth):
                self._refused[:depth] |= np.isnan(entrant.scores[:depth, 0])
        return depth

    def used(self, entrant: Entrant, depth: int) -> Trial:
        """As it would be used, on those of the first rows that the service answers."""
        return self._as_used(entrant, tuple(self._usable(depth)))

    def trial(self, entrant: Entrant, depth: int) -> Trial:
        """The same, with NaN for the other rows."""
        used, results = self.used(entrant, depth), np.full((depth, self._columns), np.nan)
        results[self._usable(depth)] = used.results
        return replace(used, rows=self.rows.first(depth), results=results)

    @abstractmethod
    def winner(self) -> Prompt:
        """Also leaves the trials and the standings for later stages."""

    def _rank(self) -> None:
        sound = (e for e in self.standings if self.is_sound(e, len(e.scores)))
        self._search.board.rank([entrant.prompt for entrant in sound])

    def _remembered(self, prompt: Prompt) -> Floats:
        if not (count := self._examiner.memory.remembered(prompt, self.rows.rows)):
            return np.empty((0, self._columns))
        return self._examiner.scores([(prompt, self.rows.first(count))])[0]

    def _fit(self, entrant: Entrant, usable: tuple[int, ...]) -> Trial:
        rows, scores = self.rows.take(usable), entrant.scores[list(usable)]
        return self._examiner.trial(entrant.prompt, rows, scores, fits=self.fits)

    def _usable(self, depth: int) -> list[int]:
        return np.flatnonzero(~self._refused[:depth]).tolist()

    def _unscored(self, entrant: Entrant, depth: int) -> list[int]:
        return [i for i in range(len(entrant.scores), depth) if not self._refused[i]]

    def _inputs(self, rows: Iterable[int]) -> Inputs:
        return [self.rows.rows[i] for i in rows]

    def is_sound(self, entrant: Entrant, depth: int) -> bool:
        """When most rows fail under one prompt, the fault is the prompt's and not theirs."""
        rows = self._usable(depth)
        failed = np.isnan(entrant.scores[rows, 0]).sum()
        return bool(
            2 * (failed + self._search.trimmed(entrant.prompt, self._inputs(rows))) <= len(rows)
        )

    def _ranked(self, entrants: Sequence[Entrant], depth: int) -> list[Entrant]:
        if not self._usable(depth):
            return list(entrants)
        # Rounded, so that a replay on another machine ranks them alike.
        return sorted(entrants, key=lambda entrant: -round(self._merit(entrant, depth), 9))

    def _merit(self, entrant: Entrant, depth: int) -> float:
        trial = self.used(entrant, depth)
        if self._by == "likelihood":
            return -trial.loss
        # On few rows a smooth score says more than a count. On many it says less.
        weight = _FIRST_ROWS * 4 / len(trial.rows) if self._by == "both" else 1e-6
        return trial.score(self.metric) + weight * float(trial.closeness.mean())

    def _is_hopeless(self, entrant: Entrant, leader: Entrant, depth: int) -> bool:
        """A paired test on right answers, since being less sure is not being worse."""
        gaps = self.used(leader, depth).merits - self.used(entrant, depth).merits
        return bool(gaps.sum() > _HOPELESS * np.linalg.norm(gaps))
