"""Puts prompts to rows whose answers are known, for races, verdicts and `evaluate` alike."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.prompts.ensemble import Answerer
from bbt.prompts.listing import Replies
from bbt.prompts.prompt import Prompt
from bbt.prompts.verbalizer import unread
from bbt.scoring.evaluator import Evaluator, answered
from bbt.scoring.memory import Memory
from bbt.scoring.metrics import Metric
from bbt.scoring.requests import usage_of
from bbt.scoring.thinker import Thinker
from bbt.scoring.trial import LabelTrial, Trial, fitted
from bbt.service.budget import Usage
from bbt.service.gateway import Gateway

Exam = tuple[Prompt, Examples]


@dataclass(frozen=True)
class Case:
    """What a prompt made of one row."""

    row: dict[str, str]
    right: str
    given: str
    merit: float
    closeness: float
    feedback: str = ""
    sureness: float = 0.0  # the probability of the given label


class Examiner(ABC):
    """Its arrays are (rows, `columns`), and NaN for a refused row."""

    memory: Memory[Any]

    def __init__(self, gateway: Gateway, metric: Metric) -> None:
        self._gateway, self.backend, self.metric = gateway, gateway.backend, metric

    @abstractmethod
    def columns(self, prompt: Prompt) -> int: ...

    @abstractmethod
    def scores(self, exams: Sequence[Exam]) -> list[Floats]:
        """As they come, before anything is fitted to them."""

    @abstractmethod
    def trial(self, prompt: Prompt, rows: Examples, scores: Floats, *, fits: bool) -> Trial: ...

    def queries_a_row(self, prompt: Prompt) -> int:
        return prompt.queries

    def usage(self, prompt: Prompt, rows: Examples) -> Usage:
        """The most that `scores` can still cost."""
        new = self.memory.unasked(prompt, rows.rows)
        return self._gateway.priced(usage_of(self.backend, prompt, new))


class AnswerExaminer(Examiner):
    """Marks the answers that a prediction would give."""

    thinker: Thinker

    @abstractmethod
    def results(self, exams: Sequence[tuple[Answerer, Examples]]) -> list[Floats]:
        """What the metric takes."""

    @abstractmethod
    def unread(self, answerer: Answerer, rows: Examples) -> NDArray[np.bool_]:
        """For rows that have results, whether the reply gave no whole answer."""

    @abstractmethod
    def cases(self, answerer: Answerer, rows: Examples) -> list[Case]:
        """Of the rows that were not refused."""


class LabelExaminer(AnswerExaminer):
    def __init__(self, gateway: Gateway, metric: Metric) -> None:
        super().__init__(gateway, metric)
        self.evaluator = Evaluator(gateway)
        self.memory, self.thinker = self.evaluator.memory, self.evaluator.thinker

    def columns(self, prompt: Prompt) -> int:
        return len(prompt.verbalizer.labels)

    def scores(self, exams: Sequence[Exam]) -> list[Floats]:
        return [own.scores for own in self.evaluator.replies([(p, rows.rows) for p, rows in exams])]

    def trial(self, prompt: Prompt, rows: Examples, scores: Floats, *, fits: bool) -> Trial:
        replies = Replies.of(scores)
        if len(rows) and prompt.verbalizer.readout:
            (replies,) = self.evaluator.replies([(prompt, rows.rows)])
        return (fitted if fits else LabelTrial.of)(prompt, rows, replies)

    def results(self, exams: Sequence[tuple[Answerer, Examples]]) -> list[Floats]:
        scored = self.evaluator.many([(answerer, rows.rows) for answerer, rows in exams])
        read = [(one.verbalizer, own) for (one, _), own in zip(exams, scored, strict=True)]
        if not self.metric.of_labels:
            return [verbalizer.read(scores) for verbalizer, scores in read]
        return [verbalizer.tilted(verbalizer.read(scores)) for verbalizer, scores in read]

    def unread(self, answerer: Answerer, rows: Examples) -> NDArray[np.bool_]:
        return unread(self.evaluator.scores(answerer, rows.rows))

    def cases(self, answerer: Answerer, rows: Examples) -> list[Case]:
        verbalizer = answerer.verbalizer
        logprobs = verbalizer.read(self.evaluator.scores(answerer, rows.rows))
        chances, given = np.exp(logprobs).tolist(), verbalizer.tilted(logprobs).argmax(axis=1)
        cases = []
        for i in answered(logprobs):
            right, own = int(rows.targets[i]), int(given[i])
            words = verbalizer.spell(right), verbalizer.spell(own)
            cases.append(
                Case(
                    rows.rows[i], *words, right == own, chances[i][right], sureness=chances[i][own]
                )
            )
        return cases
