"""`soft`: CMA-ES from a short real-text prompt, steered by each row's own scores."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import ClassVar, Self

import numpy as np
from pydantic import Field
from threadpoolctl import ThreadpoolController

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.methods.aims import Aim, LabelAim, TextAim
from bbt.methods.base import Method, Search
from bbt.methods.finals import FINAL_ROWS, final, final_queries
from bbt.methods.strategy import SOFT_NEEDS, Strategy
from bbt.methods.surrogate import LinearScores, Objective
from bbt.prompts.ensemble import Answerer
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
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
    plain: bool = False

    def for_text(self) -> "Soft":
        return _Prefix(**self.model_dump(exclude_unset=True))

    @property
    def makes(self) -> Features:
        return {Feature.SOFT, *[Feature.INNER_SOFT, Feature.CALIBRATION] * (not self.plain)}

    def within(self, holds: Features) -> Self:
        return self.model_copy(update={"plain": self.plain or Feature.INNER_SOFT not in holds})

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        facts, soft = backend.facts, prompt.soft
        if soft is None:
            placement = Placement(
                backend.tokenize(self.text), facts.start_tokens * (not self.plain)
            )
            soft = SoftPrompt.blank(placement, facts.width)
        if Capability.LAYER_INPUT in facts.capabilities and not self.plain:
            soft = soft.grown(len(facts.scales), at_slot=True)
        if not soft.placement.positions:
            raise InputError("soft.text is empty, which leaves nothing to tune on this model.")
        return replace(prompt.by_words().unfitted() if self.plain else prompt.by_words(), soft=soft)

    def least_queries(self, train: int, selection: int) -> int:
        return (1 + self.population + _STEPS) * train + 2 * selection

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return _WORTHWHILE_GENERATIONS * self.least_queries(max(train, 32), 0)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        rival = search.board.trial(search.incumbent) if search.must_gain else None
        aim = LabelAim(prompt, search, self.sharpness, calibrates=not self.plain)
        return search.board.note(self._best(_Walk(self, prompt, search, aim, rng), search, rival))

    def _best(self, walk: "_Walk", search: Search, rival: Trial | None) -> Trial:
        first_loss, best = least_loss, _ = walk.check()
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
        return best


class _Prefix(Soft):
    """For free text: prefix tuning (Li and Liang 2021, arXiv:2101.00190) without gradients."""

    needs: ClassVar[frozenset[Capability]] = SOFT_NEEDS | {Capability.LIKELIHOOD}

    def wanted_rows(self, queries: int) -> int:
        # A row gives one number, and what it teaches of form and style holds for most others.
        return super().wanted_rows(queries) // 8

    def selection_rows(self, wanted_rows: int) -> int:
        return 2 * wanted_rows

    def least_queries(self, train: int, selection: int) -> int:
        return super().least_queries(train, selection) + self.closing_queries(selection)

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return _WORTHWHILE_GENERATIONS * self.least_queries(train, 0)

    def closing_queries(self, selection: int) -> int:
        # Two prompts write for the final's rows, and a judge may mark both.
        return selection + 4 * min(FINAL_ROWS, selection)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        likelihood, rows, given = search.board.likelihood, search.selection, search.incumbent
        assert likelihood
        search.held_back = final_queries(search, min(FINAL_ROWS, len(rows)))
        holder = given.members[0].direct()
        held = likelihood.trial(holder, rows, likelihood.scores([(holder, rows)])[0])
        walk = _Walk(self, prompt, search, TextAim(prompt, search), rng)
        return final(search, [held, self._best(walk, search, held if search.must_gain else None)])


class _Walk:
    """The search's mean, the scores there, and the means to move it."""

    def __init__(
        self, method: Soft, prompt: Prompt, search: Search, aim: Aim, rng: np.random.Generator
    ) -> None:
        assert prompt.soft
        self._method, self._aim, self._start, self._search = method, aim, prompt.soft, search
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
        self._objective = Objective(aim, method.penalty / len(search.train))
        self._scores = aim.start()
        self._model = LinearScores(method.dimension, *self._scores.shape)
        # The model's products are small, and idle BLAS threads would spin against the backend's.
        self._one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")
        self._reach = method.step
        self._mean: Floats = np.zeros(method.dimension)

    def advance(self, generation: int) -> bool:
        """Run one generation. Returns whether the mean moved."""
        start, points = self._mean, self._strategy.ask()
        scores = self._score(points)
        with self._one_thread():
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
        with self._one_thread():
            step = self._model.best_point(self._objective, self._mean, here) - self._mean
        step *= min(1.0, self._reach / max(_length(step), 1e-12))
        target = self._search.checkpoint(name, self._mean + step)[None]
        reached = self._score(target)
        with self._one_thread():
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
