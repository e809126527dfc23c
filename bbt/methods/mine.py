"""`mine`: templates from sentences that hold a row and its answer.

After LPAQA (Jiang et al. 2020, arXiv:1911.12543).
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, pairwise
from typing import Annotated, Literal, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from bbt.data import syntax
from bbt.data.syntax import Stretch
from bbt.errors import InputError
from bbt.lists import by_turns
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.rewording import Rewording, is_usable
from bbt.methods.settings import Corpus
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import SLOT, Template
from bbt.service.protocol import Backend
from bbt.storage import split_commas
from bbt.text import UNSPACED, words

log = logging.getLogger(__name__)

Source = Literal["middle", "path"]
_ROWS, _SENTENCES_A_ROW, _LONGEST_SENTENCE = 2000, 5, 1000
_JOINED = re.compile(rf"[^\W{UNSPACED}]{{2}}")
_ASIDE = re.compile(r"\s*\([^()]*\)")


@dataclass(frozen=True)
class _Found:
    """A sentence, and where the row's columns and its answer stand in it, from left to right."""

    row: int
    sentence: str
    places: dict[Stretch, str]

    def template(self, kept: Sequence[Stretch] | None = None) -> Template:
        """With the words between the places, or only those that are `kept`."""
        parts = [""]
        for (start, end), (following, _) in pairwise([*self.places, (len(self.sentence), 0)]):
            between = _ASIDE.sub("", self.sentence[end:following])
            if kept is not None:
                own = (self.sentence[a:b] for a, b in kept if end <= a and b <= following)
                between = f" {' '.join(own)} ".replace("  ", " ").replace(" 's ", "'s ")
            parts += [self.places[start, end], between]
        # The verb of "Honda's X sold well" may follow the last place.
        tail = parts[-1].rstrip() if kept is not None else ""
        return Template.of([*parts[:-1], f"{tail}."])


class Mine(Rewording):
    corpus: Corpus = ()
    sources: Annotated[tuple[Source, ...], BeforeValidator(split_commas)] = Field(
        get_args(Source), min_length=1
    )

    @property
    def is_ready(self) -> bool:
        return bool(self.corpus)

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if not self.corpus:
            raise InputError("mine needs sentences to search: --set mine.corpus=FILE.txt.")
        if self.sources == ("path",) and (lacking := syntax.parser_lacking()):
            raise InputError(f"Dependency paths need spaCy's English model. Run: {lacking}")
        return prompt

    def wanted_rows(self, queries: int) -> int:
        return max(self.rows, _ROWS)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        train = search.train
        answers = [prompt.reader.spell(train.answer(i)) for i in range(len(train))]
        found = list(_matches(self.corpus, train.rows, answers))
        named = {tuple(words(answer)) for answer in answers}

        def is_general(template: Template) -> bool:
            """A template that names an answer would favour it."""
            if not is_usable(template, prompt.template, fills_masks=search.fills_masks):
                return False
            own = words(" ".join(template.parts[::2]))
            return named.isdisjoint(
                tuple(own[a:b]) for a, b in combinations(range(len(own) + 1), 2)
            )

        ranked = (filter(is_general, _commonest(found, own)) for own in self._templates(found))
        if not (field := list(dict.fromkeys(by_turns(*ranked)))):
            log.warning(
                "mine found %d sentences with a training row and its answer, and no template that "
                "this model can use.",
                len(found),
            )
            return prompt
        race, size = open_race(self, search, prompt), self.field_size(search.queries_left)
        race.heat(
            race.enter(replace(prompt, template=t) for t in field[:size]), search.queries_left
        )
        return race.winner()

    def _templates(self, found: list[_Found]) -> Iterator[list[Template]]:
        """For each source, a template from each sentence."""
        if "path" in self.sources and (lacking := syntax.parser_lacking()):
            log.warning("Dependency paths are skipped, for want of spaCy's model. Run: %s", lacking)
        elif "path" in self.sources and found:
            paths = syntax.path_words([(one.sentence, list(one.places)) for one in found])
            yield [*map(_Found.template, found, paths)]
        if "middle" in self.sources:
            yield [one.template() for one in found]


def _commonest(found: list[_Found], templates: list[Template]) -> list[Template]:
    """By the rows that give each. Of rare ones, those made of common words go first."""
    pairs = dict.fromkeys(zip(templates, (one.row for one in found), strict=True))
    rows = Counter(template for template, _ in pairs)
    terms = {template: words(" ".join(template.parts[::2])) for template in rows}
    usual = Counter(term for template, _ in pairs for term in {*terms[template]})
    return sorted(
        rows, key=lambda one: (-rows[one], -min(map(usual.__getitem__, terms[one]), default=0))
    )


def _matches(
    corpus: Sequence[str], rows: Sequence[dict[str, str]], answers: list[str]
) -> Iterator[_Found]:
    wanted = [{*words(" ".join((*r.values(), a)))} for r, a in zip(rows, answers, strict=True)]
    sought, holders = set().union(*wanted), defaultdict(set)
    for number, sentence in enumerate(corpus):
        for word in sought.intersection(words(sentence[:_LONGEST_SENTENCE])):
            holders[word].add(number)
    for i, (row, answer, own) in enumerate(zip(rows, answers, wanted, strict=True)):
        numbers = set.intersection(*sorted((holders[word] for word in own), key=len) or [set()])
        sentences = (corpus[number][:_LONGEST_SENTENCE] for number in sorted(numbers))
        placed = (_Found(i, s, _places(s, [*row.items(), (SLOT, answer)])) for s in sentences)
        yield from islice((one for one in placed if one.places), _SENTENCES_A_ROW)


def _places(sentence: str, texts: Iterable[tuple[str, str]]) -> dict[Stretch, str]:
    """Empty unless each text has a place of its own. An answer is often a part of its input."""
    places: dict[Stretch, str] = {}
    for name, text in texts:
        spans = _occurrences(sentence, text)
        free = next((s for s in spans if all(s[1] <= a or b <= s[0] for a, b in places)), None)
        if not (text and free):
            return {}
        places[free] = name
    return dict(sorted(places.items()))


def _occurrences(sentence: str, text: str) -> Iterator[Stretch]:
    """As whole words, in any case. A pattern for each text would take longer to compile."""
    if len(sentence.lower()) == len(sentence):
        sentence, text = sentence.lower(), text.lower()
    start = -1
    while (start := sentence.find(text, start + 1)) >= 0:
        end = start + len(text)
        if not any(at and _JOINED.match(sentence, at - 1) for at in (start, end)):
            yield start, end
