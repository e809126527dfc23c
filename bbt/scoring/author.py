"""Gets free-text answers for prompts on rows, and keeps them by row."""

from collections.abc import Iterator, Sequence

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.ensemble import Answerer, Ensemble
from bbt.prompts.parser import Output, commonest
from bbt.prompts.prompt import Job
from bbt.prompts.similarity import Inputs
from bbt.prompts.tagger import Tagger
from bbt.prompts.verbalizer import unread
from bbt.scoring.evaluator import Evaluator
from bbt.scoring.memory import Memory
from bbt.scoring.requests import writing
from bbt.scoring.thinker import Thinker
from bbt.service.gateway import Gateway


class Author:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self.thinker = gateway, Thinker(gateway)
        self.memory, self._evaluator = Memory(self._buy), Evaluator(gateway)

    def outputs(self, asked: Sequence[tuple[Answerer, Inputs]]) -> list[list[Output]]:
        jobs = [job for one, rows in asked if not isinstance(one, Tagger) for job in one.jobs(rows)]
        written = iter(self.memory.get(jobs))

        def voted(one: Answerer) -> list[Output]:
            weights = one.weights if isinstance(one, Ensemble) else ()
            each = [next(written) for _ in one.members]
            return [commonest(outputs, weights) for outputs in zip(*each, strict=True)]

        return [self._tagged(one, r) if isinstance(one, Tagger) else voted(one) for one, r in asked]

    def _tagged(self, tagger: Tagger, rows: Inputs) -> list[Output]:
        verbalizer, each = tagger.verbalizer, [*map(tagger.spans.questions, rows)]
        questions = [question for own in each for question in own]
        scores: Floats = np.empty((0, len(verbalizer.labels)))
        if questions:
            scores = self._evaluator.scores(tagger.members[0], questions)
        # A reply with nothing to read shows no entity.
        logits = np.where(unread(scores)[:, None], 0, verbalizer.tilted(verbalizer.read(scores)))
        parts = np.split(logits, np.cumsum([*map(len, each)])[:-1])
        return [
            Output("", "refused")
            if np.isnan(own).any()
            else Output(tagger.spans.tagged(row, verbalizer.labels, own.tolist()))
            for row, own in zip(rows, parts, strict=True)
        ]

    def _buy(self, jobs: list[Job]) -> Iterator[list[Output]]:
        facts = self._gateway.backend.facts
        asked = [
            [writing(p, own, facts) for own in self.thinker.texts(p, rows)] for p, rows in jobs
        ]
        bought = iter(self._gateway.write([request for own in asked for request in own]))
        for (prompt, _), requests in zip(jobs, asked, strict=True):
            samples = [
                [
                    prompt.parser.output(written.text, text, written.problem)
                    for text, written in zip(request.texts, next(bought), strict=True)
                ]
                for request in requests
            ]
            yield [commonest(outputs) for outputs in zip(*samples, strict=True)]
