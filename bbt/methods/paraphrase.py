"""`paraphrase`: other words for the template's own.

After LPAQA (Jiang et al. 2020, arXiv:1911.12543) and BARTScore (Yuan et al. 2021,
arXiv:2106.11520).
"""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Annotated, ClassVar, Literal, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from bbt.data import wordnet
from bbt.data.examples import Examples
from bbt.lists import by_turns
from bbt.methods import restating
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.gaps import gap, likely_words, lists_words
from bbt.methods.rewording import Rewording, is_usable
from bbt.methods.variants import tidied
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Template
from bbt.service.protocol import Capability, GenerateRequest, ScoreRequest
from bbt.storage import split_commas

log = logging.getLogger(__name__)

Source = Literal["thesaurus", "fill", "translation", "rewrite"]
_WORD = re.compile(r"[^\W\d_]+")
# WordNet has "be" as a verb of its own, and "a" as a vitamin.
_SHORTEST_LOOKUP = 4
_FILL_ROWS, _FILLED_WORDS, _RANKING_ROWS = 4, 6, 2
# Of the queries, for making and ranking candidates.
_MAKING_SHARE = 0.25
# Ranked for each candidate that is raced.
_RANKED = 3


class Paraphrase(Rewording):
    uses_proposer: ClassVar[bool] = True

    sources: Annotated[tuple[Source, ...], BeforeValidator(split_commas)] = Field(
        get_args(Source), min_length=1
    )
    parents: int = Field(3, ge=1, le=20)
    languages: Annotated[tuple[str, ...], BeforeValidator(split_commas)] = Field(
        ("German", "French", "Spanish"), min_length=1
    )
    language: str = "English"
    rank: bool = True

    def most_queries(self, train: int, selection: int) -> int:
        return int(super().most_queries(train, selection) / (1 - _MAKING_SHARE))

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        longest = self.largest(prompt, train).template
        return restating.longest_request(longest), 3 * self.candidates

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        race, keep = open_race(self, search, prompt), int(search.queries_left * (1 - _MAKING_SHARE))
        earlier = (one.template for one in (prompt, *search.board.shortlist))
        parents = list(dict.fromkeys(tidied(one) for one in earlier))[: self.parents]
        size = self.field_size(keep)
        made = by_turns(*self._made(parents, search, size, keep, rng))
        new = [
            template
            for template in dict.fromkeys(made)
            if template not in parents
            and is_usable(template, prompt.template, fills_masks=search.fills_masks)
        ]
        if not new:
            log.warning("paraphrase found no other words for the template.")
        if self.rank and len(new) > size and Capability.CHOSEN_TOKENS in search.facts.capabilities:
            count = min(_RANKED * size, max(0, search.queries_left - keep) // _RANKING_ROWS)
            new = by_likelihood(new[:count], search) + new[count:]
        field = (replace(prompt, template=template) for template in (*parents, *new)[: size + 1])
        race.heat(race.enter(field), search.queries_left)
        return race.winner()

    def _made(
        self,
        parents: list[Template],
        search: Search,
        size: int,
        keep: int,
        rng: np.random.Generator,
    ) -> Iterator[list[Template]]:
        """Each source's candidates. Half of the queries beyond `keep` are left for ranking."""
        share = (search.queries_left - keep) // 6
        if "thesaurus" in self.sources and (thesaurus := wordnet.find_wordnet()):
            yield by_turns(*(_with_synonyms(parent, thesaurus) for parent in parents))
        elif "thesaurus" in self.sources:
            log.warning("paraphrase goes without a thesaurus. %s", wordnet.INSTALLING)
        if "fill" in self.sources and lists_words(search):
            places = by_turns(*([(one, *at) for at in _words(one)] for one in parents))
            yield by_turns(*(_filled(*at, search) for at in places[: share // _FILL_ROWS]))
        elif "fill" in self.sources:
            log.info("This model lists no words for a gap, so paraphrase fills none.")
        if not search.proposer:
            if {"translation", "rewrite"} & {*self.sources}:
                log.info("No model here writes text, so none restates templates. See --proposer.")
            return
        asked = list(islice(cycle(parents), min(size, share)))
        if "translation" in self.sources:
            routes = [self.languages[i // len(parents) % len(self.languages)] for i in range(size)]
            yield restating.round_trips(asked[: share // 2], routes, self.language, search, rng)
        if "rewrite" in self.sources:
            yield restating.rewrites(asked, search, rng)


def by_likelihood(templates: Sequence[Template], search: Search) -> list[Template]:
    """By how likely the model finds each one's longest phrase, for each word. It needs no label."""
    gateway, rows, scores = search.board.gateway, search.train.rows[:_RANKING_ROWS], {}
    requests = {}
    for template in templates:
        parts = template.parts
        place = max(range(0, len(parts), 2), key=lambda i: len(_WORD.findall(parts[i])))
        if found := [*_WORD.finditer(parts[place])]:
            span = found[0].start(), found[-1].end()
            gaps = tuple(gap(template, row, place, span, search) for row in rows)
            requests[template] = ScoreRequest(gaps, (parts[place][span[0] : span[1]],)), len(found)
    if search.affords_request(gateway, *(request for request, _ in requests.values())):
        scored = gateway.score([request for request, _ in requests.values()])
        for (template, (_, count)), own in zip(requests.items(), scored, strict=True):
            scores[template] = round(float(np.nan_to_num(own.mean(), nan=-1e4)) / count, 4)
    return sorted(templates, key=lambda template: -scores.get(template, -np.inf))


def _words(template: Template) -> list[tuple[int, re.Match[str]]]:
    """The template's own, longest first, each with its part's place."""
    own = list(enumerate(template.parts))[::2]
    found = [(place, word) for place, part in own for word in _WORD.finditer(part)]
    return sorted(found, key=lambda one: -len(one[1][0]))


def _swapped(template: Template, place: int, word: re.Match[str], other: str) -> Template:
    other = other[:1].upper() + other[1:] if word[0].istitle() else other
    return template.with_text(
        place, word.string[: word.start()] + other + word.string[word.end() :]
    )


def _with_synonyms(template: Template, thesaurus: wordnet.WordNet) -> list[Template]:
    return by_turns(
        *(
            [_swapped(template, place, word, other) for other in thesaurus.synonyms(word[0])]
            for place, word in _words(template)
            if len(word[0]) >= _SHORTEST_LOOKUP
        )
    )


def _filled(template: Template, place: int, word: re.Match[str], search: Search) -> list[Template]:
    """With the words that the model would put there in solved rows."""
    rows, spell = search.train.first(_FILL_ROWS), search.incumbent.members[0].reader.spell
    answers = [spell(rows.answer(i)) for i in range(len(rows))]
    gaps = [
        gap(template, row, place, word.span(), search, answer)
        for row, answer in zip(rows.rows, answers, strict=True)
    ]
    taken = {one.casefold() for one in (word[0], *answers)}
    others = [other for other in likely_words(search, gaps) if other.casefold() not in taken]
    return [_swapped(template, place, word, other) for other in others[:_FILLED_WORDS]]
