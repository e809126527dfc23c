"""Several prompts that answer together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Verbalizer, unread

Vote = Literal["uniform", "weighted", "majority"]
MOST_MEMBERS = 16
# Of a vote. It lets the members' confidence settle a tie, and no more.
TIE_SHARE = 0.01


@dataclass(frozen=True)
class Ensemble:
    """Each member costs a query a row. `verbalizer` reads their pooled scores."""

    members: tuple[Prompt, ...]
    weights: tuple[float, ...]
    vote: Vote
    verbalizer: Verbalizer

    @property
    def reader(self) -> Verbalizer:
        return self.verbalizer

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for member in self.members for name in member.columns))

    def reading(self, **changes: Any) -> "Ensemble":
        return replace(self, verbalizer=self.verbalizer.but(**changes))

    def pool(self, scores: Sequence[Floats]) -> Floats:
        """From each member's uncalibrated label scores."""
        read = [m.verbalizer.read(own) for m, own in zip(self.members, scores, strict=True)]
        pooled: Floats = np.tensordot(self.weights, [ballots(r, self.vote) for r in read], axes=1)
        return np.where(np.all([*map(unread, scores)], axis=0)[:, None], scores[0], pooled)


# What a search returns, and a run folder holds.
Answerer = Prompt | Ensemble


def ballots(logprobs: Floats, vote: Vote) -> Floats:
    """What one member adds for each label."""
    if vote != "majority":
        return logprobs
    chosen = (logprobs == logprobs.max(axis=1, keepdims=True)) & ~unread(logprobs)[:, None]
    votes: Floats = chosen + TIE_SHARE * np.exp(logprobs)
    return votes
