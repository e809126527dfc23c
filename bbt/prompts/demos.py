"""Solved examples that are shown before a row."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Literal

from bbt.prompts.similarity import Index, Inputs, index_of
from bbt.text import fold

Order = Literal["given", "similar_last", "similar_first"]


@dataclass(frozen=True)
class Demo:
    row: dict[str, str]
    answer: int | str  # a label's place among the verbalizer's, or free text
    thought: str = ""  # shown by a prompt that reasons
    written: bool = False  # by a model


@dataclass(frozen=True)
class Demos:
    """A row is shown `count` of the examples: the first, or in an order by similarity its nearest.

    `inline` puts them into a chat model's system message, and not into turns of their own.
    """

    examples: tuple[Demo, ...]
    count: int
    order: Order = "given"
    inline: bool = False

    def pick(self, rows: Inputs) -> Iterator[list[Demo]]:
        if self.order == "given":
            return (self.chosen(row, range(len(self.examples))) for row in rows)
        return (self.chosen(row, self._index.ranking(row)) for row in rows)

    def chosen(self, row: Mapping[str, str], ranking: Iterable[int]) -> list[Demo]:
        """A row is never its own demonstration."""
        own = _identity(row)
        others = (self.examples[i] for i in ranking if self._identities[i] != own)
        chosen = list(islice(others, self.count))
        return chosen[::-1] if self.order == "similar_last" else chosen

    @cached_property
    def _index(self) -> Index:
        return index_of([example.row for example in self.examples])

    @cached_property
    def _identities(self) -> list[dict[str, str]]:
        return [_identity(example.row) for example in self.examples]


def _identity(row: Mapping[str, str]) -> dict[str, str]:
    return {name: fold(text) for name, text in row.items()}
