"""Several prompts that answer together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.parser import Parser
from bbt.prompts.prompt import Job, Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.tagger import Tagger
from bbt.prompts.verbalizer import Verbalizer, unread

Vote = Literal["uniform", "weighted", "majority"]
Rule = tuple[tuple[int, ...], ...]
MOST_MEMBERS = 16
# Of a vote. It lets the members' confidence settle a tie, and no more.
TIE_SHARE = 0.01


@dataclass(frozen=True)
class Ensemble:
    """Each member costs a query a row. Their scores are pooled, or their texts vote.

    With a `rule`, members have labels of their own. It gives, for each member and each of the
    task's labels, the place of the member's label that this one implies.
    """

    members: tuple[Prompt, ...]
    weights: tuple[float, ...]
    vote: Vote
    reader: Verbalizer | Parser
    rule: Rule = ()

    @property
    def verbalizer(self) -> Verbalizer:
        assert isinstance(self.reader, Verbalizer)
        return self.reader

    @property
    def writes(self) -> bool:
        return isinstance(self.reader, Parser)

    @property
    def lead(self) -> Prompt | None:
        return None if self.rule else self.members[0]

    @property
    def queries(self) -> int:
        return sum(member.queries for member in self.members)

    def jobs(self, rows: Inputs) -> list[Job]:
        return [(member, rows) for member in self.members]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for member in self.members for name in member.columns))

    def reading(self, **changes: Any) -> "Ensemble":
        return replace(self, reader=self.verbalizer.but(**changes))

    def pool(self, scores: Sequence[Floats]) -> Floats:
        """From each member's uncalibrated label scores."""
        read = [m.verbalizer.read(own) for m, own in zip(self.members, scores, strict=True)]
        pooled: Floats = np.tensordot(self.weights, ballots(read, self.vote, self.rule), axes=1)
        guess = scores[0][:, self.rule[0]] if self.rule else scores[0]
        return np.where(np.all([*map(unread, scores)], axis=0)[:, None], guess, pooled)


# What a search returns, and a run folder holds.
Answerer = Prompt | Ensemble | Tagger


def ballots(logprobs: Sequence[Floats], vote: Vote, rule: Rule = ()) -> Floats:
    """What each member adds for each label, (members, rows, labels)."""
    own = [_ballot(one, vote) for one in logprobs]
    return np.array(
        [one[:, places] for one, places in zip(own, rule, strict=True)] if rule else own
    )


def _ballot(logprobs: Floats, vote: Vote) -> Floats:
    if vote != "majority":
        return logprobs
    chosen = (logprobs == logprobs.max(axis=1, keepdims=True)) & ~unread(logprobs)[:, None]
    votes: Floats = chosen + TIE_SHARE * np.exp(logprobs)
    return votes
