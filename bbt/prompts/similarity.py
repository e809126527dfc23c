"""How alike rows are, from their characters alone, so that it needs no model and no language."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from bbt.arrays import Floats

Inputs = Sequence[Mapping[str, str]]


class Index:
    """TF-IDF over the character n-grams of some rows."""

    def __init__(self, rows: Inputs) -> None:
        self._vectorizer, self._columns = _fitted(tuple(_joined(rows)))

    def similarity(self, rows: Inputs) -> Floats:
        """Cosines, (rows, indexed rows). Rounded, so that ties fall alike on every machine."""
        cosines: Floats = (self._vectorizer.transform(_joined(rows)) @ self._columns).toarray()
        return cosines.round(9)


@lru_cache(maxsize=4)
def _fitted(texts: tuple[str, ...]) -> tuple[Any, Any]:
    """Cached, since the candidates of a search index one pool again and again."""
    # A second of start-up, which prompts without such an index should not pay.
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(2, 5), sublinear_tf=True)
    return vectorizer, vectorizer.fit_transform(texts).T.tocsr()


def _joined(rows: Inputs) -> list[str]:
    # The marks make a row's first and last words features of their own.
    return [f"^ {' '.join(row[name] for name in sorted(row))} $" for row in rows]
