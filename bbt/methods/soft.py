"""`soft`: CMA-ES from a short real-text prompt, steered by each row's own scores."""

from itertools import count

import numpy as np

from bbt.arrays import Floats
from bbt.methods.aim import Aim, TaskAim
from bbt.methods.base import Method, Search
from bbt.methods.prefix import Prefix
from bbt.methods.soft_settings import SoftSettings
from bbt.methods.strategy import Strategy
from bbt.methods.surrogate import LinearScores, Objective
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Population
from bbt.scoring.calibration import one_thread
from bbt.scoring.trial import Trial, paired

# Model steps a generation. Each costs one call, where fresh slopes cost a population.
_STEPS = 2
# Generations before its pace can be judged, and the fewest in which it has matched a readout.
_TRIAL_GENERATIONS, _WORTHWHILE_GENERATIONS = 3, 8


class Soft(SoftSettings):
    """A scalar loss throws away most of what a call returns: the scores of every row.

    Each generation's scores update a linear model of them, and the mean moves towards that
    model's optimum. Distances are root mean squares of z, and so in units of a layer's scale.
    """

    def for_text(self) -> Method | None:
        return Prefix(**dict(self))

    def least_queries(self, train: int, selection: int) -> int:
        return (1 + self.population + _STEPS) * train + 2 * selection

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return _WORTHWHILE_GENERATIONS * self.least_queries(max(train, 32), 0)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        return self.walk(self.aim(prompt, search), prompt, search, rng)

    def aim(self, prompt: Prompt, search: Search) -> TaskAim:
        return TaskAim(prompt, search, self.sharpness, calibrates=not self.plain)

    def walk(self, aim: Aim, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        walk, step = _Walk(self, aim, prompt, search, rng), aim.queries(self.population + _STEPS, 1)
        rival = search.board.trial(search.incumbent) if search.must_gain else None
        first_loss, best = least_loss, _ = walk.check()
        last_gain = 0
        for generation in count(1):
            if generation - last_gain > self.patience or step > search.queries_left:
                break
            if walk.advance(generation):
                loss, candidate = walk.check()
                if loss < least_loss:
                    least_loss, best, last_gain = loss, candidate, generation
            # It gives up if as much progress again would still not catch the incumbent.
            pair = rival and paired(rival, best)
            if (
                pair
                and generation >= _TRIAL_GENERATIONS
                and 2 * least_loss - first_loss > pair[0].loss
            ):
                break
        return search.board.note(best)


class PTuning(Soft):
    """`soft` on the template's own words, after P-tuning (Liu et al. 2021, arXiv:2103.10385)."""

    text: str = ""
    slots: str = "all"


class _Walk:
    """The search's mean, the scores there, and the means to move it."""

    def __init__(
        self, method: Soft, aim: Aim, prompt: Prompt, search: Search, rng: np.random.Generator
    ) -> None:
        assert prompt.soft
        self._method, self._aim, self._start, self._search = method, aim, prompt.soft, search
        self._subspace = method.subspace(prompt.soft, search, rng)
        self._strategy = Strategy(
            search,
            rng,
            name="points",
            dimension=method.dimension,
            population=method.population,
            sigma=method.sigma,
            steered=True,
        )
        self._objective = Objective(aim, method.penalty / aim.queries(1, 0))
        self._scores = aim.start()
        self._model = LinearScores(method.dimension, *self._scores.shape)
        self._reach = method.step
        self._mean: Floats = np.zeros(method.dimension)

    def advance(self, generation: int) -> bool:
        """Run one generation. Returns whether the mean moved."""
        start, points = self._mean, self._strategy.ask()
        scores = self._score(points)
        with one_thread():
            self._strategy.tell(points, self._objective(self._aim.prepared(scores), points))
            # Differences within the generation, in which the curvature common to all cancels.
            self._model.observe(
                points - points.mean(0), self._aim.prepared(scores - scores.mean(0))
            )
        for step in range(_STEPS):
            self._step(f"target/{generation}/{step}")
        # Where the scores are far from linear, a member can beat every step of the model's.
        self._move_if_better(points, scores)
        self._strategy.move(self._mean)
        return self._mean is not start

    def _step(self, name: str) -> None:
        """Try the model's optimum, within reach. A miss still corrects the model along its way."""
        here = self._aim.prepared(self._scores)
        with one_thread():
            step = self._model.best_point(self._objective, self._mean, here) - self._mean
        step *= min(1.0, self._reach / max(_length(step), 1e-12))
        target = self._search.checkpoint(name, self._mean + step)[None]
        reached = self._score(target)
        with one_thread():
            self._model.observe(target - self._mean, self._aim.prepared(reached) - here)
        growth = 2 if self._move_if_better(target, reached) else 0.5
        self._reach = min(self._method.step, max(self._method.step / 8, growth * self._reach))

    def _move_if_better(self, points: Floats, scores: Floats) -> bool:
        losses = self._objective(self._aim.prepared(scores), points)
        best = int(losses.argmin())
        if losses[best] >= self._objective(self._aim.prepared(self._scores), self._mean):
            return False
        self._model.age(min(1.0, _length(points[best] - self._mean)))
        self._mean, self._scores = points[best], scores[best]
        return True

    def check(self) -> tuple[float, Trial]:
        return self._aim.check(self._population(self._mean[None]), self._scores)

    def _score(self, points: Floats) -> Floats:
        return self._aim.scores(self._population(points))

    def _population(self, points: Floats) -> Population:
        return Population(self._start, self._subspace, points)


def _length(step: Floats) -> float:
    return float(np.sqrt((step**2).mean()))
