"""`ape`: a model proposes instructions, and they are raced (Zhou et al. 2022, arXiv:2211.01910)."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods import proposals
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.instructing import TRIES, Brief, Instructing, Writer
from bbt.methods.proposals import Solved
from bbt.methods.race import field_size, least_queries
from bbt.methods.settings import Texts
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.template import Rendered
from bbt.service.protocol import Capability, GenerateRequest

log = logging.getLogger(__name__)

_FEWEST_CANDIDATES = 3
_FIRST_HEAT_SHARE = 2 / 3
_PARENTS = 3

Way = Callable[[Sequence[Solved]], Rendered]


class Ape(Instructing):
    candidates: int = Field(24, ge=0, le=500)
    resamples: int = Field(8, ge=0, le=500)
    rounds: int = Field(2, ge=1, le=20)
    instructions: Texts = ()

    @property
    def needs_proposer(self) -> bool:
        return bool(self.candidates or (self.resamples and self.rounds > 1))

    def least_queries(self, train: int, selection: int) -> int:
        written = min(self.candidates, _FEWEST_CANDIDATES)
        return TRIES * written + least_queries(written + len(self.instructions))

    def most_queries(self, train: int, selection: int) -> int:
        first = self.race_queries(self.candidates + len(self.instructions), train + selection)
        later = self.resamples and self.race_queries(self.resamples, train + selection)
        written = TRIES * (self.candidates + (self.rounds - 1) * self.resamples)
        return max(self.least_queries(0, 0), written + first + (self.rounds - 1) * later)

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        texts = (super().largest(prompt, train).instruction, *self.instructions)
        return replace(prompt, instruction=max(texts, key=len))

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        examples = proposals.longest_examples(prompt, train, self.examples)
        text = proposals.reworded(prompt, self.largest(prompt, train).instruction, examples)
        request = GenerateRequest((text,), self.room(prompt))
        return request, TRIES * sum(self.sizes(queries))

    def sizes(self, queries: int) -> list[int]:
        """How many candidates each round writes."""
        rest = queries * (1 - _FIRST_HEAT_SHARE) / max(1, self.rounds - 1)
        resamples = field_size(int(rest), self.resamples)
        later = [resamples] * (self.rounds - 1) if resamples >= min(2, self.resamples) > 0 else []
        own = len(self.instructions)
        first = int(queries * (_FIRST_HEAT_SHARE if later else 1))
        fitting = field_size(first, self.candidates + own) - own
        return [max(fitting, min(self.candidates, _FEWEST_CANDIDATES)), *later]

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        race, sizes = open_race(self, search, prompt), self.sizes(search.queries_left)
        writer = Writer(self, prompt, search, rng, self.instructions)

        def write(count: int, ways: Sequence[Way], refused: Inputs = ()) -> list[str]:
            def brief(number: int) -> Brief:
                shown = proposals.draw_examples(prompt, search.train, self.examples, rng, refused)
                return ways[number % len(ways)](shown), shown

            return writer.write(count, brief) if ways else []

        own = [text for text in self.instructions if self.is_short(text)]
        found = own + write(sizes[0], _first_ways(prompt, search))
        if not found:
            log.warning("ape has no new instruction to try, so the prompt stays as it is.")
        for turn, size in enumerate(sizes):
            if turn:
                parents = [e.prompt.instruction for e in race.standings if e.prompt.instruction]
                ways = [partial(proposals.reworded, prompt, text) for text in parents[:_PARENTS]]
                found = write(size, ways, race.refused)
            entrants = race.enter(replace(prompt, instruction=text) for text in found)
            # Early rounds judge on few rows, so the runners-up get a second chance.
            again = race.standings[1 : 1 + max(_PARENTS, size - len(entrants))]
            again = [e for e in again if self.is_short(e.prompt.instruction)]
            later = len(sizes) - 1 - turn
            share = 1 / (later + 1) if turn or not later else _FIRST_HEAT_SHARE
            queries = int((search.queries_left - TRIES * sum(sizes[turn + 1 :])) * share)
            defended = self.is_short(race.leader.prompt.instruction)
            race.heat(entrants + again, queries, defended=defended)
        return race.winner()


def _first_ways(prompt: Prompt, search: Search) -> list[Way]:
    """Induced from examples, by infilling too where that is on offer, and from the user's."""
    ways: list[Way] = [partial(proposals.forward, prompt)] * 2
    if search.proposer and Capability.MASK_FILLING in search.proposer.backend.facts.capabilities:
        ways.insert(1, proposals.infilled)
    return ways + [partial(proposals.reworded, prompt, prompt.instruction)] * bool(
        prompt.instruction
    )
