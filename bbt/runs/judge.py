"""Puts the winner and the baseline to the held-out rows."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from bbt.arrays import Floats
from bbt.errors import ServiceError
from bbt.prompts.ensemble import Answerer
from bbt.prompts.similarity import Inputs
from bbt.prompts.verbalizer import unread
from bbt.runs.task import Task
from bbt.scoring.evaluator import Evaluator, answered
from bbt.scoring.metrics import Metric
from bbt.scoring.verdict import Difference, compare
from bbt.service.ledger import CapReached

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judgement:
    """The pairs are (baseline, winner)."""

    difference: Difference = field(default_factory=Difference)
    scores: tuple[float | None, ...] = (None, None)
    unread: tuple[int, ...] = (0, 0)
    rows: int = 0


def judge(
    task: Task,
    rows: list[int],
    winner: Answerer,
    evaluator: Evaluator,
    metric: Metric,
    count_look: Callable[[int], int],
) -> Judgement:
    """`count_look` records a look at this many rows, and returns which look it is."""
    prompts = (task.baseline, winner)
    scores = _within_caps(evaluator, prompts, task.examples.take(rows).rows)
    look, kept = count_look(len(scores[0])), answered(*scores)
    if not kept:
        raise ServiceError("The service refused every held-out row, so there is no verdict.")
    judged = [rows[i] for i in kept]
    targets = task.examples.targets[judged]
    old, new = (
        prompt.verbalizer.tilted(prompt.verbalizer.read(own[kept]))
        for prompt, own in zip(prompts, scores, strict=True)
    )
    return Judgement(
        compare(metric, old, new, targets, groups=task.examples.groups[judged], look=look),
        tuple(metric.score(logprobs, targets) for logprobs in (old, new)),
        tuple(int(unread(own[kept]).sum()) for own in scores),
        len(kept),
    )


def _within_caps(evaluator: Evaluator, prompts: tuple[Answerer, ...], rows: Inputs) -> list[Floats]:
    """Lost requests may have eaten into the verdict's share. It then takes the rows that fit.

    Which rows those are does not depend on the answers, so the test stays fair.
    """
    try:
        return evaluator.many([(prompt, rows) for prompt in prompts])
    except CapReached:
        done = []
        with suppress(CapReached):
            for row in rows:
                done.append(evaluator.many([(prompt, [row]) for prompt in prompts]))
        if 2 * len(done) < len(rows):
            raise
    if len(done) < len(rows):
        log.warning("The caps left room for %d of the %d held-out rows.", len(done), len(rows))
    return [np.concatenate(own) for own in zip(*done, strict=True)]
