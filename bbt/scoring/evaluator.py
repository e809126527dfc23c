"""Scores prompts on rows, and keeps the results by row."""

from collections.abc import Mapping, Sequence

from bbt.arrays import Floats
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Population
from bbt.service.gateway import Gateway
from bbt.service.protocol import ScoreRequest

Inputs = Sequence[Mapping[str, str]]


def request_for(prompt: Prompt, rows: Inputs, soft: Population | None = None) -> ScoreRequest:
    if soft is None and prompt.soft:
        soft = Population(prompt.soft)
    texts = tuple(map(prompt.render, rows))
    verbalizer = prompt.verbalizer
    return ScoreRequest(texts, verbalizer.answers, soft, verbalizer.any_case, relative=True)


class Evaluator:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def population(self, prompt: Prompt, soft: Population | None, rows: Inputs) -> Floats:
        """Uncalibrated label scores, (members, rows, labels), with `soft` in the prompt."""
        return prompt.verbalizer.scores(self._gateway.score(request_for(prompt, rows, soft)))

    def scores(self, prompt: Prompt, rows: Inputs) -> Floats:
        """Uncalibrated label scores, (rows, labels)."""
        scores: Floats = self.population(prompt, None, rows)[0]
        return scores

    def logprobs(self, prompt: Prompt, rows: Inputs) -> Floats:
        """The prompt's log-probabilities of the labels, (rows, labels)."""
        return prompt.verbalizer.read(self.scores(prompt, rows))
