"""`synthesize`: the proposer writes solved rows, and those that the model agrees with are used.

After PromDA (Wang et al. 2022, arXiv:2202.12499), Self-Instruct (arXiv:2212.10560) and
RelationPrompt (Chia et al. 2022, arXiv:2203.09101), none of whose models is trained here.
"""

import logging
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field

from bbt.data.examples import Examples
from bbt.methods import inventing, selection
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.race import Racing, least_queries
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.ensemble import Answerer
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import log_softmax
from bbt.scoring.calibration import log_prior
from bbt.scoring.evaluator import answered
from bbt.scoring.trial import LabelTrial, Trial
from bbt.service.protocol import Capability, GenerateRequest
from bbt.storage import split_commas

log = logging.getLogger(__name__)

_SETS, _FEWEST_WRITTEN = 3, 8
# Queries for each row that is written: its writing, its check, and its part in the rest.
_QUERIES_EACH = 6


class Synthesize(Racing):
    # A later fit would not know the written rows.
    ends_chain: ClassVar[bool] = True

    count: int = Field(96, ge=2, le=10_000)
    labels: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(split_commas)
    ] = ()
    shown: int = Field(6, ge=0, le=50)
    temperature: float = Field(1.0, gt=0, le=2)

    def for_text(self) -> Self:
        return self

    @property
    def needs_proposer(self) -> bool:
        return True

    @property
    def added_labels(self) -> tuple[str, ...]:
        return self.labels

    @property
    def makes(self) -> Features:
        return {Feature.CALIBRATION}

    def least_queries(self, train: int, selection: int) -> int:
        return _QUERIES_EACH * _FEWEST_WRITTEN + least_queries(_SETS)

    def most_queries(self, train: int, selection: int) -> int:
        raced = self.race_queries(_SETS, train + selection)
        return max(self.least_queries(0, 0), _QUERIES_EACH * self.count, 3 * self.count + raced)

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        row, answer = inventing.longest_row(prompt, train)
        demos = Demos((Demo(row, answer),) * self.shown, self.shown)
        return replace(prompt, demos=demos) if self.shown and not prompt.demos else prompt

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        return inventing.longest_request(prompt, train), min(self.count, queries // _QUERIES_EACH)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        count = min(self.count, search.queries_left // _QUERIES_EACH)
        written = inventing.write_rows(prompt, search, count, self.temperature, rng)
        real = (search.selection + search.train).first(self.rows)
        fits = (
            not (prompt.writes or prompt.verbalizer.from_text) and search.facts.gives_probabilities
        )
        checked = self._examined(prompt, real.first(len(real) * fits), written, search, fits=fits)
        skipped = len(checked.rows) - len(written) if checked else 0
        agreed = set(answered(checked.results[skipped:])) if checked else set()
        kept = written.take(
            [i for i in sorted(agreed) if checked and checked.merits[skipped + i] == 1]
        )
        log.info(
            "The proposer wrote %d usable rows, and %d were consistent.", len(written), len(kept)
        )
        if not len(kept):
            return prompt
        spell = prompt.reader.spell
        search.board.written += [(row, spell(kept.answer(i))) for i, row in enumerate(kept.rows)]
        if self.shown and not prompt.demos and Capability.GENERATION in search.facts.capabilities:
            prompt = self._showing(prompt, kept, search, rng, fits=fits)
        trial = fits and self._examined(prompt, real, kept, search, fits=True, share=1)
        return search.board.note(_on_real_rows(trial, len(kept))) if trial else prompt

    def _examined(
        self,
        prompt: Prompt,
        real: Examples,
        written: Examples,
        search: Search,
        *,
        fits: bool,
        share: float = 0.5,
    ) -> Trial | None:
        """On the written rows, after as many real ones as the share of the queries allows."""
        examiner, prompt = search.board.examiner, prompt.unfitted() if fits else prompt
        known = examiner.memory.remembered(prompt, real.rows)
        most = min(len(real), max(known, int(search.queries_left * share)))
        depth = search.deepest(
            most + 1, lambda n: [(prompt, real.first(n - 1) + written)], examiner
        )
        if not (depth and len(written)):
            return None
        rows = real.first(depth - 1) + written
        return examiner.trial(prompt, rows, examiner.scores([(prompt, rows)])[0], fits=fits)

    def _showing(
        self,
        prompt: Prompt,
        kept: Examples,
        search: Search,
        rng: np.random.Generator,
        *,
        fits: bool,
    ) -> Prompt:
        sets = (selection.at_random(kept.targets, self.shown, rng) for _ in range(_SETS))
        shown = (
            Demos(
                tuple(
                    Demo(kept.rows[i], kept.answer(i), written=True)
                    for i in rng.permutation(own).tolist()
                ),
                len(own),
            )
            for own in sets
        )
        race = open_race(self, search, prompt)
        # Real rows cannot show what a label gains that has none, and only examples teach it here.
        defended = fits or not self.labels
        field = race.enter(replace(prompt, demos=demos) for demos in shown)
        race.heat(field, max(0, search.queries_left - len(kept)) // (1 + fits), defended=defended)
        return race.leader.prompt if fits else race.winner()


def _on_real_rows(trial: Trial, written: int) -> Trial:
    """With the classes' shares of those rows, as every trial of a run has."""
    prompt, real = trial.answerer.members[0], trial.rows.first(len(trial.rows) - written)
    if not (calibration := prompt.verbalizer.calibration):
        return trial
    labels = len(calibration.bias)
    shift = log_prior(real.targets, labels) - log_prior(trial.rows.targets, labels)
    results = log_softmax(trial.results[: len(real)] + shift)
    return LabelTrial(prompt.reading(calibration=calibration.shifted(shift)), real, results)
