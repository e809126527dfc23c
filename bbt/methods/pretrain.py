"""`pretrain`: tunes a soft prompt on a task made from unlabelled text, for `soft` to go on from.

After PPT (Gu et al. 2022, arXiv:2109.04332), with `soft` in the place of gradients.
"""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from bbt.data.examples import Examples, Solution
from bbt.errors import InputError
from bbt.methods.base import Search
from bbt.methods.prefix import Prefix
from bbt.methods.settings import Corpus
from bbt.methods.soft import Soft
from bbt.methods.soft_settings import SoftSettings
from bbt.prompts.ensemble import Answerer
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import Verbalizer, log_softmax
from bbt.scoring.calibration import centre
from bbt.scoring.evaluator import answered
from bbt.service.protocol import Backend
from bbt.text import UNSPACED

log = logging.getLogger(__name__)

# Texts that are labelled for each one that is kept.
_LABELLED = 3
_FEWEST_LINES, _LONGEST_LINE = 8, 1000
_PIECE = re.compile(rf"\s*(?:[{UNSPACED}]|[^\s{UNSPACED}]+)")


class _Pretraining(SoftSettings):
    # Its rows may be longer than those that the plan has sized, so it watches its tokens.
    growth: ClassVar[Literal["repeats"]] = "repeats"

    corpus: Corpus = ()

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if len(self.corpus) < _FEWEST_LINES:
            raise InputError(
                f"pretrain needs at least {_FEWEST_LINES} lines of text: --set "
                "pretrain.corpus=FILE.txt."
            )
        if len(prompt.columns) > 1 + (not prompt.writes):
            raise InputError("pretrain makes tasks of one column, or for labels of two.")
        return super().start(prompt, backend)

    def drawn(self, count: int, search: Search, rng: np.random.Generator) -> list[tuple[str, str]]:
        """Lines, each with the next. None is a text of a held-out row."""
        lines = [line[:_LONGEST_LINE] for line in self.corpus if not search.is_held_out(line)]
        return [(lines[i], lines[i + 1]) for i in rng.permutation(max(0, len(lines) - 1))[:count]]

    def tuned(
        self,
        run: Callable[[Prompt, Search, np.random.Generator], Answerer],
        start: Prompt,
        rows: Examples,
        search: Search,
        rng: np.random.Generator,
    ) -> Prompt:
        """The pseudo-task's best prompt. Its rows are divided as the real ones are."""
        if len(rows) >= _FEWEST_LINES // 2:
            share = len(search.train) / (len(search.train) + len(search.selection))
            cut = min(math.ceil(share * len(rows)), len(rows) - 1)
            aside = search.aside(start, rows.first(cut), rows.take(range(cut, len(rows))))
            aside.pace(start, rows.rows)
            if aside.queries_left >= self.search_queries(cut, len(rows) - cut):
                return run(start, aside, rng).members[0]
        log.warning("pretrain has too few lines or tokens for a step, so nothing is tuned.")
        return start

    def search_queries(self, train: int, selection: int) -> int:
        return self.least_queries(train, selection)


class Pretrain(_Pretraining, Soft):
    def for_text(self) -> "_TextPretrain":
        return _TextPretrain(**dict(self))

    def least_queries(self, train: int, selection: int) -> int:
        return self.search_queries(train, selection) + _LABELLED * (train + selection)

    def search_queries(self, train: int, selection: int) -> int:
        return super().least_queries(train, selection)

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        count = len(search.train) + len(search.selection)
        if len(prompt.columns) == 1:
            rows = _self_labelled(prompt, self.drawn(_LABELLED * count, search, rng), count, search)
            return self.tuned(super().run, prompt, rows, search, rng)
        # Does the second text follow the first?
        lines = self.drawn(count, search, rng)
        pairs = [(a, b if i % 2 else lines[i - 1][1]) for i, (a, b) in enumerate(lines)]
        inputs = tuple(dict(zip(prompt.columns, pair, strict=True)) for pair in pairs)
        rows = Examples(inputs, np.arange(len(pairs)) % 2, np.arange(len(pairs)))
        reader = Verbalizer(labels=("No", "Yes"), words=(("No",), ("Yes",)))
        start = replace(prompt, reader=reader, instruction="", demos=None)
        return replace(
            prompt.unfitted(), soft=self.tuned(super().run, start, rows, search, rng).soft
        )


class _TextPretrain(_Pretraining, Prefix):
    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        """The task is to go on with a line, for as many words as the real answers have."""
        size = int(
            np.median([len(_PIECE.findall(own.answers[0])) for own in search.train.solutions])
        )
        drawn = self.drawn(len(search.train) + len(search.selection), search, rng)
        lines = [words for line, _ in drawn if len(words := _PIECE.findall(line)) > 1]
        cuts = [int(rng.integers(len(words) // 2, len(words))) for words in lines]
        halves = [
            ("".join(words[:at]), "".join(words[at : at + size]).strip())
            for words, at in zip(lines, cuts, strict=True)
        ]
        rows = Examples(
            tuple({prompt.columns[0]: start} for start, _ in halves),
            np.zeros(len(halves), int),
            np.arange(len(halves)),
            tuple(Solution((end,), {}) for _, end in halves),
        )
        start = replace(prompt, instruction="", demos=None)
        return replace(prompt, soft=self.tuned(super().run, start, rows, search, rng).soft)


def _self_labelled(
    prompt: Prompt, lines: list[tuple[str, str]], count: int, search: Search
) -> Examples:
    """The lines of which the prompt itself is surest, for each label in turn."""
    inputs = tuple({prompt.columns[0]: line} for line in dict.fromkeys(line for line, _ in lines))
    pool, examiner = (
        Examples(inputs, np.zeros(len(inputs), int), np.arange(len(inputs))),
        search.board.examiner,
    )
    pool = pool.first(search.deepest(len(pool), lambda n: [(prompt, pool.first(n))], examiner))
    scores = search.evaluator.scores(prompt, pool.rows) if len(pool) else np.empty((0, 1))
    if not (kept := answered(scores)):
        return pool.first(0)
    sureness, chosen = log_softmax(centre(scores[kept])).round(9), dict[int, int]()
    for turn in range(min(count, max(len(kept) // _LABELLED, _FEWEST_LINES // 2), len(kept))):
        label = turn % scores.shape[1]
        chosen[kept[best := int(sureness[:, label].argmax())]] = label
        sureness[best] = -np.inf
    return replace(pool.take(list(chosen)), targets=np.array([*chosen.values()]))
