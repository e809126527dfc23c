"""What the methods share in which a model writes instructions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods.base import Search
from bbt.methods.proposals import Solved, gist, read_instruction
from bbt.methods.race import Racing
from bbt.prompts.prompt import Prompt
from bbt.prompts.reply import names_all
from bbt.prompts.template import Rendered
from bbt.prompts.verbalizer import LONGEST_LIST
from bbt.service.protocol import GenerateRequest

# Duplicates and unusable replies are asked for again, up to this many requests a candidate.
TRIES = 2
_USUAL_LENGTH = 400
_CHARACTERS_A_TOKEN = 3

# A request to the proposer, and the rows that it shows.
Brief = tuple[Rendered, Sequence[Solved]]


class Instructing(Racing):
    examples: int = Field(8, ge=1, le=50)
    temperature: float = Field(0.9, gt=0, le=2)
    max_length: int | None = Field(None, ge=20, le=50_000)

    def for_text(self) -> Self:
        return self

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        # Made of the rows' own words, since tokens to the character differ between languages.
        words = " ".join(cell for row in train.rows[:20] for cell in row.values()) + " "
        length = self.longest(prompt) if self.needs_proposer else 0
        filler = (words * (1 + length // len(words)))[:length]
        return replace(prompt, instruction=max(filler, prompt.instruction, key=len))

    def is_short(self, instruction: str) -> bool:
        return self.max_length is None or len(instruction) <= self.max_length

    def longest(self, prompt: Prompt) -> int:
        usual = max(_USUAL_LENGTH, len(prompt.instruction) * 3 // 2) + len(_label_line(prompt))
        return self.max_length or usual

    def room(self, prompt: Prompt) -> int:
        return max(32, self.longest(prompt) // _CHARACTERS_A_TOKEN)


class Writer:
    """Gets distinct instructions from the proposer."""

    def __init__(
        self,
        method: Instructing,
        prompt: Prompt,
        search: Search,
        rng: np.random.Generator,
        known: Sequence[str] = (),
    ) -> None:
        self._method, self._prompt, self._search, self._rng = method, prompt, search, rng
        self._seen = {gist(text) for text in (prompt.instruction, *known)}

    def write(self, count: int, brief: Callable[[int], Brief]) -> list[str]:
        method, found, asked = self._method, list[str](), 0
        while wanted := min(count - len(found), TRIES * count - asked):
            texts, shown = zip(*map(brief, range(asked, asked + wanted)), strict=True)
            request = GenerateRequest(
                texts,
                method.room(self._prompt),
                temperature=method.temperature,
                seed=int(self._rng.integers(2**30)),
            )
            asked += wanted
            replies = self._search.propose(request)
            found += filter(None, map(self._instruction, replies, shown))
        return found

    def _instruction(self, reply: str, examples: Sequence[Solved]) -> str:
        longest, prompt = self._method.longest(self._prompt), self._prompt
        text = read_instruction(reply, examples, longest)
        if not text or gist(text) in self._seen:
            return ""
        self._seen.add(gist(text))
        line = _label_line(prompt)
        if line and not names_all(f"{text} {prompt.template.text}", prompt.reader.choices):
            # The labels matter more than a last sentence.
            shorter = len(text + line) > longest and longest > 2 * len(line)
            kept = shorter and read_instruction(text, (), longest - len(line))
            text = (kept or text) + line * (len((kept or text) + line) <= longest)
        self._seen.add(gist(text))
        return text


def _label_line(prompt: Prompt) -> str:
    choices = ", ".join(prompt.reader.choices)
    return f"\nAnswer with one of: {choices}." if 0 < len(choices) <= LONGEST_LIST else ""
