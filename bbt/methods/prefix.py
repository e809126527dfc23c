"""`soft` for free text: prefix tuning (Li and Liang 2021, arXiv:2101.00190) without gradients."""

from dataclasses import replace
from itertools import count, cycle
from typing import ClassVar

import numpy as np

from bbt.arrays import Floats
from bbt.methods.base import Search
from bbt.methods.finals import FINAL_ROWS, final, final_queries
from bbt.methods.soft_settings import SoftSettings
from bbt.methods.strategy import SOFT_NEEDS
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Population
from bbt.scoring.trial import Trial
from bbt.service.protocol import Capability

_ROWS_A_STEP = 2
_STEPS_A_CHECK, _SELECTION_ROWS, _MOST_ROWS = 12, 32, 2000
_TRIAL_CHECKS, _WORTHWHILE_CHECKS = 2, 4
# As a share of the longest step, and its factor from one step to the next.
_FIRST_LENGTH, _GROWTH = 0.25, 1.15


class Prefix(SoftSettings):
    """A row gives one number, and rows agree little on which way is better. A fixed few would be
    overfitted, so each step tries a new population on new rows.
    """

    needs: ClassVar[frozenset[Capability]] = SOFT_NEEDS | {Capability.LIKELIHOOD}

    def wanted_rows(self, queries: int) -> int:
        return _MOST_ROWS

    def selection_rows(self, wanted_rows: int) -> int:
        return _SELECTION_ROWS

    def least_queries(self, train: int, selection: int) -> int:
        return self._step_queries + selection + self.closing_queries(selection)

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return _WORTHWHILE_CHECKS * _STEPS_A_CHECK * self._step_queries

    def closing_queries(self, selection: int) -> int:
        # The last check. Two prompts then write for the final's rows, and a judge may mark both.
        return selection + 4 * min(FINAL_ROWS, selection)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        likelihood, rows = search.board.likelihood, search.selection
        assert likelihood and prompt.soft
        search.held_back = final_queries(search, len(rows))
        holder, start = search.incumbent.members[0].direct(), prompt.soft
        held = likelihood.trial(holder, rows, likelihood.scores([(holder, rows)])[0])
        subspace, descent = self.subspace(start, search, rng), _Descent(self, search, rng)

        def check() -> Trial:
            soft = Population(start, subspace, descent.mean[None])
            marks = likelihood.marks(likelihood.population(prompt, soft, rows).ravel())
            return likelihood.trial(replace(prompt, soft=soft.member(0)), rows, marks)

        trials, order = list[Trial](), cycle(rng.permutation(len(search.train)).tolist())
        for step in count(1):
            batch = search.train.take([next(order) for _ in range(_ROWS_A_STEP)])
            soft = Population(start, subspace, descent.ask())
            descent.tell(
                likelihood.population(prompt, soft, batch).mean(axis=(1, 2)), f"step/{step}"
            )
            last = search.queries_left < self._step_queries + 2 * len(rows)
            if last or not step % _STEPS_A_CHECK:
                trials.append(check())
                best = int(np.argmin([round(trial.loss, 9) for trial in trials]))
                behind = len(trials) >= _TRIAL_CHECKS and trials[best].loss > held.loss
                if last or len(trials) - best > self.patience or (search.must_gain and behind):
                    break
        return final(search, [held, trials[best]])

    @property
    def _step_queries(self) -> int:
        return (2 + self.population) * _ROWS_A_STEP


class _Descent:
    """An evolution strategy. It moves along the population's moves, weighted by their gains.

    The last step is tried again on the new rows, forwards and back. That shows whether it fell
    short or went too far, and sets the next one's length.
    """

    def __init__(self, settings: SoftSettings, search: Search, rng: np.random.Generator) -> None:
        self._settings, self._search, self._rng = settings, search, rng
        self.mean: Floats = np.zeros(settings.dimension)
        self._step: Floats = np.zeros(settings.dimension)
        self._moves = np.empty(0)
        self._length = _FIRST_LENGTH * settings.step

    def ask(self) -> Floats:
        shape = self._settings.population, self._settings.dimension
        self._moves = self._settings.sigma * self._rng.standard_normal(shape)
        return self.mean + np.vstack([self._step, -self._step, self._moves])

    def tell(self, scores: Floats, name: str) -> None:
        """`scores` are those of `ask`'s points."""
        onward, back, *members = scores
        self._length = min(self._settings.step, self._length * _GROWTH ** np.sign(onward - back))
        direction = (members - np.mean(members)) @ self._moves
        step = self._length * direction / (np.sqrt((direction**2).mean()) or 1)
        self._step = self._search.checkpoint(name, step)
        self.mean = self.mean + self._step
