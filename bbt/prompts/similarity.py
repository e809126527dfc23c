"""How alike rows are, from their characters alone, so that it needs no model and no language."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, count, repeat
from typing import Any

import numpy as np

from bbt.arrays import Floats

Inputs = Sequence[Mapping[str, str]]
_KEPT_RANKS = 64


def row_text(row: Mapping[str, str]) -> str:
    # The marks make a row's first and last words features of their own.
    return re.sub(r"\s\s+", " ", f"^ {' '.join(row[name] for name in sorted(row))} $".lower())


def grams(text: str) -> Counter[str]:
    return Counter([text[i : i + n] for n in range(2, 6) for i in range(len(text) - n + 1)])


class Index:
    """TF-IDF over the character n-grams of some rows.

    scikit-learn's would add a second to a prediction's start, and a millisecond to each call.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        counts = [*map(grams, texts)]
        holders = Counter(chain.from_iterable(counts))
        self._places = dict(zip(holders, count(), strict=False))
        # The last place is for the n-grams that no indexed row has.
        self._rarity = np.r_[1 + np.log((1 + len(texts)) / (1 + np.array([*holders.values()]))), 0]
        self._columns = self._vectors(counts).T.tocsr()
        # A race renders each row under many prompts, and sizes it before that.
        self._nearest = lru_cache(4096)(lambda text: self._ranked(text)[:_KEPT_RANKS].copy())

    def similarity(self, rows: Inputs) -> Floats:
        """Cosines, (rows, indexed rows)."""
        return np.array([self._cosines(row_text(row)) for row in rows])

    def ranking(self, row: Mapping[str, str]) -> Iterator[int]:
        """The indexed rows, nearest first."""
        yield from self._nearest(text := row_text(row))
        yield from self._ranked(text)[_KEPT_RANKS:]

    def _ranked(self, text: str) -> Any:
        return np.argsort(-self._cosines(text), kind="stable")

    def _cosines(self, text: str) -> Floats:
        """Rounded, so that ties fall alike on every machine."""
        places, weights = self._weighted(grams(text))
        return np.asarray(self._columns[places].T @ weights).round(9)

    def _vectors(self, counts: list[Counter[str]]) -> Any:
        from scipy.sparse import csr_array

        places, weights = zip(*map(self._weighted, counts), strict=True)
        parts = np.concatenate(weights), np.concatenate(places), np.cumsum([0, *map(len, places)])
        return csr_array(parts, shape=(len(counts), len(self._rarity)))

    def _weighted(self, counts: Counter[str]) -> tuple[Any, Floats]:
        places = np.fromiter(map(self._places.get, counts, repeat(len(self._places))), np.int32)
        weights = (1 + np.log(np.fromiter(counts.values(), float))) * self._rarity[places]
        return places, weights / (np.linalg.norm(weights) or 1)


def index_of(rows: Inputs) -> Index:
    return _index(tuple(map(row_text, rows)))


# The candidates of a search index one pool again and again.
_index = lru_cache(maxsize=4)(Index)
