"""`templates`: races variants of the user's template, a general bank, and a model's own."""

import logging
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from bbt.data.examples import Examples
from bbt.errors import InputError
from bbt.lists import by_turns
from bbt.methods import phrases
from bbt.methods.bank import around, bank, frames
from bbt.methods.base import Search
from bbt.methods.finals import open_race
from bbt.methods.proposals import draw_examples, longest_examples
from bbt.methods.race import FIRST_TEMPLATE_ROWS, Racing, field_size, least_queries
from bbt.methods.rewording import FEWEST_CANDIDATES, padded
from bbt.methods.settings import Texts
from bbt.methods.variants import variants
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Template
from bbt.service.protocol import Backend, Capability, Facts, GenerateRequest

log = logging.getLogger(__name__)

_WORTHWHILE_CANDIDATES = 6
_EXAMPLES = 6


class Templates(Racing):
    uses_proposer: ClassVar[bool] = True

    candidates: int = Field(12, ge=0, le=200)
    written: int = Field(4, ge=0, le=100)
    templates: Texts = ()
    filters: bool = True

    def for_text(self) -> Self:
        # A written phrase leads up to a label, and would not suit a sentence.
        return self.model_copy(update={"written": 0})

    @property
    def makes(self) -> Features:
        return {Feature.FILTERS} if self.filters else set()

    def within(self, holds: Features) -> Self:
        return self.model_copy(update={"filters": self.filters and Feature.FILTERS in holds})

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        masked = Capability.MASK_FILLING in backend.facts.capabilities
        for own in map(Template, self.templates):
            if set(own.columns) != set(prompt.columns):
                raise InputError(
                    f"templates.templates holds {own.text!r}, but must name the columns that the "
                    f"run's template names: {', '.join(prompt.columns)}."
                )
            if not (masked or own.ends_in_slot):
                raise InputError(
                    f"templates.templates holds {own.text!r}, but this model cannot see a column "
                    "that comes after {answer}."
                )
        return prompt

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        own = (prompt.template, *map(Template, self.templates))
        longest = max(own, key=lambda template: (len(template.parts), len(template.text)))
        return replace(prompt, template=padded(longest, phrases.LONGEST_PHRASE))

    def share_for(self, prompt: Prompt, facts: Facts) -> int:
        """The words that lead straight into a label gain more than anything else."""
        return self.share * (2 if facts.begins_replies and not prompt.writes else 1)

    def least_queries(self, train: int, selection: int) -> int:
        return least_queries(FEWEST_CANDIDATES + len(self.templates), FIRST_TEMPLATE_ROWS)

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return least_queries(_WORTHWHILE_CANDIDATES, FIRST_TEMPLATE_ROWS)

    def most_queries(self, train: int, selection: int) -> int:
        count = self.candidates + len(self.templates)
        raced = max(count * min(self.rows, train + selection) // 2, least_queries(count, 8))
        return max(self.least_queries(0, 0), raced + phrases.TRIES * self.written)

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        text = phrases.request(longest_examples(prompt, train, _EXAMPLES))
        return GenerateRequest((text,), phrases.ROOM), phrases.TRIES * self.written

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        race, own = open_race(self, search, prompt), len(self.templates)
        # A fit needs about two rows of each label before it can tell prompts apart.
        first = max(FIRST_TEMPLATE_ROWS, 2 * len(prompt.reader.choices) * race.fits)
        size = field_size(search.queries_left, self.candidates + own, first) - own
        size = min(self.candidates, max(size, FEWEST_CANDIDATES))
        written = self._written(prompt, search, min(self.written, size // 3), rng)
        field = [replace(prompt, template=Template(text)) for text in self.templates]
        field += [*written, *general(prompt, search)[: size - len(written)]]
        if not self.filters:
            field = [replace(one, template=one.template.unfiltered()) for one in field]
        race.heat(race.enter(field), search.queries_left)
        return race.winner()

    def _written(
        self, prompt: Prompt, search: Search, count: int, rng: np.random.Generator
    ) -> list[Prompt]:
        if not count or not search.proposer:
            if count:
                log.info("No model here writes text, so none writes templates. See --proposer.")
            return []
        samples = [
            draw_examples(prompt, search.train, _EXAMPLES, rng)
            for _ in range(phrases.TRIES * count)
        ]
        masked, columns = search.fills_masks, prompt.columns
        between = masked and len(columns) == 2 and phrases.fills_gaps(search.proposer)
        answers = prompt.verbalizer.answers
        found = phrases.write(search, samples, answers, rng, between=between)[:count]
        if not masked:
            return [replace(prompt, template=prompt.template.led_by(phrase)) for phrase in found]
        made = (around(phrase, columns, search.train.rows, between=between) for phrase in found)
        return [_reframed(prompt, template, search) for template in made]


def general(prompt: Prompt, search: Search) -> list[Prompt]:
    """Candidates that cost nothing to make, best first: one variant to every three of the bank."""
    offered = search.facts.capabilities
    masked, writes = Capability.MASK_FILLING in offered, Capability.GENERATION in offered
    own = variants(prompt.template)
    if not masked:
        # What follows the slot is never seen, so it makes no variant.
        own = [t for t in own if t.ends_in_slot and t.parts[:-1] != prompt.template.parts[:-1]]
    varied = [replace(prompt, template=t) for t in dict.fromkeys(own) if t != prompt.template]
    stock = bank(prompt.template, search.train.rows, masked=masked, writes=writes)
    if prompt.writes:
        stock = frames(prompt.columns, masked=not writes)
    banked = [_reframed(prompt, template, search) for template in stock]
    field: list[Prompt] = []
    for candidate in by_turns(banked[::3], varied, banked[1::3], banked[2::3]):
        field += [candidate] * (candidate not in (prompt, *field))
    return field


def _reframed(prompt: Prompt, template: Template, search: Search) -> Prompt:
    """A model that only fills masks follows no instruction, and would pay for one on every row."""
    writes = Capability.GENERATION in search.facts.capabilities
    return replace(prompt, template=template, instruction=prompt.instruction * writes)
