"""Gets free-text answers for prompts on rows, and keeps them by row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Rendered
from bbt.scoring.memory import Job, Memory
from bbt.scoring.requests import writing
from bbt.scoring.thinker import Thinker
from bbt.service.gateway import Gateway
from bbt.service.protocol import Written
from bbt.text import normal_answer


@dataclass(frozen=True)
class Output:
    """`problem` is `refused`, `unfinished` if the reply ran out of room, or `unread` if empty."""

    text: str
    problem: str | None = None
    thought: str = ""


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
                [_read(prompt, *pair) for pair in zip(request.texts, next(bought), strict=True)]
                for request in requests
            ]
            yield [_voted(outputs) for outputs in zip(*samples, strict=True)]


def _read(prompt: Prompt, text: Rendered, written: Written) -> Output:
    answer = prompt.parser.read(written.text, text)
    thought = text.fields[-1] if prompt.reasoning else ""
    return Output(answer, written.problem or (None if answer else "unread"), thought)


def _voted(outputs: Sequence[Output]) -> Output:
    """The commonest answer. The first sample, which is the likeliest, settles a tie."""
    if len(outputs) == 1:
        return outputs[0]
    votes = Counter(normal_answer(output.text) for output in outputs if output.text)
    return max(outputs, key=lambda output: votes[normal_answer(output.text)])
