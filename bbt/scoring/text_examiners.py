"""Two ways to examine free text: mark what the model writes, or ask how likely the answer is."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bbt.arrays import Floats
from bbt.data.examples import Examples, Solution
from bbt.prompts.ensemble import Answerer
from bbt.prompts.parser import Output
from bbt.prompts.prompt import Job, Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import Population
from bbt.scoring.author import Author
from bbt.scoring.examiner import AnswerExaminer, Case, Exam, Examiner, LabelExaminer
from bbt.scoring.memory import Memory, row_key
from bbt.scoring.metrics import Metric
from bbt.scoring.referee import Answered, Referee, longest_answers
from bbt.scoring.requests import likelihood
from bbt.scoring.text_metrics import CLOSENESS, MERIT, UNREAD, Grade, TextMetric, token_f1
from bbt.scoring.trial import TextTrial, Trial
from bbt.service.budget import Usage
from bbt.service.gateway import Gateway, estimate
from bbt.service.protocol import ScoreRequest
from bbt.text import normal_answer

# About a word. Likelihoods are taken for each, so that long answers do not outweigh short ones.
_BYTES_A_UNIT = 5
# Softens a likelihood, so that one sure mistake counts for no more than one wrong row.
_SOFTNESS = 3.0
# Of a written answer's closeness, the part that comes from the words it shares with a right one.
_OVERLAP_SHARE = 0.25


def open_examiner(gateway: Gateway, metric: Metric, referee: Referee | None) -> AnswerExaminer:
    if isinstance(metric, TextMetric):
        return WritingExaminer(gateway, metric, referee)
    return LabelExaminer(gateway, metric)


class WritingExaminer(AnswerExaminer):
    """A reply is graded once, whichever prompts give it."""

    def __init__(self, gateway: Gateway, metric: TextMetric, referee: Referee | None) -> None:
        super().__init__(gateway, metric)
        self._author, self._metric, self._referee = Author(gateway), metric, referee
        self.memory, self.thinker = self._author.memory, self._author.thinker
        self._grades: dict[tuple[Solution, str], Grade | None] = {}

    def columns(self, prompt: Prompt) -> int:
        return MERIT + 1 + self._metric.counts

    def scores(self, exams: Sequence[tuple[Answerer, Examples]]) -> list[Floats]:
        outputs = self._author.outputs([(prompt, rows.rows) for prompt, rows in exams])
        done = [
            [*zip(rows.rows, rows.solutions, own, strict=True)]
            for (_, rows), own in zip(exams, outputs, strict=True)
        ]
        self._grade([(r, s, o.text) for own in done for r, s, o in own if o.problem != "refused"])
        return [np.array([self._marks(right, output) for _, right, output in own]) for own in done]

    def trial(self, prompt: Prompt, rows: Examples, scores: Floats, *, fits: bool = False) -> Trial:
        return TextTrial(prompt, rows, scores, "overlap")

    def results(self, exams: Sequence[tuple[Answerer, Examples]]) -> list[Floats]:
        return self.scores(exams)

    def unread(self, answerer: Answerer, rows: Examples) -> NDArray[np.bool_]:
        return np.asarray(self.results([(answerer, rows)])[0][:, UNREAD] == 1)

    def cases(self, answerer: Answerer, rows: Examples) -> list[Case]:
        (marks,) = self.scores([(answerer, rows)])
        (outputs,) = self._author.outputs([(answerer, rows.rows)])
        return [
            Case(row, right.answers[0], output.text, grade.merit, own[CLOSENESS], grade.feedback)
            for row, right, output, own in zip(
                rows.rows, rows.solutions, outputs, marks, strict=True
            )
            if (grade := self._grade_of(right, output))
        ]

    def queries_a_row(self, prompt: Prompt) -> int:
        return prompt.queries + bool(self._referee)

    def usage(self, prompt: Prompt, rows: Examples) -> Usage:
        usage = super().usage(prompt, rows)
        if not self._referee:
            return usage
        new = {*map(row_key, self.memory.unasked(prompt, rows.rows))}
        replies = [one for one in longest_answers(prompt, rows) if row_key(one[0]) in new]
        return usage + self._referee.usage(replies)

    def _grade(self, answered: Sequence[Answered]) -> None:
        doubtful: dict[tuple[Solution, str], Answered] = {}
        for row, right, text in answered:
            if (right, text) in self._grades:
                continue
            if self._metric.grade:
                self._grades[right, text] = self._metric.grade(text, right)
            elif text and not self._needs_no_judge(text, right):
                doubtful[right, text] = row, right, text
            else:
                self._grades[right, text] = Grade(float(bool(text)))
        if self._referee:
            self._grades.update(
                zip(doubtful, self._referee.grades([*doubtful.values()]), strict=True)
            )

    def _needs_no_judge(self, text: str, right: Solution) -> bool:
        """The user's own rubric may ask for more than the right words."""
        assert self._referee
        return not self._referee.rubric and normal_answer(text) in map(normal_answer, right.answers)

    def _grade_of(self, right: Solution, output: Output) -> Grade | None:
        return None if output.problem == "refused" else self._grades[right, output.text]

    def _marks(self, right: Solution, output: Output) -> list[float]:
        if not (grade := self._grade_of(right, output)):
            return [np.nan] * (MERIT + 1 + self._metric.counts)
        overlap = max(token_f1(output.text, answer) for answer in right.answers)
        closeness = grade.merit + _OVERLAP_SHARE * (overlap - grade.merit)
        return [closeness, bool(output.problem), grade.merit, *grade.counts]


class LikelihoodExaminer(Examiner):
    """One pass a row, with no writing, and a score that moves with every small gain."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway, TextMetric())
        self.memory = Memory(self._buy)
        self._answers: dict[tuple[str, ...], tuple[str, ...]] = {}

    def columns(self, prompt: Prompt) -> int:
        return MERIT + 1

    def scores(self, exams: Sequence[Exam]) -> list[Floats]:
        found = self.memory.get([(prompt, self._noted(rows)) for prompt, rows in exams])
        return [self.marks(np.array(own)) for own in found]

    @staticmethod
    def marks(likelihoods: Floats) -> Floats:
        return np.outer(np.exp(likelihoods / _SOFTNESS), [1, 0, 1])

    def trial(self, prompt: Prompt, rows: Examples, scores: Floats, *, fits: bool = False) -> Trial:
        return TextTrial(prompt, rows, scores)

    def usage(self, prompt: Prompt, rows: Examples) -> Usage:
        new = self.memory.unasked(prompt, self._noted(rows))
        usage = estimate(self.backend, self._request(prompt, new)) if new else Usage()
        return self._gateway.priced(usage)

    def population(self, prompt: Prompt, soft: Population, rows: Examples) -> Floats:
        """Log-likelihoods for each word, (members, rows, 1), with `soft` in the prompt."""
        return self._ask([self._request(prompt, self._noted(rows), soft)])[0]

    def _buy(self, jobs: list[Job]) -> Iterator[list[float]]:
        found = self._ask([self._request(prompt, rows) for prompt, rows in jobs])
        return (own.ravel().tolist() for own in found)

    def _ask(self, requests: list[ScoreRequest]) -> list[Floats]:
        sizes = ([[len(text.expected[0].encode())] for text in r.texts] for r in requests)
        found = zip(self._gateway.score(requests), sizes, strict=True)
        return [own / np.maximum(1, np.array(size) / _BYTES_A_UNIT) for own, size in found]

    def _noted(self, rows: Examples) -> Inputs:
        for row, solution in zip(rows.rows, rows.solutions, strict=True):
            self._answers.setdefault(row_key(row), solution.answers)
        return rows.rows

    def _request(
        self, prompt: Prompt, rows: Inputs, soft: Population | None = None
    ) -> ScoreRequest:
        return likelihood(prompt, rows, [self._answers[row_key(row)] for row in rows], soft)
