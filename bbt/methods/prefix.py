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

# Two are the fewest whose agreement can be measured.
_ROWS_A_STEP = 2
_STEPS_A_CHECK, _SELECTION_ROWS, _MOST_ROWS = 12, 32, 2000
_TRIAL_CHECKS, _WORTHWHILE_CHECKS = 2, 4
_LEAST_SHARE = 0.1
# The weight of one step in the running estimates.
_RECENT = 0.1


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
        search.held_back = final_queries(search, min(FINAL_ROWS, len(rows)))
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
            descent.tell(likelihood.population(prompt, soft, batch)[..., 0], f"mean/{step}")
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
        return (1 + self.population) * _ROWS_A_STEP


class _Descent:
    """An evolution strategy whose step is Newton's, with all that it needs measured on the way.

    A random move of size sigma loses `curvature` on average. Of the differences between members,
    the share `shared / spread` holds for other rows too. With members z + sigma * e_i whose scores
    differ from their mean by d_i, the best step is sigma * share * sum(d_i e_i) / (2 curvature).
    """

    def __init__(self, settings: SoftSettings, search: Search, rng: np.random.Generator) -> None:
        self._settings, self._search, self._rng = settings, search, rng
        self.mean: Floats = np.zeros(settings.dimension)
        self._moves = np.empty(0)
        self._estimates, self._weight = np.zeros(3), 0.0

    def ask(self) -> Floats:
        """The mean, then the population."""
        settings = self._settings
        self._moves = settings.sigma * self._rng.standard_normal(
            (settings.population, settings.dimension)
        )
        return np.vstack([self.mean, self.mean + self._moves])

    def tell(self, scores: Floats, name: str) -> None:
        """`scores` are (1 + members, rows)."""
        deviations = scores[1:] - scores[1:].mean(axis=0)
        gains = deviations.mean(axis=1)
        seen = [(scores[0] - scores[1:]).mean(), deviations.prod(axis=1).mean(), (gains**2).mean()]
        self._estimates += _RECENT * (np.array(seen) - self._estimates)
        self._weight += _RECENT * (1 - self._weight)
        curvature, shared, spread = self._estimates / self._weight
        step = np.clip(shared / (spread or 1), _LEAST_SHARE, 1) * gains @ self._moves
        # The floor keeps a step within reach where no curvature shows.
        step /= max(2 * curvature, np.sqrt((step**2).mean()) / self._settings.step, 1e-12)
        self.mean = self._search.checkpoint(name, self.mean + step)
