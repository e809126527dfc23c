"""`verbalizer`: leaves the prompt's text alone, and learns which tokens stand for which label."""

import logging
from typing import ClassVar

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.calibrate import BLANK_ROWS, FEW_ROWS, Calibrate
from bbt.methods.race import RACE_ROWS, Race, Racing
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.readout import Readout
from bbt.scoring.evaluator import request_for
from bbt.scoring.trial import Trial, fitted
from bbt.scoring.words import MOST_WORDS
from bbt.service.gateway import estimate
from bbt.service.protocol import Backend

log = logging.getLogger(__name__)

_FEWEST_QUERIES = 16
_USUAL_ROW = " ".join(["word"] * 50)
# Label words that multiply a query's tokens by this much are not worth scoring beside a list.
_DEAR = 1.9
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

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        most = backend.facts.top_tokens
        top = most if self.top is None else min(self.top, most)
        forms = [prompt.reading(readout=Readout(top=top, words=words)) for words in ((), None)]
        row = dict.fromkeys(prompt.columns, _USUAL_ROW)
        if top and self.readout:
            scored, bare = (estimate(backend, request_for(form, [row])).tokens for form in forms)
            return forms[scored >= _DEAR * bare].unfitted()
        return forms[0].unfitted()

    def least_queries(self, train: int, selection: int) -> int:
        return min(train + selection, _FEWEST_QUERIES) * self._calls

    def most_queries(self, train: int, selection: int) -> int:
        rows = min(self.rows, train + selection)
        return rows * self._calls + BLANK_ROWS * (rows < FEW_ROWS)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        race = Race(self, search, prompt)
        depth = race.extend([race.leader], search.queries_left // self._calls)
        given, rows = search.incumbent, race.rows.first(depth)
        if not depth:
            return given
        (replies,) = search.evaluator.replies([(prompt, rows.rows)])
        scored = not request_for(prompt, ()).top_only
        if scored and isinstance(given, Prompt) and not given.verbalizer.readout:
            search.board.note(Trial.of(given, rows, replies))
        if not self.readout:
            return self._with_words(prompt, rows, search)
        if scored and prompt.verbalizer.is_worded and len(race.rows) < FEW_ROWS:
            calibrated = Calibrate().fit(prompt.by_words(), rows, search, rng, replies.scores)
            return search.board.note(Trial.of(calibrated, rows, replies))
        return search.board.note(race.trial(race.leader, depth))

    @property
    def _calls(self) -> int:
        return 1 if self.readout else 1 + _WORD_SETS

    def _with_words(self, prompt: Prompt, rows: Examples, search: Search) -> Answerer:
        """Words are found on the rows' second half, since a race begins with the first."""
        plain, half = prompt.by_words(), rows.take(range(len(rows) // 2, len(rows)))
        (replies,) = search.evaluator.replies([(prompt, half.rows)])
        readout = fitted(prompt, half, replies).answerer.verbalizer.readout
        found = tuple(own[: self.words] for own in readout.cues) if readout else ()
        race = Race(self, search, plain, fits=True)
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
