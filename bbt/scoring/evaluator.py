"""Scores prompts on rows, and keeps the results by row."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.ensemble import Answerer, Ensemble
from bbt.prompts.listing import Replies
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.prompts.soft import Population
from bbt.prompts.verbalizer import TIE_BREAK, unread
from bbt.service.gateway import Gateway
from bbt.service.protocol import ScoreRequest

_ByRow = dict[tuple[str, ...], Replies]


def request_for(prompt: Prompt, rows: Inputs, soft: Population | None = None) -> ScoreRequest:
    if soft is None and prompt.soft:
        soft = Population(prompt.soft)
    words, readout = prompt.verbalizer, prompt.verbalizer.readout
    return ScoreRequest(
        prompt.render(rows),
        words.answers,
        soft,
        words.any_case,
        relative=True,
        from_text=words.from_text,
        top=readout.top if readout else 0,
        top_only=bool(readout and readout.words is None),
    )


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
        self._gateway = gateway
        self._memory: dict[tuple[str, str], list[tuple[Prompt, _ByRow]]] = defaultdict(list)

    def population(self, prompt: Prompt, soft: Population, rows: Inputs) -> Floats:
        """Uncalibrated label scores, (members, rows, labels), with `soft` in the prompt."""
        (logprobs,) = self._gateway.score([request_for(prompt, rows, soft)])
        return prompt.verbalizer.scores(logprobs)

    def unasked(self, prompt: Prompt, rows: Inputs) -> Inputs:
        """Those of the rows that have no reply yet, each once."""
        known = self._known(prompt)
        return list({key: row for row in rows if (key := _key(row)) not in known}.values())

    def remembered(self, prompt: Prompt, rows: Inputs) -> int:
        """How many of the first rows have replies."""
        known = self._known(prompt)
        return next((i for i, row in enumerate(rows) if _key(row) not in known), len(rows))

    def replies(self, jobs: Sequence[tuple[Prompt, Inputs]]) -> list[Replies]:
        """Of each prompt on its rows. Their scores are the label words', by label."""
        new = [(prompt, some) for prompt, rows in jobs if (some := self.unasked(prompt, rows))]
        bought = self._gateway.replies([request_for(prompt, rows) for prompt, rows in new])
        for (prompt, rows), replies in zip(new, bought, strict=True):
            replies = replace(replies, scores=_by_label(prompt, rows, replies.scores))
            self._known(prompt).update((_key(r), replies[i : i + 1]) for i, r in enumerate(rows))
        wanted = ((self._known(prompt), rows) for prompt, rows in jobs)
        return [Replies.joined([known[_key(row)] for row in rows]) for known, rows in wanted]

    def many(self, jobs: Sequence[tuple[Answerer, Inputs]]) -> list[Floats]:
        """Uncalibrated label scores, (rows, labels), of each answerer on its rows."""
        members = [(member, rows) for answerer, rows in jobs for member in answerer.members]
        scores = map(label_scores, [member for member, _ in members], self.replies(members))
        return [
            one.pool([next(scores) for _ in one.members])
            if isinstance(one, Ensemble)
            else next(scores)
            for one, _ in jobs
        ]

    def scores(self, answerer: Answerer, rows: Inputs) -> Floats:
        return self.many([(answerer, rows)])[0]

    def logprobs(self, answerer: Answerer, rows: Inputs) -> Floats:
        """Log-probabilities of the labels, (rows, labels)."""
        return answerer.verbalizer.read(self.scores(answerer, rows))

    def _known(self, prompt: Prompt) -> _ByRow:
        # A prompt has no hash, since its demonstrations' rows have none.
        sent, alike = prompt.unfitted(), self._memory[prompt.template.text, prompt.instruction]
        if (known := next((known for other, known in alike if other == sent), None)) is None:
            alike.append((sent, known := {}))
        return known


def _key(row: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(row[name] for name in sorted(row))


def _by_label(prompt: Prompt, rows: Inputs, logprobs: Floats) -> Floats:
    scores = prompt.verbalizer.scores(logprobs)
    # Having more words is no evidence for a label.
    scores[np.ptp(logprobs, axis=1) == 0] = 0.0
    best = scores == scores.max(axis=1, keepdims=True)
    for i in np.flatnonzero(best.sum(axis=1) > 1).tolist():
        # A tie goes to a label drawn by the row's text, and not always to the first.
        tied = sorted(np.flatnonzero(best[i]), key=prompt.verbalizer.words.__getitem__)
        draw = np.random.default_rng(zlib.crc32(repr(_key(rows[i])).encode()))
        scores[i, draw.choice(tied)] += TIE_BREAK
    return scores
