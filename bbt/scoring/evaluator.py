"""Scores prompts on rows, and keeps the results by row."""

import zlib
from collections.abc import Sequence

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import Population
from bbt.prompts.verbalizer import TIE_BREAK
from bbt.service.gateway import Gateway
from bbt.service.protocol import ScoreRequest


def request_for(prompt: Prompt, rows: Inputs, soft: Population | None = None) -> ScoreRequest:
    if soft is None and prompt.soft:
        soft = Population(prompt.soft)
    words = prompt.verbalizer
    return ScoreRequest(
        prompt.render(rows),
        words.answers,
        soft,
        words.any_case,
        relative=True,
        from_text=words.from_text,
    )


def answered(*scores: Floats) -> list[int]:
    """The rows that none of these (rows, labels) arrays had refused."""
    return np.flatnonzero(~np.isnan(np.hstack(scores)).any(axis=1)).tolist()


class Evaluator:
    """A row that the service refused has NaN for its scores."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def population(self, prompt: Prompt, soft: Population, rows: Inputs) -> Floats:
        """Uncalibrated label scores, (members, rows, labels), with `soft` in the prompt."""
        (logprobs,) = self._gateway.score([request_for(prompt, rows, soft)])
        return prompt.verbalizer.scores(logprobs)

    def many(self, jobs: Sequence[tuple[Prompt, Inputs]]) -> list[Floats]:
        """Uncalibrated label scores, (rows, labels), of each prompt on its rows."""
        requests = [request_for(prompt, rows) for prompt, rows in jobs]
        replies = self._gateway.score(requests)
        return [
            self._label_scores(prompt, request, logprobs[0])
            for (prompt, _), request, logprobs in zip(jobs, requests, replies, strict=True)
        ]

    def scores(self, prompt: Prompt, rows: Inputs) -> Floats:
        return self.many([(prompt, rows)])[0]

    def logprobs(self, prompt: Prompt, rows: Inputs) -> Floats:
        """The prompt's log-probabilities of the labels, (rows, labels)."""
        return prompt.verbalizer.read(self.scores(prompt, rows))

    def _label_scores(self, prompt: Prompt, request: ScoreRequest, logprobs: Floats) -> Floats:
        scores = prompt.verbalizer.scores(logprobs)
        # Having more words is no evidence for a label.
        scores[np.ptp(logprobs, axis=1) == 0] = 0.0
        best = scores == scores.max(axis=1, keepdims=True)
        for i in np.flatnonzero(best.sum(axis=1) > 1):
            # A tie goes to a label drawn by the row's text, and not always to the first.
            tied = sorted(np.flatnonzero(best[i]), key=prompt.verbalizer.words.__getitem__)
            draw = np.random.default_rng(zlib.crc32(repr(request.texts[i].fields).encode()))
            scores[i, draw.choice(tied)] += TIE_BREAK
        return scores
