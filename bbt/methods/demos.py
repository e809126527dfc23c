"""`demos`: which solved examples to show, in what order and format."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Annotated, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from bbt.arrays import Floats, Ints
from bbt.data.examples import Examples
from bbt.data.split import text_keys
from bbt.methods import selection
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.race import Entrant, Race, Racing, field_size, least_queries
from bbt.prompts.demos import Demo, Demos
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import index_of
from bbt.scoring.calibration import log_prior
from bbt.scoring.evaluator import answered
from bbt.storage import split_commas

log = logging.getLogger(__name__)

Source = Literal["nearest", "overlap", "diversity", "random", "perplexity"]
_FEWEST_CANDIDATES = 2
_FIRST_HEAT_SHARE = 0.6
# Fixed sets come from this many rows, since their similarities are held as a square.
_CHOICE_ROWS = 512
_SURPRISE_ROWS = 64
_ORDERS, _ORDER_ROWS = 4, 16
# The longest of a class would cost the most and teach no more.
_KEPT_SHARE = 0.9


class Demonstrations(Racing):
    count: int = Field(8, ge=1, le=200)
    candidates: int = Field(12, ge=1, le=200)
    variants: int = Field(8, ge=0, le=200)
    sources: Annotated[tuple[Source, ...], BeforeValidator(split_commas)] = Field(
        get_args(Source), min_length=1
    )
    pool: int = Field(2000, ge=2, le=50_000)
    max_example_length: int = Field(2000, ge=1)

    def for_text(self) -> "Demonstrations":
        return _TextDemonstrations(**dict(self))

    @property
    def makes(self) -> Features:
        return {Feature.NEAREST} if "nearest" in self.sources else set()

    def within(self, holds: Features) -> Self:
        return self.model_copy(
            update={
                "sources": tuple(
                    s for s in self.sources if s != "nearest" or Feature.NEAREST in holds
                )
                or self.sources
            }
        )

    def wanted_rows(self, queries: int) -> int:
        return max(self.rows, self.pool)

    def least_queries(self, train: int, selection: int) -> int:
        return least_queries(_FEWEST_CANDIDATES, 8)

    def most_queries(self, train: int, selection: int) -> int:
        heats = (self.race_queries(n, train + selection) for n in (self.candidates, self.variants))
        return _SURPRISE_ROWS + sum(heats)

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        pool = self.usable(train)
        rows = np.argsort(-_lengths(pool), kind="stable")[: self.count].tolist()
        words = prompt.reader.choices
        label = words.index(max(words, key=len)) if words else None
        answers = [pool.answer(i) if label is None else label for i in rows]
        shown = Demos(tuple(map(Demo, pool.take(rows).rows, answers)), len(rows))
        return replace(prompt, demos=shown) if rows else prompt

    def usable(self, train: Examples) -> Examples:
        """Distinct rows that are short enough to show."""
        train = train.first(self.pool)
        lengths, keep = _lengths(train), np.zeros(len(train), bool)
        for label in np.unique(train.targets):
            own = train.targets == label
            keep[own] = lengths[own] <= np.quantile(lengths[own], _KEPT_SHARE, method="higher")
        keep &= (lengths > 0) & (lengths <= self.max_example_length)
        firsts = {key: i for i, key in reversed(list(enumerate(text_keys(train))))}
        return train.take([i for i in sorted(firsts.values()) if keep[i]])

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        pool = self.usable(search.train)
        if not len(pool):
            log.warning("No row is within demos.max_example_length, so none is shown.")
            return prompt
        race, queries = open_race(self, search, prompt), search.queries_left
        maker = _Maker(self, prompt, pool, search, rng)
        variants = field_size(int(queries * (1 - _FIRST_HEAT_SHARE)), self.variants)
        keep = int(queries * (1 - _FIRST_HEAT_SHARE)) if variants >= 2 else 0
        count = max(field_size(queries - keep, self.candidates), _FEWEST_CANDIDATES)
        sets = islice(maker.sets(queries), min(count, self.candidates))
        entrants = race.enter(replace(prompt, demos=demos) for demos in sets)
        race.heat(entrants, search.queries_left - keep)
        best = next((e.prompt.demos for e in race.standings if e in entrants), None)
        if keep and best:
            # Of a set that lost, only the other format is worth such long queries.
            variants = variants if race.leader in entrants else 1
            others = [
                replace(prompt, demos=d) for d in islice(maker.variants(best, race), variants)
            ]
            race.heat(race.enter(others) + race.standings[1:2], search.queries_left)
        return race.winner()


class _TextDemonstrations(Demonstrations):
    # They show the form of an answer, which nothing else does as well.
    share: ClassVar[int] = 50


class _Maker:
    """Makes candidates, the likeliest to win first, since a small budget races only a few."""

    def __init__(
        self,
        method: Demonstrations,
        prompt: Prompt,
        pool: Examples,
        search: Search,
        rng: np.random.Generator,
    ) -> None:
        self._method, self._prompt, self._search, self._rng = method, prompt, search, rng
        self._all = tuple(map(Demo, pool.rows, map(pool.answer, range(len(pool)))))
        self._choice = pool.first(_CHOICE_ROWS)
        self._count = min(method.count, len(pool))

    def sets(self, queries: int) -> Iterator[Demos]:
        sources, count, targets = self._method.sources, self._count, self._choice.targets
        half = max(1, count // 2)
        if "nearest" in sources:
            yield Demos(self._all, count, "similar_last")
        if "overlap" in sources:
            yield self._fixed(selection.by_overlap(self._similarity, targets, count))
        if "nearest" in sources:
            yield Demos(self._all, half, "similar_last")
        if "diversity" in sources:
            yield self._fixed(selection.by_diversity(self._similarity, targets, count))
        if "random" in sources:
            yield self._fixed(selection.at_random(targets, count, self._rng))
        if "perplexity" in sources:
            yield from self._by_perplexity(min(_SURPRISE_ROWS, max(count, queries // 10)))
        while "random" in sources:
            for size in (half, count):
                yield self._fixed(selection.at_random(targets, size, self._rng))

    def variants(self, best: Demos, race: Race) -> Iterator[Demos]:
        yield replace(best, inline=True)
        if best.order != "given":
            yield replace(best, order="similar_first")
            yield replace(best, count=max(1, best.count // 2))
            return
        if "nearest" in self._method.sources:
            yield replace(best, order="similar_last")
        if not self._prompt.writes:
            yield from self._by_entropy(best, race)
        while True:
            yield self._swapped(best)

    @cached_property
    def _similarity(self) -> Floats:
        return index_of(self._choice.rows).similarity(self._choice.rows)

    def _fixed(self, rows: list[int]) -> Demos:
        """Shuffled, since a model would copy labels that come in turn."""
        return Demos(tuple(self._all[i] for i in self._rng.permutation(rows)), len(rows))

    def _by_perplexity(self, rows: int) -> Iterator[Demos]:
        sample, prompt, search = self._choice.first(rows), self._prompt, self._search
        examiner = search.board.likelihood or search.board.examiner
        if search.deepest(1, lambda _: [(prompt, sample)], examiner) < 1:
            return
        (scores,) = examiner.scores([(prompt, sample)])
        if kept := answered(scores):
            targets = sample.targets[kept]
            surprise = -examiner.trial(prompt, sample, scores, fits=False).closeness[kept]
            for high in (True, False):
                chosen = selection.by_perplexity(surprise, targets, self._count, high=high)
                yield self._fixed([kept[i] for i in chosen])

    def _by_entropy(self, best: Demos, race: Race) -> Iterator[Demos]:
        """The order under which the answers vary most like the labels (Lu et al. 2022)."""
        places = (self._rng.permutation(best.count) for _ in range(_ORDERS))
        orders = (replace(best, examples=tuple(best.examples[i] for i in p)) for p in places)
        entrants = race.enter(replace(self._prompt, demos=order) for order in orders)
        depth = race.extend(entrants, min(_ORDERS * _ORDER_ROWS, self._search.queries_left // 4))

        prior = log_prior(self._search.train.targets, len(self._prompt.verbalizer.labels))

        def divergence(entrant: Entrant) -> float:
            """From the classes' shares. Where those are even, the least is the most entropy."""
            shares = np.exp(race.used(entrant, depth).results).sum(axis=0) + 1e-9
            shares /= shares.sum()
            return round(float(shares @ (np.log(shares) - prior)), 9)

        if chosen := min(entrants, key=divergence).prompt.demos:
            yield chosen

    def _swapped(self, best: Demos) -> Demos:
        """With a quarter of the examples replaced by others of their classes."""
        examples = list(best.examples)
        for place in self._rng.permutation(best.count)[: max(1, best.count // 4)]:
            others = (demo for demo in self._all if demo not in examples)
            alike = [d for d in others if self._prompt.writes or d.answer == examples[place].answer]
            if alike:
                examples[place] = alike[self._rng.integers(len(alike))]
        return replace(best, examples=tuple(examples))


def _lengths(examples: Examples) -> Ints:
    answers = [solution.answers[0] for solution in examples.solutions] or [""] * len(examples)
    pairs = zip(examples.rows, answers, strict=True)
    return np.array([len(answer) + sum(map(len, row.values())) for row, answer in pairs], int)
