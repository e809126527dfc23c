"""`bbt` (Sun et al. 2022, arXiv:2201.03514) and `bbtv2` (arXiv:2205.11200), at their settings."""

from dataclasses import replace
from itertools import count
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from bbt.arrays import Floats
from bbt.errors import InputError
from bbt.methods.base import Method, Search
from bbt.methods.strategy import SOFT_LIBRARIES, SOFT_NEEDS, Strategy
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.scoring.losses import cross_entropy, hinge
from bbt.service.protocol import Backend, Capability

_FIRST_FILLER_TOKEN = 1000


class Bbt(Method):
    """CMA-ES over z, where the prompt's embeddings are p0 + Az."""

    needs: ClassVar[frozenset[Capability]] = SOFT_NEEDS
    libraries: ClassVar[tuple[str, ...]] = SOFT_LIBRARIES

    tokens: int = Field(50, ge=1, le=500)
    dimension: int = Field(500, ge=2, le=5000)
    population: int = Field(20, ge=4, le=1000)
    alpha: float = Field(1.0, gt=0)
    sigma: float = Field(1.0, gt=0)
    calls: int = Field(8000, ge=1)
    select_every: int = Field(100, ge=1)
    loss: Literal["auto", "cross_entropy", "hinge"] = "auto"
    first: bool = False

    @property
    def makes(self) -> Features:
        return {
            Feature.SOFT,
            *[Feature.INNER_SOFT] * (not self.first or Capability.LAYER_INPUT in self.needs),
        }

    def within(self, holds: Features) -> Self:
        return self.model_copy(update={"first": self.first or Feature.INNER_SOFT not in holds})

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        facts, soft = backend.facts, prompt.soft
        if soft is None:
            filler = range(_FIRST_FILLER_TOKEN, _FIRST_FILLER_TOKEN + self.tokens)
            placement = Placement(
                tuple(i % facts.vocabulary for i in filler), facts.start_tokens * (not self.first)
            )
            soft = SoftPrompt.blank(placement, facts.width)
        if not soft.placement.tokens:
            raise InputError("This method needs prompt tokens, and the stage before it has none.")
        deep = Capability.LAYER_INPUT in self.needs
        return replace(prompt.by_words(), soft=soft.grown(len(facts.scales) if deep else 1))

    def least_queries(self, train: int, selection: int) -> int:
        return self.population * train + selection

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        assert prompt.soft
        start = prompt.soft
        layers = len(start.offsets) if Capability.LAYER_INPUT in self.needs else 1
        turns = [_Layer(self, search, start, layer, rng) for layer in range(layers)]
        current = start
        best_merit, best = (-np.inf, -np.inf), prompt
        for generation in count():
            turn = turns[generation % layers]
            points = turn.strategy.ask()
            population = Population(turn.without(current, start), turn.subspace, points)
            scores = search.evaluator.population(prompt, population, search.train.rows)
            losses = self._losses(prompt, scores, search)
            turn.strategy.tell(points, losses)
            current = turn.keep_best(current, population, losses, generation)
            calls = (generation + 1) * self.population
            last = calls + self.population > self.calls or (
                search.queries(self.population, 2) > search.queries_left
            )
            if last or calls % self.select_every < self.population:
                candidate = replace(prompt, soft=current)
                if (merit := _merit(candidate, search)) > best_merit:
                    best_merit, best = merit, candidate
            if last:
                break
        return best

    def _losses(self, prompt: Prompt, scores: Floats, search: Search) -> Floats:
        pairs = len(prompt.template.columns) > 1
        loss = hinge if self.loss == "hinge" or (self.loss == "auto" and pairs) else cross_entropy
        return loss(prompt.verbalizer.read(scores), search.train.targets)


class BbtV2(Bbt):
    """An offset before every layer, each with its own A and CMA-ES. They take turns, bottom up."""

    needs: ClassVar[frozenset[Capability]] = Bbt.needs | {Capability.LAYER_INPUT}

    alpha: float = Field(0.2, gt=0)
    sigma: float = Field(0.2, gt=0)


class _Layer:
    """One layer's subspace, strategy and best loss."""

    def __init__(
        self, method: Bbt, search: Search, start: SoftPrompt, layer: int, rng: np.random.Generator
    ) -> None:
        self._layer, self._search = layer, search
        self._best_loss = np.inf
        # A's deviation is alpha * std / (sqrt(d) * sigma); Subspace divides by sqrt(d).
        scale = method.alpha * search.facts.scales[layer] / method.sigma
        self.subspace = Subspace(
            seed=int(rng.integers(2**63)),
            dimension=method.dimension,
            positions=len(start.placement.tokens),
            width=search.facts.width,
            scales=(scale,),
            first_layer=layer,
        )
        self.strategy = Strategy(
            search,
            rng,
            name=f"layer {layer}",
            dimension=method.dimension,
            population=method.population,
            sigma=method.sigma,
        )

    def without(self, current: SoftPrompt, start: SoftPrompt) -> SoftPrompt:
        """The other layers at their best, and this one where it started."""
        return self._with(current, start.offsets[self._layer])

    def keep_best(
        self, current: SoftPrompt, population: Population, losses: Floats, generation: int
    ) -> SoftPrompt:
        if losses.min() >= self._best_loss:
            return current
        self._best_loss = float(losses.min())
        offsets = population.member(int(losses.argmin())).offsets[self._layer]
        return self._with(current, self._search.checkpoint(f"best/{generation}", offsets))

    def _with(self, soft: SoftPrompt, offsets: Floats) -> SoftPrompt:
        changed = soft.offsets.copy()
        changed[self._layer] = offsets
        return replace(soft, offsets=changed)


def _merit(prompt: Prompt, search: Search) -> tuple[float, float]:
    """The metric on the selection rows, with the loss to break its many ties."""
    logprobs = prompt.verbalizer.read(search.evaluator.scores(prompt, search.selection.rows))
    score = search.metric.score(logprobs, search.selection.targets)
    loss = float(cross_entropy(logprobs, search.selection.targets))
    return score if search.metric.higher_is_better else -score, -loss
