"""Puts the winner and the baseline to the held-out rows."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.errors import ServiceError
from bbt.prompts.ensemble import Answerer
from bbt.runs.task import Task
from bbt.scoring.evaluator import answered
from bbt.scoring.examiner import AnswerExaminer, Case
from bbt.scoring.verdict import Difference, compare
from bbt.service.ledger import CapReached

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judgement:
    """The pairs are (baseline, winner)."""

    difference: Difference = field(default_factory=Difference)
    scores: tuple[float | None, ...] = (None, None)
    unread: tuple[int, ...] = (0, 0)
    cases: tuple[list[Case], ...] = ()

    @property
    def rows(self) -> int:
        return len(self.cases[0]) if self.cases else 0


def judge(
    task: Task,
    rows: list[int],
    winner: Answerer,
    examiner: AnswerExaminer,
    count_look: Callable[[int], int],
) -> Judgement:
    """`count_look` records a look at this many rows, and returns which look it is."""
    prompts, metric = (task.baseline, winner), examiner.metric
    results = _within_caps(examiner, prompts, task.examples.take(rows))
    look, kept = count_look(len(results[0])), answered(*results)
    if not kept:
        raise ServiceError("The service refused every held-out row, so there is no verdict.")
    judged = task.examples.take([rows[i] for i in kept])
    old, new = (own[kept] for own in results)
    return Judgement(
        compare(metric, old, new, judged.targets, groups=judged.groups, look=look),
        tuple(metric.score(own, judged.targets) for own in (old, new)),
        tuple(int(examiner.unread(prompt, judged).sum()) for prompt in prompts),
        tuple(examiner.cases(prompt, judged) for prompt in prompts),
    )


def _within_caps(
    examiner: AnswerExaminer, prompts: tuple[Answerer, ...], rows: Examples
) -> list[Floats]:
    """Lost requests may have eaten into the verdict's share. It then takes the rows that fit.

    Which rows those are does not depend on the answers, so the test stays fair.
    """
    try:
        return examiner.results([(prompt, rows) for prompt in prompts])
    except CapReached:
        done = []
        with suppress(CapReached):
            for i in range(len(rows)):
                done.append(examiner.results([(prompt, rows.take([i])) for prompt in prompts]))
        if 2 * len(done) < len(rows):
            raise
    if len(done) < len(rows):
        log.warning("The caps left room for %d of the %d held-out rows.", len(done), len(rows))
    return [np.concatenate(own) for own in zip(*done, strict=True)]
