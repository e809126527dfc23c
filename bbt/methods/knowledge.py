"""`knowledge`: more words for each label from WordNet, less those that the model seldom gives.

After knowledgeable prompt tuning (Hu et al. 2022, arXiv:2108.02035).
"""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from bbt.data import wordnet
from bbt.errors import InputError
from bbt.lists import by_turns
from bbt.methods.base import Search
from bbt.methods.finals import LabelRace
from bbt.methods.race import Racing
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Verbalizer
from bbt.scoring.calibration import centre
from bbt.scoring.evaluator import answered
from bbt.service.protocol import Backend, Capability

log = logging.getLogger(__name__)

Words = tuple[tuple[str, ...], ...]
_FEWEST_ROWS, _PRUNING_ROWS = 8, 128
# On a service. vLLM scores 256 tokens in one request, and a word can have two spellings.
_MOST_WORDS = 128
_LOOKED_AT = 400
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


class Knowledge(Racing):
    needs: ClassVar[frozenset[Capability]] = frozenset({Capability.CHOSEN_TOKENS})
    fits_candidates: ClassVar[bool] = True

    candidates: int = Field(60, ge=1, le=1000)
    words: int = Field(12, ge=1, le=1000)
    rare: float = Field(0.5, ge=0, lt=1)

    @property
    def makes(self) -> Features:
        return {Feature.CALIBRATION}

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if not (thesaurus := wordnet.find_wordnet()):
            raise InputError(f"knowledge needs WordNet. {wordnet.INSTALLING}")
        plain = prompt.by_words().unfitted()
        verbalizer, is_token = plain.verbalizer, _token_test(backend)
        taken = {word.casefold() for word in verbalizer.answers}
        most = _MOST_WORDS // len(verbalizer.labels) if backend.facts.endpoint else _LOOKED_AT
        widened = []
        for label, own in zip(verbalizer.labels, verbalizer.words, strict=True):
            names = dict.fromkeys([*own, *_NAME_PART.findall(" ".join((*own, str(label))))])
            found = by_turns(*(thesaurus.related(name, _LOOKED_AT) for name in names))
            cased = (word.capitalize() if own[0].istitle() else word for word in found)
            new = {w.casefold(): w for w in cased if w.isalpha() and w.casefold() not in taken}
            more = [*filter(is_token, new.values())][
                : max(0, min(self.candidates, most - len(own)))
            ]
            taken.update(map(str.casefold, more))
            widened.append((*own, *more))
        return plain.reading(words=tuple(widened), any_case=False)

    def least_queries(self, train: int, selection: int) -> int:
        return min(train, _FEWEST_ROWS) + 3 * min(selection, _FEWEST_ROWS)

    def most_queries(self, train: int, selection: int) -> int:
        return min(train, _PRUNING_ROWS) + 3 * min(selection, self.rows)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        plain = search.incumbent.members[0].direct().by_words()
        if prompt.verbalizer.words == plain.verbalizer.words:
            log.warning("WordNet has no further words for these labels.")
            return plain
        widened = [
            plain.reading(words=own, any_case=False) for own in self._pruned(prompt, plain, search)
        ]
        race = LabelRace(self, search, plain, fits=True)
        entrants = race.enter([plain, *widened])
        race.decide(entrants, race.extend(entrants, search.queries_left))
        return race.winner()

    def _pruned(self, wide: Prompt, plain: Prompt, search: Search) -> Iterator[Words]:
        """Without the rare words. Then also without those that do not go with their label."""
        answers, examiner = wide.verbalizer.answers, search.board.examiner
        apart = replace(wide, reader=Verbalizer(labels=answers, words=tuple(zip(answers))))
        most = min(len(search.train), _PRUNING_ROWS, search.queries_left // 4)
        rows = search.train.first(
            search.deepest(most, lambda n: [(apart, search.train.first(n))], examiner)
        )
        scores = search.evaluator.scores(apart, rows.rows) if len(rows) else np.empty((0, 1))
        if not (kept := answered(scores)):
            return
        logprobs = apart.verbalizer.read(scores[kept])
        priors, lifts = np.exp(logprobs).mean(axis=0).round(9), centre(logprobs)
        sizes, targets = [*map(len, wide.verbalizer.words)], rows.targets[kept]
        owners = np.repeat(np.arange(len(sizes)), sizes)
        relevance = (
            (lifts * (targets[:, None] == owners)).sum(axis=0) / (lifts.std(axis=0) + 1e-9)
        ).round(9)
        usual = priors >= np.quantile(priors, self.rare)
        for merits, fit in ((priors, usual), (relevance, usual & (relevance > 0))):
            order = [i for i in np.argsort(-merits, kind="stable") if fit[i]]
            yield tuple(
                (
                    *own,
                    *[answers[i] for i in order if owners[i] == label and answers[i] not in own][
                        : self.words
                    ],
                )
                for label, own in enumerate(plain.verbalizer.words)
            )


def _token_test(backend: Backend) -> Callable[[str], bool]:
    """A word of several tokens is rare, and would cost a masked model a pass of its own."""
    try:
        backend.tokenize("a")
    except InputError:  # the service publishes no tokenizer
        return bool
    return lambda word: len(backend.tokenize(f" {word}")) == 1
