"""Scores the labels of prompts on rows, and keeps the results by row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.ensemble import Answerer, Ensemble
from bbt.prompts.listing import Replies
from bbt.prompts.prompt import Job, Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import Population
from bbt.prompts.ties import TIE_BREAK, drawn_label
from bbt.prompts.verbalizer import log_softmax, unread
from bbt.scoring.memory import Memory
from bbt.scoring.requests import scoring
from bbt.scoring.thinker import Thinker
from bbt.service.gateway import Gateway


def answered(*scores: Floats) -> list[int]:
    """The rows that none of these (rows, labels) arrays had refused."""
    return np.flatnonzero(~np.isnan(np.hstack(scores)).any(axis=1)).tolist()


def label_scores(prompt: Prompt, replies: Replies) -> Floats:
    """Uncalibrated: the label words' own, or what the prompt's readout makes of the replies."""
    if not (readout := prompt.verbalizer.readout):
        return replies.scores
    scores = readout.scores(replies)
    # A reply with nothing to read keeps its drawn label, and shows as a guess.
    blind = unread(replies.scores) & (unread(scores) | ~np.isfinite(replies.logprobs).any(axis=1))
    return np.where(blind[:, None], replies.scores, scores)


class Evaluator:
    """A row that the service refused has NaN for its scores. No row is asked about twice."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self.thinker = gateway, Thinker(gateway)
        self.memory = Memory(self._buy)

    def population(self, prompt: Prompt, soft: Population, rows: Inputs) -> Floats:
        """Uncalibrated label scores, (members, rows, labels), with `soft` in the prompt."""
        (logprobs,) = self._gateway.score([scoring(prompt, prompt.render(rows), soft)])
        return prompt.verbalizer.scores(logprobs)

    def replies(self, jobs: Sequence[Job]) -> list[Replies]:
        """Of each prompt on its rows. Their scores are the label words', by label."""
        return [*map(Replies.joined, self.memory.get(jobs))]

    def many(self, jobs: Sequence[tuple[Answerer, Inputs]]) -> list[Floats]:
        """Uncalibrated label scores, (rows, labels), of each answerer on its rows."""
        members = [job for answerer, rows in jobs for job in answerer.jobs(rows)]
        scores = map(label_scores, [member for member, _ in members], self.replies(members))
        return [
            one.pool([next(scores) for _ in one.members])
            if isinstance(one, Ensemble)
            else next(scores)
            for one, _ in jobs
        ]

    def scores(self, answerer: Answerer, rows: Inputs) -> Floats:
        return self.many([(answerer, rows)])[0]

    def _buy(self, jobs: list[Job]) -> Iterator[list[Replies]]:
        asked = [[scoring(p, texts) for texts in self.thinker.texts(p, rows)] for p, rows in jobs]
        bought = iter(self._gateway.replies([request for own in asked for request in own]))
        for (prompt, rows), requests in zip(jobs, asked, strict=True):
            samples = [next(bought) for _ in requests]
            scores = _voted([_by_label(prompt, rows, sample.scores) for sample in samples])
            replies = replace(samples[0], scores=scores)
            yield [replies[i : i + 1] for i in range(len(rows))]


def _voted(samples: list[Floats]) -> Floats:
    """The mean of the samples' probabilities. One that was refused or unread has no vote."""
    if len(samples) == 1:
        return samples[0]
    stacked = np.array(samples)
    silent = unread(stacked) | np.isnan(stacked[..., 0])
    votes = np.where(silent[..., None], -np.inf, log_softmax(stacked))
    pooled = log_softmax(np.logaddexp.reduce(votes, axis=0))
    return np.where(silent.all(axis=0)[:, None], samples[0], pooled)


def _by_label(prompt: Prompt, rows: Inputs, logprobs: Floats) -> Floats:
    scores = prompt.verbalizer.scores(logprobs)
    # Having more words is no evidence for a label.
    scores[np.ptp(logprobs, axis=1) == 0] = 0.0
    best = scores == scores.max(axis=1, keepdims=True)
    for i in np.flatnonzero(best.sum(axis=1) > 1).tolist():
        tied = np.flatnonzero(best[i]).tolist()
        scores[i, drawn_label(rows[i], tied, prompt.verbalizer.words)] += TIE_BREAK
    return scores
