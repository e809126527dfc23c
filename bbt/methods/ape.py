"""`ape`: a model proposes instructions, and they are raced (Zhou et al. 2022, arXiv:2211.01910)."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from bbt.data.examples import Examples
from bbt.methods import proposals
from bbt.methods.base import Search
from bbt.methods.proposals import Solved, gist
from bbt.methods.race import Race, Racing, field_size, least_queries
from bbt.prompts.prompt import Prompt
from bbt.prompts.reply import names_all
from bbt.prompts.template import Rendered
from bbt.prompts.verbalizer import LONGEST_LIST
from bbt.service.protocol import Capability, GenerateRequest

log = logging.getLogger(__name__)

_FEWEST_CANDIDATES = 3
_FIRST_HEAT_SHARE = 2 / 3
_PARENTS = 3
# Duplicates and unusable replies are asked for again, up to this many requests a candidate.
_TRIES = 2
_USUAL_LENGTH = 400
_CHARACTERS_A_TOKEN = 3


class Ape(Racing):
    candidates: int = Field(24, ge=0, le=500)
    resamples: int = Field(8, ge=0, le=500)
    rounds: int = Field(2, ge=1, le=20)
    examples: int = Field(8, ge=1, le=50)
    temperature: float = Field(0.9, gt=0, le=2)
    max_length: int | None = Field(None, ge=20, le=50_000)
    instructions: tuple[str, ...] = ()

    @field_validator("instructions", mode="before")
    @classmethod
    def _take_one(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @property
    def needs_proposer(self) -> bool:
        return bool(self.candidates or (self.resamples and self.rounds > 1))

    def least_queries(self, train: int, selection: int) -> int:
        written = min(self.candidates, _FEWEST_CANDIDATES)
        return _TRIES * written + least_queries(written + len(self.instructions))

    def most_queries(self, train: int, selection: int) -> int:
        first = self.race_queries(self.candidates + len(self.instructions), train + selection)
        later = self.resamples and self.race_queries(self.resamples, train + selection)
        written = _TRIES * (self.candidates + (self.rounds - 1) * self.resamples)
        return max(self.least_queries(0, 0), written + first + (self.rounds - 1) * later)

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        # Made of the rows' own words, since tokens to the character differ between languages.
        words = " ".join(cell for row in train.rows[:20] for cell in row.values()) + " "
        length = self._longest(prompt) if self.needs_proposer else 0
        filler = (words * (1 + length // len(words)))[:length]
        texts = (filler, prompt.instruction, *self.instructions)
        return replace(prompt, instruction=max(texts, key=len))

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        examples = proposals.longest_examples(prompt, train, self.examples)
        text = proposals.reworded(prompt, self.largest(prompt, train).instruction, examples)
        request = GenerateRequest((text,), self._room(prompt))
        return request, _TRIES * sum(self.sizes(queries))

    def sizes(self, queries: int) -> list[int]:
        """How many candidates each round writes."""
        rest = queries * (1 - _FIRST_HEAT_SHARE) / max(1, self.rounds - 1)
        resamples = field_size(int(rest), self.resamples)
        later = [resamples] * (self.rounds - 1) if resamples >= min(2, self.resamples) > 0 else []
        own = len(self.instructions)
        first = int(queries * (_FIRST_HEAT_SHARE if later else 1))
        fitting = field_size(first, self.candidates + own) - own
        return [max(fitting, min(self.candidates, _FEWEST_CANDIDATES)), *later]

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        race, sizes = Race(self, search, prompt), self.sizes(search.queries_left)
        writer = _Writer(self, prompt, search, rng)
        own = [text for text in self.instructions if self._is_short(text)]
        found = own + writer.first(sizes[0])
        if not found:
            log.warning("ape has no new instruction to try, so the prompt stays as it is.")
        for turn, size in enumerate(sizes):
            if turn:
                parents = [e.prompt.instruction for e in race.standings if e.prompt.instruction]
                found = writer.around(parents[:_PARENTS], size, race.refused)
            entrants = race.enter(replace(prompt, instruction=text) for text in found)
            # Early rounds judge on few rows, so the runners-up get a second chance.
            again = race.standings[1 : 1 + max(_PARENTS, size - len(entrants))]
            again = [e for e in again if self._is_short(e.prompt.instruction)]
            later = len(sizes) - 1 - turn
            share = 1 / (later + 1) if turn or not later else _FIRST_HEAT_SHARE
            queries = int((search.queries_left - _TRIES * sum(sizes[turn + 1 :])) * share)
            defended = self._is_short(race.leader.prompt.instruction)
            race.heat(entrants + again, queries, defended=defended)
        return race.winner()

    def _is_short(self, instruction: str) -> bool:
        return self.max_length is None or len(instruction) <= self.max_length

    def _longest(self, prompt: Prompt) -> int:
        usual = max(_USUAL_LENGTH, len(prompt.instruction) * 3 // 2) + len(_label_line(prompt))
        return self.max_length or usual

    def _room(self, prompt: Prompt) -> int:
        return max(32, self._longest(prompt) // _CHARACTERS_A_TOKEN)


class _Writer:
    """Gets distinct instructions from the proposer."""

    def __init__(
        self, method: Ape, prompt: Prompt, search: Search, rng: np.random.Generator
    ) -> None:
        self._method, self._prompt, self._search, self._rng = method, prompt, search, rng
        self._seen = {gist(text) for text in (prompt.instruction, *method.instructions)}
        self._refused: list[dict[str, str]] = []

    def first(self, count: int) -> list[str]:
        """Induced from examples, by infilling too where that is on offer, and from the user's."""
        prompt, proposer = self._prompt, self._search.proposer
        ways: list[Callable[[list[Solved]], Rendered]] = [
            lambda examples: proposals.forward(prompt, examples)
        ] * 2
        if proposer and Capability.MASK_FILLING in proposer.backend.facts.capabilities:
            ways.insert(1, lambda examples: proposals.infilled(prompt, examples))
        if prompt.instruction:
            ways.append(lambda examples: proposals.reworded(prompt, prompt.instruction, examples))
        return self._write(count, lambda i, examples: ways[i % len(ways)](examples))

    def around(self, parents: list[str], count: int, refused: list[dict[str, str]]) -> list[str]:
        self._refused = refused

        def ask(i: int, examples: list[Solved]) -> Rendered:
            return proposals.reworded(self._prompt, parents[i % len(parents)], examples)

        return self._write(count, ask) if parents else []

    def _write(self, count: int, ask: Callable[[int, list[Solved]], Rendered]) -> list[str]:
        method, found, asked = self._method, list[str](), 0
        while wanted := min(count - len(found), _TRIES * count - asked):
            assert self._search.proposer
            shown = [self._examples() for _ in range(wanted)]
            request = GenerateRequest(
                tuple(ask(asked + i, examples) for i, examples in enumerate(shown)),
                method._room(self._prompt),
                temperature=method.temperature,
                seed=int(self._rng.integers(2**30)),
            )
            asked += wanted
            replies = self._search.proposer.generate(request)
            found += filter(None, map(self._instruction, replies, shown))
        return found

    def _instruction(self, reply: str, examples: list[Solved]) -> str:
        longest, prompt = self._method._longest(self._prompt), self._prompt
        text = proposals.read_instruction(reply, examples, longest)
        if not text or gist(text) in self._seen:
            return ""
        self._seen.add(gist(text))
        line = _label_line(prompt)
        if not names_all(f"{text} {prompt.template.text}", prompt.verbalizer.choices):
            # The labels matter more than a last sentence.
            shorter = len(text + line) > longest and longest > 2 * len(line)
            kept = shorter and proposals.read_instruction(text, (), longest - len(line))
            text = (kept or text) + line * (len((kept or text) + line) <= longest)
        self._seen.add(gist(text))
        return text

    def _examples(self) -> list[Solved]:
        train, count = self._search.train, self._method.examples
        return proposals.draw_examples(self._prompt, train, count, self._rng, self._refused)


def _label_line(prompt: Prompt) -> str:
    choices = ", ".join(prompt.verbalizer.choices)
    return f"\nAnswer with one of: {choices}." if len(choices) <= LONGEST_LIST else ""
