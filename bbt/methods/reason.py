"""`reason`: races ways to make the model think first, then worked examples, then a vote."""

import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.race import Entrant, Race, Racing, field_size, least_queries
from bbt.methods.settings import Texts
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.ensemble import Answerer
from bbt.prompts.formats import Feature, Features
from bbt.prompts.parser import MOST_ROOM
from bbt.prompts.prompt import Prompt
from bbt.prompts.reasoning import CONCLUSION, Reasoning
from bbt.scoring.trial import Trial, clear_lead, paired
from bbt.service.protocol import Capability

TRIGGERS = (
    "Let's think step by step.",
    "First say briefly what matters here, and then decide.",
    "Work it out in short steps, and check each one.",
    "Note the facts that are given, then what follows from them.",
)
IN_PARTS = "List the simpler questions that must be answered first, one a line."
# What is spent on the triggers, then of the rest on worked examples. The vote gets what is left.
_TRIGGER_SHARE, _EXAMPLE_SHARE = 0.4, 0.45
_WORTHWHILE_ROWS = 24
_ROWS_AN_EXAMPLE = 6
_SHORTEST_THOUGHT, _LONGEST_THOUGHT = 20, 800


class Reason(Racing):
    """Under `auto`, the gain must be clear, and at least `gain` for each doubling of the tokens."""

    needs: ClassVar[frozenset[Capability]] = frozenset({Capability.GENERATION})
    share: ClassVar[int] = 15
    ends_chain: ClassVar[bool] = True
    is_long_shot: ClassVar[bool] = True

    rows: int = Field(100, ge=8, le=10_000)
    triggers: Texts = TRIGGERS
    parts: int = Field(3, ge=0, le=8)
    examples: int = Field(3, ge=0, le=20)
    samples: int = Field(3, ge=1, le=40)
    temperature: float = Field(0.7, gt=0, le=2)
    room: int = Field(256, ge=8, le=MOST_ROOM)
    gain: float = Field(0.02, ge=0, le=1)

    def for_text(self) -> Self:
        # The likelihood of an answer after a thought says nothing that the answer does not.
        return self.model_copy(update={"by": "metric"})

    @property
    def queries_a_row(self) -> int:
        return max(2 * self.samples, 2 + self.parts)

    @property
    def makes(self) -> Features:
        return {Feature.REASONING}

    def least_queries(self, train: int, selection: int) -> int:
        return 2 * least_queries(1, 8)

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return min(self._queries(_WORTHWHILE_ROWS), self.most_queries(train, selection))

    def most_queries(self, train: int, selection: int) -> int:
        return max(self.least_queries(0, 0), self._queries(min(self.rows, train + selection)))

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        count = max(self.examples, prompt.demos.count if prompt.demos else 0)
        order = sorted(range(len(train)), key=lambda i: -sum(map(len, train.rows[i].values())))
        thought = "word " * (_LONGEST_THOUGHT // 5)
        demos = tuple(
            Demo(train.rows[i], train.answer(i), thought * (n < self.examples))
            for n, i in enumerate(order[:count])
        )
        longest = self._thinking(prompt, max((IN_PARTS, *self.triggers), key=len))
        return replace(longest, demos=Demos(demos, len(demos)) if demos else None)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        race = open_race(self, search, prompt)
        plain, later = race.leader, bool(self.examples or self.samples > 1)
        queries = int(search.queries_left * (_TRIGGER_SHARE if later else 1))
        field = [self._thinking(prompt, trigger) for trigger in self.triggers if trigger]
        field[1:1] = [self._thinking(prompt, IN_PARTS, self.parts)] * bool(self.parts)
        race.heat(race.enter(field[: max(1, field_size(queries // 2, len(field)))]), queries)
        best = self._best(race)
        if best and not (search.must_gain and _is_behind(race, plain, best)):
            queries = int(search.queries_left * (_EXAMPLE_SHARE if self.samples > 1 else 1))
            keep = search.queries_left - queries
            if self.examples and (worked := self._worked(best.prompt, search, queries // 3)):
                race.heat([*race.enter([worked]), best], search.queries_left - keep)
            self._vote(race, search)
        if search.must_gain and not self._settle(race, plain, search):
            return search.incumbent
        return race.winner()

    def _queries(self, rows: int) -> int:
        """As if one trigger in two, the worked examples and the vote each saw all the rows."""
        each = 1 + len(self.triggers) + 2 * bool(self.examples) + 2 * self.samples + self.parts
        return each * rows + 2 * _ROWS_AN_EXAMPLE * self.examples

    def _thinking(self, prompt: Prompt, trigger: str, parts: int = 0) -> Prompt:
        """Without what was tuned for an answer at once: demonstrations, soft vectors, a readout."""
        template = prompt.template
        if not template.ends_in_slot:
            template = template.led_by(CONCLUSION.strip())
        # Label words were chosen to follow the template's own words.
        lead = "" if prompt.writes else template.fill(dict.fromkeys(prompt.columns, "")).lead
        reasoning = Reasoning(
            trigger=trigger,
            conclusion=lead.lstrip() or CONCLUSION,
            room=self.room,
            parts=parts,
            temperature=self.temperature,
        )
        return replace(
            prompt.by_words(), template=template, soft=None, demos=None, reasoning=reasoning
        )

    def _best(self, race: Race) -> Entrant | None:
        return next((entrant for entrant in race.standings if entrant.prompt.reasoning), None)

    def _worked(self, prompt: Prompt, search: Search, queries: int) -> Prompt | None:
        """Shows thoughts that led the model to right answers."""
        examiner = search.board.examiner
        # From the end, since a race begins with the first rows.
        rows = search.train.take(range(len(search.train) - 1, -1, -1))
        most = min(len(rows), _ROWS_AN_EXAMPLE * self.examples, queries // (prompt.queries + 1))
        if not (depth := search.deepest(most, lambda n: [(prompt, rows.first(n))], examiner)):
            return None
        rows = rows.first(depth)
        right = [case.row for case in examiner.cases(prompt, rows) if case.merit == 1]
        thoughts = examiner.thinker.thoughts(prompt, rows.rows)
        demos = [
            Demo(row, rows.answer(i), thought)
            for i, (row, thought) in enumerate(zip(rows.rows, thoughts, strict=True))
            if row in right and _SHORTEST_THOUGHT <= len(thought) <= _LONGEST_THOUGHT
        ]
        # Different answers first, or the model would learn to give one.
        repeats = [sum(d.answer == demo.answer for d in demos[:i]) for i, demo in enumerate(demos)]
        order = sorted(range(len(demos)), key=lambda i: (repeats[i], len(demos[i].thought)))
        chosen = tuple(demos[i] for i in order[: self.examples])
        # A worked example holds its simpler questions, so one thought then follows it.
        return _but(replace(prompt, demos=Demos(chosen, len(chosen))), parts=0) if chosen else None

    def _vote(self, race: Race, search: Search) -> None:
        best = self._best(race)
        if best and self.samples > 1:
            voting = _but(best.prompt, samples=self.samples)
            if voting.queries <= self.queries_a_row:
                race.heat([*race.enter([voting]), best], search.queries_left)

    def _settle(self, race: Race, plain: Entrant, search: Search) -> bool:
        """Makes the leader whichever gains most beyond the price of its tokens, if any does."""
        surplus = {plain: 0.0}
        for entrant in race.standings:
            if entrant is not plain and (pair := _pair(race, plain, entrant)):
                before, after = (
                    _characters(e.prompt, pair[0].rows, search) for e in (plain, entrant)
                )
                price = self.gain * math.log2(max(2, after / before))
                surplus[entrant] = clear_lead(*pair, race.metric) - price
        race.leader = max(surplus, key=lambda entrant: round(surplus[entrant], 9))
        return race.leader is not plain


def _but(prompt: Prompt, **changes: Any) -> Prompt:
    assert prompt.reasoning
    return replace(prompt, reasoning=replace(prompt.reasoning, **changes))


def _pair(race: Race, old: Entrant, new: Entrant) -> tuple[Trial, Trial] | None:
    depth = min(len(old.scores), len(new.scores))
    return paired(race.trial(old, depth), race.trial(new, depth)) if depth else None


def _is_behind(race: Race, plain: Entrant, thinking: Entrant) -> bool:
    pair = _pair(race, plain, thinking)
    return not pair or pair[1].score(race.metric) < pair[0].score(race.metric)


def _characters(prompt: Prompt, rows: Examples, search: Search) -> int:
    """About what its queries on these rows carried. A thought is written once and read again."""
    if not prompt.reasoning:
        return sum(text.characters for text in prompt.render(rows.rows))
    thinker = search.board.examiner.thinker
    first = thinker.texts(_but(prompt, samples=1), rows.rows)[0]
    return prompt.queries * sum(text.characters for text in first)
