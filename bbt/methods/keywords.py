"""`keywords`: each row is shown the words of the domain that it seems to come from.

PADA (Ben-David et al. 2022, arXiv:2102.12206) trains a model to write them. Here a row's words
vote for the keywords that they occur with.
"""

import logging
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from bbt.arrays import Ints
from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.race import Racing, least_queries
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.rewriter import Rewriter, terms_of

log = logging.getLogger(__name__)

_ROWS, _MOST_TERMS, _TEXT_DOMAINS = 3000, 5000, 8
_SHORTEST, _LONGEST = 3, 15
# Of the keywords that a word occurs with, those that it votes for.
_VOTES = 4
_CANDIDATES = 4


class Keywords(Racing):
    fits_candidates: ClassVar[bool] = True
    libraries: ClassVar[tuple[str, ...]] = ("sklearn.cluster",)

    count: int = Field(4, ge=1, le=20)
    each: int = Field(20, ge=1, le=200)

    def for_text(self) -> Self:
        return self

    @property
    def makes(self) -> Features:
        return {Feature.REWRITER}

    def wanted_rows(self, queries: int) -> int:
        return max(self.rows, _ROWS)

    def least_queries(self, train: int, selection: int) -> int:
        return least_queries(_CANDIDATES)

    def most_queries(self, train: int, selection: int) -> int:
        return max(self.least_queries(0, 0), self.race_queries(_CANDIDATES, selection))

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        terms = {term for row in train.rows for term in terms_of(row)}
        longest = sorted(filter(_is_fit, terms), key=lambda term: (-len(term), term))[: self.count]
        evokes = dict.fromkeys(terms, dict.fromkeys(longest, 1.0))
        return _with(prompt, evokes, self.count, leading=False)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        if not (evokes := self._evoked(search.train, rng)):
            log.warning("No word sets some training rows apart, so there are no keywords.")
            return prompt
        race, counts = open_race(self, search, prompt), (self.count, max(1, self.count // 2))
        field = [_with(prompt, evokes, n, leading=first) for n in counts for first in (False, True)]
        race.heat(race.enter(field), search.queries_left)
        return race.winner()

    def _evoked(self, train: Examples, rng: np.random.Generator) -> dict[str, dict[str, float]]:
        from sklearn.feature_extraction.text import CountVectorizer

        try:
            counter = CountVectorizer(analyzer=terms_of, min_df=2, max_features=_MOST_TERMS)
            held = counter.fit_transform(train.rows).astype(float)
        except ValueError:  # no word occurs twice
            return {}
        terms, rows = counter.get_feature_names_out().tolist(), len(train)
        domains = _clusters(held, rng) if train.solutions else train.targets
        members, totals = np.eye(domains.max() + 1)[domains], np.asarray(held.sum(axis=0)).ravel()
        # Each word's part in the mutual information with each domain, as in PADA.
        joint = (held.T @ members).T
        gains = joint * np.log((joint + 0.5) / (np.outer(members.mean(axis=0), totals) + 0.5))
        gains = np.where([*map(_is_fit, terms)], gains, 0).round(9)
        best = (np.argsort(-own, kind="stable")[: min(self.each, (own > 0).sum())] for own in gains)
        keywords = np.unique(np.concatenate([*best]))
        together = (held.T @ held[:, keywords]).toarray()
        # The lift in a keyword's chance that a word gives, shrunk where the word is rare.
        lifts = (together - np.outer(totals, totals[keywords]) / rows) / (totals[:, None] + 2)
        lifts = (lifts * gains.max(axis=0)[keywords] / totals[keywords]).round(4)
        votes = (
            {
                terms[keywords[k]]: float(own[k])
                for k in np.argsort(-own, kind="stable")[:_VOTES]
                if own[k] > 0
            }
            for own in lifts
        )
        return {term: own for term, own in zip(terms, votes, strict=True) if own}


def _clusters(held: object, rng: np.random.Generator) -> Ints:
    """Free text has no classes to stand for domains."""
    from sklearn.cluster import KMeans
    from sklearn.feature_extraction.text import TfidfTransformer

    vectors = TfidfTransformer().fit_transform(held)
    distinct = len({row.indices.tobytes() for row in vectors})
    count = max(1, min(_TEXT_DOMAINS, distinct // 4))
    return np.asarray(KMeans(count, random_state=int(rng.integers(2**31))).fit_predict(vectors))


def _is_fit(term: str) -> bool:
    return term.isalpha() and _SHORTEST <= len(term.encode()) <= _LONGEST


def _with(
    prompt: Prompt, evokes: dict[str, dict[str, float]], count: int, *, leading: bool
) -> Prompt:
    earlier = prompt.rewriter or Rewriter()
    return replace(
        prompt, rewriter=replace(earlier, evokes=evokes, keywords=count, leading=leading)
    )
