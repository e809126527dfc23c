"""`soft`: CMA-ES from a short real-text prompt, steered by each row's own scores."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import ClassVar

import numpy as np
from pydantic import Field
from threadpoolctl import ThreadpoolController

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.methods.base import Method, Search
from bbt.methods.strategy import SOFT_NEEDS, Strategy
from bbt.methods.surrogate import LinearScores, Objective
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.scoring.calibration import centre, fit_calibration, log_prior, temper
from bbt.scoring.losses import cross_entropy
from bbt.scoring.trial import Trial, paired
from bbt.service.protocol import Backend, Capability

# Model steps a generation. Each costs one call, where fresh slopes cost a population.
_STEPS = 2
# Generations before its pace can be judged, and the fewest in which it has matched a readout.
_TRIAL_GENERATIONS, _WORTHWHILE_GENERATIONS = 3, 8


class Soft(Method):
    """A scalar loss throws away most of what a call returns: the scores of every row.

    Each generation's scores update a linear model of them, and the mean moves towards that
    model's optimum. Distances are root mean squares of z, and so in units of a layer's scale.
    """

    needs: ClassVar[frozenset[Capability]] = SOFT_NEEDS

    text: str = "Consider the following text:\n"
    dimension: int = Field(500, ge=2, le=5000)
    population: int = Field(20, ge=4, le=1000)
    sigma: float = Field(0.1, gt=0)
    step: float = Field(0.2, gt=0)
    sharpness: float = Field(0.3, gt=0)
    penalty: float = Field(10.0, gt=0)
    patience: int = Field(8, ge=1)

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        facts, soft = backend.facts, prompt.soft
        if soft is None:
            placement = Placement(backend.tokenize(self.text), facts.start_tokens)
            soft = SoftPrompt.blank(placement, facts.width)
        if Capability.LAYER_INPUT in facts.capabilities:
            soft = soft.grown(len(facts.scales), at_slot=True)
        if not soft.placement.positions:
            raise InputError("soft.text is empty, which leaves nothing to tune on this model.")
        return replace(prompt.by_words(), soft=soft)

    def least_queries(self, train: int, selection: int) -> int:
        return (1 + self.population + _STEPS) * train + 2 * selection

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return _WORTHWHILE_GENERATIONS * self.least_queries(max(train, 32), 0)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        walk = _Walk(self, prompt, search, rng)
        first_loss, best = least_loss, _ = walk.check()
        rival = search.board.trial(search.incumbent) if search.must_gain else None
        last_gain = 0
        for generation in count(1):
            if generation - last_gain > self.patience or not search.affords(
                train=self.population + _STEPS, selection=1
            ):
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


class _Walk:
    """The search's mean, the scores there, and the means to move it."""

    def __init__(
        self, method: Soft, prompt: Prompt, search: Search, rng: np.random.Generator
    ) -> None:
        assert prompt.soft
        self._method, self._prompt, self._start, self._search = method, prompt, prompt.soft, search
        layers, positions, width = prompt.soft.offsets.shape
        scales = search.facts.scales[:layers]
        self._subspace = Subspace(
            int(rng.integers(2**63)), method.dimension, positions, width, scales
        )
        self._strategy = Strategy(
            search,
            rng,
            name="points",
            dimension=method.dimension,
            population=method.population,
            sigma=method.sigma,
            steered=True,
        )
        train, labels = search.train, len(prompt.verbalizer.labels)
        prior = log_prior(train.targets, labels)
        self._objective = Objective(
            train.targets, prior, method.sharpness, method.penalty / len(train)
        )
        self._model = LinearScores(method.dimension, len(train), labels)
        # The model's products are small, and idle BLAS threads would spin against the backend's.
        self._one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")
        self._reach = method.step
        self._mean: Floats = np.zeros(method.dimension)
        self._scores = search.evaluator.scores(prompt, train.rows)

    def advance(self, generation: int) -> bool:
        """Run one generation. Returns whether the mean moved."""
        start, points = self._mean, self._strategy.ask()
        scores = self._score(points)
        with self._one_thread():
            self._strategy.tell(points, self._objective(centre(scores), points))
            # Differences within the generation, in which the curvature common to all cancels.
            self._model.observe(points - points.mean(0), centre(scores - scores.mean(0)))
        for step in range(_STEPS):
            self._step(f"target/{generation}/{step}")
        # Where the scores are far from linear, a member can beat every step of the model's.
        self._move_if_better(points, scores)
        self._strategy.move(self._mean)
        return self._mean is not start

    def _step(self, name: str) -> None:
        """Try the model's optimum, within reach. A miss still corrects the model along its way."""
        here = centre(self._scores)
        with self._one_thread():
            step = self._model.best_point(self._objective, self._mean, here) - self._mean
        step *= min(1.0, self._reach / max(_length(step), 1e-12))
        target = self._search.checkpoint(name, self._mean + step)[None]
        reached = self._score(target)
        with self._one_thread():
            self._model.observe(target - self._mean, centre(reached) - here)
        growth = 2 if self._move_if_better(target, reached) else 0.5
        self._reach = min(self._method.step, max(self._method.step / 8, growth * self._reach))

    def _move_if_better(self, points: Floats, scores: Floats) -> bool:
        losses = self._objective(centre(scores), points)
        best = int(losses.argmin())
        if losses[best] >= self._objective(centre(self._scores), self._mean):
            return False
        self._model.age(min(1.0, _length(points[best] - self._mean)))
        self._mean, self._scores = points[best], scores[best]
        return True

    def check(self) -> tuple[float, Trial]:
        """The selection loss and trial of the mean, calibrated on the training rows."""
        search = self._search
        population = Population(self._start, self._subspace, self._mean[None])
        scores = search.evaluator.population(self._prompt, population, search.selection.rows)[0]
        # The search has fitted the training rows, so they overstate how sure the prompt can be.
        calibration = temper(
            fit_calibration(self._scores, search.train.targets),
            self._objective.log_prior,
            scores,
            search.selection.targets,
        )
        prompt = replace(self._prompt, soft=population.member(0)).reading(calibration=calibration)
        loss = float(cross_entropy(calibration.apply(scores), search.selection.targets))
        return loss, Trial(prompt, search.selection, prompt.verbalizer.read(scores))

    def _score(self, points: Floats) -> Floats:
        population = Population(self._start, self._subspace, points)
        return self._search.evaluator.population(self._prompt, population, self._search.train.rows)


def _length(step: Floats) -> float:
    return float(np.sqrt((step**2).mean()))
