"""`verbalizer`: leaves the prompt's text alone, and learns which tokens stand for which label."""

import logging
from itertools import islice, product
from string import ascii_lowercase
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.calibrate import BLANK_ROWS, FEW_ROWS, Calibrate
from bbt.methods.finals import LabelRace
from bbt.methods.race import RACE_ROWS, Race, Racing
from bbt.prompts.ensemble import Answerer
from bbt.prompts.formats import Feature, Features
from bbt.prompts.listing import Replies
from bbt.prompts.prompt import Prompt
from bbt.prompts.readout import Readout
from bbt.scoring.requests import scoring, usage_of
from bbt.scoring.trial import LabelTrial, Trial, fitted, is_gain
from bbt.scoring.words import MOST_WORDS
from bbt.service.protocol import Backend

log = logging.getLogger(__name__)

_FEWEST_QUERIES = 16
_USUAL_ROW = " ".join(["word"] * 50)
# Label words that multiply a query's tokens by this much must first show their worth.
_DEAR, _SAMPLE_ROWS = 1.9, 48
# The user's words, those that were found, and both.
_WORD_SETS = 3


class Verbalize(Racing):
    needs_probabilities: ClassVar[bool] = True
    share: ClassVar[int] = 10
    early_queries: ClassVar[int] = RACE_ROWS

    rows: int = Field(3000, ge=8, le=10_000)
    readout: bool = True
    top: int | None = Field(None, ge=0, le=4096)
    words: int = Field(6, ge=1, le=MOST_WORDS)

    @property
    def makes(self) -> Features:
        return {Feature.CALIBRATION, *[Feature.READOUT] * self.readout}

    def within(self, holds: Features) -> Self:
        return self.model_copy(update={"readout": self.readout and Feature.READOUT in holds})

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        most = backend.facts.top_tokens
        top = most if self.top is None else min(self.top, most)
        earlier = prompt.verbalizer.readout
        unscored = top and self.readout and earlier and earlier.words is None
        return prompt.reading(readout=Readout(top=top, words=None if unscored else ())).unfitted()

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        if self.readout:
            return prompt
        made = map("".join, product(ascii_lowercase, repeat=3))
        spare = (word for word in made if word not in prompt.verbalizer.answers)
        words = tuple((*own, *islice(spare, self.words)) for own in prompt.verbalizer.words)
        return prompt.reading(words=words)

    def least_queries(self, train: int, selection: int) -> int:
        return min(train + selection, _FEWEST_QUERIES) * self._calls

    def most_queries(self, train: int, selection: int) -> int:
        rows = min(self.rows, train + selection)
        return rows * self._calls + min(rows, _SAMPLE_ROWS) + BLANK_ROWS * (rows < FEW_ROWS)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        race = LabelRace(self, search, prompt)
        if self.readout and not search.incumbent.members[0].verbalizer.readout:
            bare = _without_words(prompt, search)
            if bare and (trial := self._if_words_add_little(race, bare, search)):
                return search.board.note(trial)
        rows, replies = _read(race, search, search.queries_left // self._calls)
        if not replies:
            return search.incumbent
        if not self.readout:
            return self._with_words(prompt, rows, search)
        worded = prompt.verbalizer.is_worded and not scoring(prompt, ()).top_only
        if worded and len(race.rows) < FEW_ROWS:
            calibrated = Calibrate().fit(prompt.by_words(), rows, search, rng, replies.scores)
            return search.board.note(LabelTrial.of(calibrated, rows, replies))
        return search.board.note(race.trial(race.leader, len(rows)))

    def _if_words_add_little(self, scored: Race, bare: Prompt, search: Search) -> Trial | None:
        """The trial of a readout on the list alone, unless on a sample the words do better."""
        rows, replies = _read(scored, search, min(_SAMPLE_ROWS, search.queries_left // 2))
        race = LabelRace(self, search, bare)
        if not (depth := race.extend([race.leader], search.queries_left)):
            return None
        trial = race.trial(race.leader, depth)
        words = replies and fitted(scored.leader.prompt.by_words(), rows, replies)
        return None if words and is_gain(trial, words, search.metric) else trial

    @property
    def _calls(self) -> int:
        return 1 if self.readout else 1 + _WORD_SETS

    def _with_words(self, prompt: Prompt, rows: Examples, search: Search) -> Answerer:
        """Words are found on the rows' second half, since a race begins with the first."""
        plain, half = prompt.by_words(), rows.take(range(len(rows) // 2, len(rows)))
        (replies,) = search.evaluator.replies([(prompt, half.rows)])
        readout = fitted(prompt, half, replies).answerer.verbalizer.readout
        found = tuple(own[: self.words] for own in readout.cues) if readout else ()
        race = LabelRace(self, search, plain, fits=True)
        if not (found and all(found)):
            log.warning("The replies list no word for some label, so the label words stay.")
            return race.winner()
        taken = {word.casefold() for word in plain.verbalizer.answers}
        both = tuple(
            (*own, *(word for word in more if word.casefold() not in taken))
            for own, more in zip(plain.verbalizer.words, found, strict=True)
        )
        entrants = [race.leader, *race.enter(plain.reading(words=w) for w in (found, both))]
        race.decide(entrants, race.extend(entrants, search.queries_left, len(rows) // 2))
        return race.winner()


def _without_words(prompt: Prompt, search: Search) -> Prompt | None:
    """The prompt with its label words unscored, if they are dear."""
    top, row = scoring(prompt, ()).top, dict.fromkeys(prompt.columns, _USUAL_ROW)
    if not top:
        return None
    bare, backend = (
        prompt.reading(readout=Readout(top=top, words=None)),
        search.board.gateway.backend,
    )
    tokens = [usage_of(backend, form, [row]).input_tokens for form in (prompt, bare)]
    return bare if tokens[0] >= _DEAR * tokens[1] else None


def _read(race: Race, search: Search, queries: int) -> tuple[Examples, Replies | None]:
    """The leader's replies. They also show how the prompt did before it had a readout."""
    rows, prompt = race.rows.first(race.extend([race.leader], queries)), race.leader.prompt
    if not len(rows):
        return rows, None
    (replies,), given = search.evaluator.replies([(prompt, rows.rows)]), search.incumbent
    if isinstance(given, Prompt) and not (given.verbalizer.readout or given.reasoning):
        search.board.note(LabelTrial.of(given, rows, replies))
    return rows, replies
