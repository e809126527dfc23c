"""Metrics of free-text answers. A row takes its best score over the accepted answers."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from bbt.arrays import Floats, Ints
from bbt.data.examples import Solution
from bbt.prompts.entities import read_entities
from bbt.scoring.metrics import Metric, first_mean
from bbt.text import fold, normal_answer, spaced, words

# The columns of a row's marks. Closeness is a smooth sign of how near the model came.
CLOSENESS, UNREAD, MERIT = range(3)
# A sign must not follow a word or a number, as in "3-5" or "B-52".
_NUMBER = re.compile(
    r"""(?P<minus>(?<![\w)])[-\u2212])? [$\u20ac\u00a3]?
    (?: (?P<comma>(?<![\d,])\d{1,30},\d{1,2}(?!\d|,\d))
      | (?P<plain>(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,99})(?:\.\d{1,99})?|\.\d{1,99})
        (?P<power>[eE][-+]?\d{1,3})? (?:/(?P<over>[1-9]\d{0,30}))? )""",
    re.VERBOSE,
)
_ANNOUNCED = re.compile(r"answer(?: is|:)|####|\\boxed", re.IGNORECASE)
_BLEU_ORDERS = 4


@dataclass(frozen=True)
class Grade:
    """`merit` runs from 0 to 1. `counts` are what a metric over all rows adds up."""

    merit: float
    feedback: str = ""
    counts: Sequence[float] = ()


Grader = Callable[[str, Solution], Grade]


def _merits(marks: Floats, _: Ints) -> Floats:
    return marks[:, MERIT:]


@dataclass(frozen=True)
class TextMetric(Metric):
    """A `lenient` metric allows other words around the answer, or in its place. The likelihood of
    the accepted answer then says little about it. Without `grade`, a model is the judge.
    """

    tally: Callable[[Floats, Ints], Floats] = _merits
    finish: Callable[[Floats], Floats] = first_mean
    grade: Grader | None = None
    lenient: bool = False
    counts: int = 0


def _best_of(score: Callable[[str, str], float]) -> Grader:
    return lambda output, right: Grade(max(float(score(output, one)) for one in right.answers))


def _exact_match(output: str, answer: str) -> bool:
    return normal_answer(output) == normal_answer(answer)


def _contains(output: str, answer: str) -> bool:
    """As whole words, so that "no" is not in "know", nor "5" in "-5" or "1.5"."""
    said, wanted = (" ".join(spaced(normal_answer(text)).split()) for text in (output, answer))
    before = r"(?<!\w)(?<!\d[.,])" + r"(?<!\s-)(?<!^-)" * wanted[0].isdigit()
    return bool(re.search(rf"{before}{re.escape(wanted)}(?!\w|[.,]\d)", said))


def token_f1(output: str, answer: str) -> float:
    said, wanted = Counter(words(output)), Counter(words(answer))
    if not (said and wanted):
        return _exact_match(output, answer)
    return 2 * (said & wanted).total() / (said.total() + wanted.total())


def final_number(text: str) -> Fraction | None:
    """The result that the last "answer is" announces, or else the last number."""
    *before, announced = _ANNOUNCED.split(text)
    result = announced.strip().partition("\n")[0].rpartition("=")[2]
    found = (before and [*_NUMBER.finditer(result)][:1]) or [*_NUMBER.finditer(text)]
    if not found:
        return None
    part = found[-1].groupdict("")
    digits = part["comma"].replace(",", ".") + part["plain"].replace(",", "") + part["power"]
    return Fraction("-" * bool(part["minus"]) + digits) / int(part["over"] or 1)


def _number_match(output: str, answer: str) -> bool:
    number = final_number(output)
    return number is not None and number == final_number(answer)


def _rouge_l(output: str, answer: str) -> float:
    return float(_rouge().score(answer, output)["rougeL"].fmeasure)


@cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops every letter outside ASCII. On ASCII, the two agree.
    return RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))


@cache
def _bleu() -> Any:
    from sacrebleu.metrics.bleu import BLEU

    return BLEU(effective_order=True)


def _bleu_counts(output: str, right: Solution) -> Grade:
    own = _bleu().sentence_score(spaced(output), [*map(spaced, right.answers)])
    counts = (own.sys_len, own.ref_len, *own.counts, *own.totals)
    return Grade(min(1.0, own.score / 100), counts=counts)


def _corpus_bleu(means: Floats) -> Floats:
    def score(own: Floats) -> float:
        # sacreBLEU takes whole counts, and without smoothing their scale makes no difference.
        _, said, wanted, *counts = (own * 1e9).round().astype(int).tolist()
        hits, totals = counts[:_BLEU_ORDERS], counts[_BLEU_ORDERS:]
        found = _bleu().compute_bleu(hits, totals, said, wanted, effective_order=True)
        return min(1.0, float(found.score) / 100)

    return np.apply_along_axis(score, -1, means)


def _span_counts(output: str, right: Solution) -> Grade:
    said, wanted = (
        Counter((" ".join(words(name)) or name, fold(kind)) for name, kind in read_entities(line))
        for line in (output, right.answers[0])
    )
    hits, total = (said & wanted).total(), said.total() + wanted.total()
    return Grade(2 * hits / total if total else 1.0, counts=(hits, total))


def _span_f1(means: Floats) -> Floats:
    _, hits, total = np.moveaxis(means, -1, 0)
    return np.where(total > 1e-12, 2 * hits / np.maximum(total, 1e-12), 1.0)


TEXT_METRICS = {
    "exact_match": TextMetric(grade=_best_of(_exact_match)),
    "contains": TextMetric(grade=_best_of(_contains), lenient=True),
    "token_f1": TextMetric(grade=_best_of(token_f1)),
    "number_match": TextMetric(grade=_best_of(_number_match), lenient=True),
    "bleu": TextMetric(finish=_corpus_bleu, grade=_bleu_counts, counts=2 + 2 * _BLEU_ORDERS),
    "rouge_l": TextMetric(grade=_best_of(_rouge_l)),
    "span_f1": TextMetric(finish=_span_f1, grade=_span_counts, counts=2),
    "judge": TextMetric(lenient=True),
}
