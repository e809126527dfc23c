"""Finds the best of many prompts by successive halving on shared rows."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from bbt.arrays import Floats
from bbt.methods.base import Method, Search
from bbt.prompts.listing import Replies
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.scoring.calibration import log_prior
from bbt.scoring.trial import Trial, fitted, is_gain

# Rows for each prompt in the first round: what a field is sized for, and the least that will do.
_FIRST_ROWS, _FEWEST_FIRST_ROWS = 12, 4
# Standard errors behind the leader at which a prompt is dropped whatever its rank.
_HOPELESS = 3.0
_CALIBRATION_ROWS = 128
RACE_ROWS = 300


class Racing(Method):
    """A method that races candidates."""

    growth: ClassVar[Literal["repeats"]] = "repeats"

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
    """`scores` are the label words' own, for the race's first rows."""

    prompt: Prompt
    scores: Floats


class Race:
    """Keeps every score, so a prompt that enters a later heat pays only for rows it has not seen.

    If the first prompt is calibrated or has a readout, or with `fits`, each is judged as it would
    be once fitted so, and the winner is fitted.
    """

    def __init__(
        self, method: Racing, search: Search, prompt: Prompt, *, fits: bool = False
    ) -> None:
        self.fits = fits or bool(prompt.verbalizer.calibration or prompt.verbalizer.readout)
        self._by, self._search, self._first = method.by, search, prompt
        # Selection rows come first, since no candidate was made from them.
        self.rows = (search.selection + search.train).first(method.rows)
        self._labels = len(prompt.verbalizer.labels)
        self.prior = log_prior(search.train.targets, self._labels)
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
            return sum(max(0, depth - len(entrant.scores)) for entrant in entrants)

        most = len(self.rows) if most is None else min(most, len(self.rows))
        depth = bisect_right(range(1, most + 1), max(0, queries), key=cost)

        def jobs(depth: int) -> list[tuple[Prompt, Inputs]]:
            unscored = ((e.prompt, self._inputs(self._unscored(e, depth))) for e in entrants)
            return [(prompt, rows) for prompt, rows in unscored if rows]

        def too_dear(depth: int) -> bool:
            return bool(jobs(depth)) and not self._search.affords_scoring(jobs(depth))

        if too_dear(depth):
            depth = bisect_left(range(1, depth), True, key=too_dear)
        wanted = {e: rows for e in entrants if (rows := self._unscored(e, depth))}
        bought = self._search.evaluator.replies(jobs(depth))
        for entrant in entrants:
            gap = np.full((max(0, depth - len(entrant.scores)), self._labels), np.nan)
            entrant.scores = np.concatenate([entrant.scores, gap])
        for (entrant, rows), replies in zip(wanted.items(), bought, strict=True):
            entrant.scores[rows] = replies.scores
        for entrant in entrants:
            if entrant is self.entrants[0] or self.is_sound(entrant, depth):
                self._refused[:depth] |= np.isnan(entrant.scores[:depth, 0])
        return depth

    def logprobs(self, entrant: Entrant, depth: int) -> Floats:
        """On those of the first rows that the service answers."""
        return self._as_used(entrant, tuple(self._usable(depth))).logprobs

    def trial(self, entrant: Entrant, depth: int) -> Trial:
        rows = self._usable(depth)
        trial, logprobs = (
            self._as_used(entrant, tuple(rows)),
            np.full((depth, self._labels), np.nan),
        )
        logprobs[rows] = trial.logprobs
        return Trial(trial.answerer, self.rows.first(depth), logprobs)

    def winner(self) -> Prompt:
        """Also leaves the trials and the standings for later stages."""
        leader, first, board = self.leader, self.entrants[0], self._search.board
        reader = self._first.verbalizer
        wanted = len(self.rows) if reader.readout else _CALIBRATION_ROWS * self.fits
        left = self._search.queries_left
        depth = self.extend([leader], min(max(0, wanted - len(leader.scores)), left))
        board.rank([e.prompt for e in self.standings if self.is_sound(e, len(e.scores))])
        if not board.trial(self._first) and self.fits == bool(reader.calibration):
            board.note(replace(self.trial(first, len(first.scores)), answerer=self._first))
        # What it came with may have been fitted on more rows than the race has seen.
        settled = reader.calibration and (reader.readout or depth < _CALIBRATION_ROWS // 2)
        if leader is first and (settled or not self.fits):
            return self._first
        held, trial = board.trial(self._first), self.trial(leader, depth)
        outgrown = reader.readout and held and len(held.rows) > depth
        if held and outgrown and not is_gain(held, trial, self._search.metric):
            return self._first
        return board.note(trial).members[0]

    def _remembered(self, prompt: Prompt) -> Floats:
        evaluator = self._search.evaluator
        if not (count := evaluator.remembered(prompt, self.rows.rows)):
            return np.empty((0, self._labels))
        return evaluator.replies([(prompt, self.rows.rows[:count])])[0].scores

    def _fit(self, entrant: Entrant, usable: tuple[int, ...]) -> Trial:
        rows, prompt = self.rows.take(usable), entrant.prompt
        replies = Replies.of(entrant.scores[list(usable)])
        if usable and prompt.verbalizer.readout:
            (replies,) = self._search.evaluator.replies([(prompt, rows.rows)])
        return (fitted if self.fits else Trial.of)(prompt, rows, replies)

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
        metric, logprobs = self._search.metric, self.logprobs(entrant, depth)
        score = metric.score(logprobs, self.rows.targets[self._usable(depth)])
        score = score if metric.higher_is_better else -score
        right = self._right(entrant, depth)
        if self._by == "likelihood":
            return -self.trial(entrant, depth).loss
        # On few rows the right label's probability says more than a count. On many it says less.
        weight = _FIRST_ROWS * 4 / len(right) if self._by == "both" else 1e-6
        return score + weight * float(np.exp(right).mean())

    def _right(self, entrant: Entrant, depth: int) -> Floats:
        targets = self.rows.targets[self._usable(depth)]
        return self.logprobs(entrant, depth)[np.arange(len(targets)), targets]

    def _is_hopeless(self, entrant: Entrant, leader: Entrant, depth: int) -> bool:
        """A paired test on right answers, since being less sure is not being worse."""
        targets = self.rows.targets[self._usable(depth)]
        if not len(targets):
            return False
        hits = [self.logprobs(e, depth).argmax(axis=1) == targets for e in (leader, entrant)]
        losses, wins = (hits[0] & ~hits[1]).sum(), (hits[1] & ~hits[0]).sum()
        return bool(losses - wins > _HOPELESS * math.sqrt(losses + wins))
