"""`rewrite`: searches for changes to the rows' own text that the model answers better.

BERTese (Haviv et al. 2021, arXiv:2103.05327) trains a network for this. Here it is a few rules.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import get_args

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.climbing import Climbing
from bbt.methods.gaps import likely_words
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.rewriter import TERM, Edit, Rewriter, edited, terms_of
from bbt.prompts.template import Rendered

# A rule that changes fewer of the rows cannot show its worth in a race.
_LEAST_SHARE = 0.1
_GAP_ROWS, _OTHER_WORDS, _MOST_LONGER = 2, 2, 3


class Rewrite(Climbing):
    words: int = Field(8, ge=0, le=100)

    @property
    def makes(self) -> Features:
        return {Feature.REWRITER}

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        swaps = {word: f"{word} so" for word in self._common(train)[: self.rounds]}
        return replace(prompt, rewriter=replace(prompt.rewriter or Rewriter(), swaps=swaps))

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        cells = [cell for row in search.train.rows for cell in row.values()]
        least, common = _LEAST_SHARE * len(search.train), self._common(search.train)
        edits = [e for e in get_args(Edit) if sum(edited(c, e) != c for c in cells) >= least]

        @cache
        def others(word: str) -> list[str]:
            """What the model would put in the word's place."""
            places = (m for cell in cells for m in TERM.finditer(cell) if m[0].lower() == word)
            gaps = [
                Rendered(
                    "", ("", m.string[: m.start()], ""), after if search.fills_masks else ("",)
                )
                for m, _ in zip(places, range(_GAP_ROWS), strict=False)
                for after in [("", m.string[m.end() :], "")]
            ]
            found = (other for other in likely_words(search, gaps) if other.lower() != word)
            return [other for other in found if len(other) <= len(word) + _MOST_LONGER]

        def rewriters(now: Rewriter) -> Iterator[Rewriter]:
            yield from (replace(now, edits=(*now.edits, e)) for e in edits if e not in now.edits)
            free = [word for word in rng.permutation(common).tolist() if word not in now.swaps]
            for word in free:
                for other in ["", *others(word)[:_OTHER_WORDS]]:
                    yield replace(now, swaps=now.swaps | {word: other})

        def changes(leader: Prompt) -> Iterator[Prompt]:
            return (replace(leader, rewriter=r) for r in rewriters(leader.rewriter or Rewriter()))

        return self.climb(prompt, search, changes)

    def _common(self, train: Examples) -> list[str]:
        counts = Counter(term for row in train.rows for term in terms_of(row))
        return [
            w for w, rows in counts.most_common(self.words) if rows >= _LEAST_SHARE * len(train)
        ]
