"""Gets free-text answers for prompts on rows, and keeps them by row."""

from collections.abc import Iterator, Sequence

from bbt.prompts.parser import Output, commonest
from bbt.scoring.memory import Job, Memory
from bbt.scoring.requests import writing
from bbt.scoring.thinker import Thinker
from bbt.service.gateway import Gateway


class Author:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self.thinker = gateway, Thinker(gateway)
        self.memory = Memory(self._buy)

    def outputs(self, jobs: Sequence[Job]) -> list[list[Output]]:
        return self.memory.get(jobs)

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
