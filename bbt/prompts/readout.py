"""A linear reading of all that a reply lists, and not of the label words alone."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from bbt.arrays import Floats
from bbt.prompts.listing import Replies
from bbt.storage import Record

# Bounded, so that no sum of them overflows.
Weights = tuple[Annotated[float, Field(ge=-1e12, le=1e12)], ...]


class Readout(Record):
    """Label scores are `word scores @ words`, plus each listed token's height times its weights.

    `top` tokens are asked for. `words` is None where the label words are not scored, and empty
    until it is fitted. `cues` are the words that tell most of each label, and change no score.
    """

    top: int = Field(ge=0, le=4096)
    words: tuple[Weights, ...] | None = ()
    cues: tuple[tuple[str, ...], ...] = ()
    tokens: dict[str, Weights] = Field(default_factory=dict)

    @property
    def blank(self) -> "Readout":
        """Asks for the same, and has learned nothing."""
        return Readout(top=self.top, words=None if self.words is None else ())

    def scores(self, replies: Replies) -> Floats:
        # Zero times a refused row's NaN keeps it refused.
        scores: Floats = 0 * replies.scores
        if self.words:
            scores += (replies.scores - replies.scores.mean(axis=1, keepdims=True)) @ self._words
        if self.tokens:
            scores += heights(replies, self._places) @ self._weights
        return scores

    @cached_property
    def _places(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    @cached_property
    def _weights(self) -> Floats:
        return np.array(list(self.tokens.values()))

    @cached_property
    def _words(self) -> Floats:
        return np.array(self.words)

    def __eq__(self, other: object) -> bool:
        # pydantic would also compare the cached arrays.
        return isinstance(other, Readout) and self.model_dump() == other.model_dump()


def heights(replies: Replies, places: Mapping[str, int]) -> Floats:
    """(rows, places): how far each token's log-probability lies above the last that is listed.

    One is added, so that being listed counts. A token that is not listed has zero.
    """
    rows, columns = len(replies), replies.places(places)
    listed = np.isfinite(replies.logprobs)
    last = replies.logprobs.min(axis=1, where=listed, initial=0, keepdims=True)
    matrix = np.zeros((rows, len(places) + 1))
    # Two tokens can have one spelling.
    above = np.where(listed, replies.logprobs - last + 1, 0).astype(float)
    cells = columns + matrix.shape[1] * np.arange(rows)[:, None]
    np.maximum.at(matrix.ravel(), cells.ravel(), above.ravel())
    return matrix[:, :-1]
