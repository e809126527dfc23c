"""What the methods share that race new wordings of the template."""

from dataclasses import replace
from typing import Self

from pydantic import Field

from bbt.data.examples import Examples
from bbt.methods.race import FIRST_TEMPLATE_ROWS, Racing, field_size, least_queries
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import Template

# In bytes. The plan keeps room for a template that grows by so much.
MOST_ADDED = 80
FEWEST_CANDIDATES = 2


def padded(template: Template, size: int) -> Template:
    """With as many more tokens as `size` bytes of words can have."""
    filler = "so " * (size // 2)
    return Template(filler + template.text.removeprefix(filler))


def is_usable(new: Template, old: Template, *, fills_masks: bool) -> bool:
    short = len(new.text.encode()) <= len(old.text.encode()) + MOST_ADDED
    return short and {*new.columns} == {*old.columns} and (fills_masks or new.ends_in_slot)


class Rewording(Racing):
    candidates: int = Field(30, ge=FEWEST_CANDIDATES, le=500)

    def for_text(self) -> Self:
        return self

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        return replace(prompt, template=padded(prompt.template, MOST_ADDED))

    def least_queries(self, train: int, selection: int) -> int:
        return least_queries(FEWEST_CANDIDATES, FIRST_TEMPLATE_ROWS)

    def worthwhile_queries(self, train: int, selection: int) -> int:
        return least_queries(min(8, self.candidates), FIRST_TEMPLATE_ROWS)

    def most_queries(self, train: int, selection: int) -> int:
        raced = self.race_queries(self.candidates, train + selection)
        return max(raced, least_queries(self.candidates))

    def field_size(self, queries: int) -> int:
        return max(FEWEST_CANDIDATES, field_size(queries, self.candidates, FIRST_TEMPLATE_ROWS))
