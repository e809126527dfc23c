"""Has a model write its thoughts, for prompts that reason."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bbt.prompts.prompt import Job, Prompt
from bbt.prompts.reply import before_stop, without_thought
from bbt.prompts.similarity import Inputs
from bbt.scoring.memory import Memory
from bbt.scoring.requests import Texts, thinking
from bbt.service.gateway import Gateway
from bbt.service.protocol import GenerateRequest


class Thinker:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._samples: dict[int, Memory[str]] = {}

    def texts(self, prompt: Prompt, rows: Inputs) -> list[Texts]:
        """What the answers are read from: the rows as they are, or after each sample's thought."""
        texts, reasoning = prompt.render(rows), prompt.reasoning
        if not reasoning:
            return [texts]
        samples = (self.thoughts(prompt, rows, sample) for sample in range(reasoning.samples))
        return [tuple(map(reasoning.concluding, texts, thoughts)) for thoughts in samples]

    def thoughts(self, prompt: Prompt, rows: Inputs, sample: int = 0) -> list[str]:
        if not prompt.reasoning:
            return [""] * len(rows)
        memory = self._samples.setdefault(sample, Memory(partial(self._think, sample)))
        single = replace(prompt, reasoning=replace(prompt.reasoning, samples=1))
        return memory.get([(single, rows)])[0]

    def _think(self, sample: int, jobs: list[Job]) -> Iterator[list[str]]:
        for prompt, rows in jobs:
            texts = prompt.render(rows)
            thoughts = self._write(thinking(prompt, texts, sample))
            yield self._in_parts(prompt, texts, thoughts, sample)

    def _in_parts(self, prompt: Prompt, texts: Texts, listed: list[str], sample: int) -> list[str]:
        """Each listed question is answered in turn. A thought that lists none stays as it is."""
        assert prompt.reasoning
        questions, asking = [*map(prompt.reasoning.questions, listed)], prompt.reasoning.asking
        solved: dict[int, str] = defaultdict(str)
        for step in range(max(map(len, questions))):
            going = [i for i, own in enumerate(questions) if step < len(own)]
            asked = tuple(asking(texts[i], solved[i], questions[i][step]) for i in going)
            answers = self._write(thinking(prompt, asked, sample, step=True))
            for i, text, answer in zip(going, asked, answers, strict=True):
                solved[i] = "".join((*text.before[-2:], answer))
        return [solved.get(i, thought) for i, thought in enumerate(listed)]

    def _write(self, request: GenerateRequest) -> list[str]:
        replies = map(without_thought, self._gateway.generate(request))
        return [before_stop(reply, request.stops)[0].strip() for reply in replies]
