"""Searches that change the leader a little in each round, and race the changes."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Self

from pydantic import Field

from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.race import Racing, field_size, least_queries
from bbt.methods.rewording import FEWEST_CANDIDATES
from bbt.prompts.prompt import Prompt

_USUAL_CANDIDATES, _FIRST_ROWS = 6, 8


class Climbing(Racing):
    rounds: int = Field(6, ge=1, le=1000)
    candidates: int = Field(12, ge=FEWEST_CANDIDATES, le=500)

    def for_text(self) -> Self:
        return self

    def least_queries(self, train: int, selection: int) -> int:
        return 2 * least_queries(FEWEST_CANDIDATES, _FIRST_ROWS)

    def most_queries(self, train: int, selection: int) -> int:
        raced = self.race_queries(self.candidates, train + selection)
        return self.rounds * max(raced, least_queries(self.candidates), self.least_queries(0, 0))

    def climb(
        self, prompt: Prompt, search: Search, changes: Callable[[Prompt], Iterable[Prompt]]
    ) -> Prompt:
        """`changes` gives the leader's neighbours, the likeliest to win first."""
        race = open_race(self, search, prompt)
        paid = search.queries_left // least_queries(_USUAL_CANDIDATES, _FIRST_ROWS)
        for rounds_left in range(min(self.rounds, max(1, paid)), 0, -1):
            queries = search.queries_left // rounds_left
            keep, tried = search.queries_left - queries, [e.prompt for e in race.entrants]
            size = max(FEWEST_CANDIDATES, field_size(queries, self.candidates, _FIRST_ROWS))
            new = (one for one in changes(race.leader.prompt) if one not in tried)
            race.heat(race.enter(list(islice(new, size))), search.queries_left - keep)
        return race.winner()
