"""How alike rows are, from their characters alone, so that it needs no model and no language."""

from collections.abc import Mapping, Sequence

from bbt.arrays import Floats

Inputs = Sequence[Mapping[str, str]]


class Index:
    """TF-IDF over the character n-grams of some rows."""

    def __init__(self, rows: Inputs) -> None:
        # A second of start-up, which prompts without such an index should not pay.
        from sklearn.feature_extraction.text import TfidfVectorizer

        self._vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(2, 5), sublinear_tf=True)
        self._columns = self._vectorizer.fit_transform(_joined(rows)).T.tocsr()

    def similarity(self, rows: Inputs) -> Floats:
        """Cosines, (rows, indexed rows). Rounded, so that ties fall alike on every machine."""
        cosines: Floats = (self._vectorizer.transform(_joined(rows)) @ self._columns).toarray()
        return cosines.round(9)


def _joined(rows: Inputs) -> list[str]:
    # The marks make a row's first and last words features of their own.
    return [f"^ {' '.join(row[name] for name in sorted(row))} $" for row in rows]
