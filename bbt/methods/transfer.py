"""`transfer`: starts from another run's prompt, or from the best of several."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import BeforeValidator, Field

from bbt.data.examples import Examples
from bbt.errors import InputError
from bbt.methods.base import Growth, Search
from bbt.methods.finals import open_race
from bbt.methods.race import Racing, least_queries
from bbt.methods.settings import Run, Saved, one_or_many
from bbt.prompts.filters import split_filters
from bbt.prompts.formats import Feature, Features, features_of
from bbt.prompts.prompt import Prompt
from bbt.prompts.template import SLOT, Template
from bbt.service.protocol import Backend, Capability, Facts
from bbt.storage import split_commas

Part = Literal["instruction", "template", "words", "soft"]


class Transfer(Racing):
    """Demonstrations and fitted readings stay behind, since they hold the other run's rows."""

    # Run again under a raised cap, it would undo the stages after it.
    growth: ClassVar[Growth] = "none"

    runs: Annotated[
        tuple[Run, ...], BeforeValidator(one_or_many), BeforeValidator(split_commas)
    ] = ()
    parts: Annotated[tuple[Part, ...], BeforeValidator(split_commas)] = Field(
        get_args(Part), min_length=1
    )

    def for_text(self) -> Self:
        return self

    @property
    def makes(self) -> Features:
        carried = {Feature.SOFT, Feature.INNER_SOFT} if "soft" in self.parts else set()
        carried |= {Feature.FILTERS} if "template" in self.parts else set()
        return carried & {one for saved in self.runs for one in features_of(saved.answerer)}

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        if not self.runs:
            raise InputError("transfer needs a run to start from: --set transfer.runs=RUN.")
        for saved in self.runs:
            if (taken := self._taken(saved, prompt)).soft is not prompt.soft:
                _check_model(saved, backend.facts)
            if not (
                taken.template.ends_in_slot or Capability.MASK_FILLING in backend.facts.capabilities
            ):
                raise InputError(
                    f"The other run's template is {taken.template.text!r}, and this model cannot "
                    "see a column that comes after {answer}. Leave it out of transfer.parts."
                )
        return prompt

    def largest(self, prompt: Prompt, train: Examples) -> Prompt:
        field = [prompt, *(self._taken(saved, prompt) for saved in self.runs)]
        return replace(
            max(field, key=lambda one: len(str(one.reader))),
            instruction=max((one.instruction for one in field), key=len),
            template=max((one.template for one in field), key=lambda one: len(one.text)),
            soft=max(
                (one.soft for one in field),
                key=lambda soft: soft.placement.positions if soft else 0,
            ),
        )

    def least_queries(self, train: int, selection: int) -> int:
        return least_queries(len(self.runs))

    def most_queries(self, train: int, selection: int) -> int:
        return max(self.least_queries(0, 0), self.race_queries(len(self.runs), train + selection))

    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        race = open_race(self, search, prompt)
        field = race.enter(self._taken(saved, prompt) for saved in self.runs)
        race.heat(field, search.queries_left, defended=False)
        return race.winner()

    def _taken(self, saved: Saved, prompt: Prompt) -> Prompt:
        if not (source := saved.answerer.lead):
            raise InputError("transfer takes no run of compose or spans, which have no one prompt.")
        alike = not (source.writes or prompt.writes) and (
            source.verbalizer.labels == prompt.verbalizer.labels
        )
        if "words" in self.parts and alike:
            own = source.verbalizer
            prompt = prompt.reading(words=own.words, any_case=own.any_case)
        if "template" in self.parts:
            prompt = replace(prompt, template=_renamed(source.template, prompt.columns))
        # An instruction for other labels would name the wrong answers.
        if "instruction" in self.parts and (alike or (source.writes and prompt.writes)):
            prompt = replace(prompt, instruction=source.instruction)
        return replace(prompt, soft=source.soft) if "soft" in self.parts and source.soft else prompt


def _renamed(template: Template, columns: tuple[str, ...]) -> Template:
    if {*template.columns} == {*columns}:
        return template
    if len(columns) > 1 or len(template.columns) > 1:
        raise InputError(
            f"The other run's template names {', '.join(template.columns)}, and this one's "
            f"{', '.join(columns)}. Leave it out of transfer.parts."
        )
    parts = enumerate(template.parts)
    return Template.of(
        [columns[0] + split_filters(p)[1] if i % 2 and p != SLOT else p for i, p in parts]
    )


def _check_model(saved: Saved, facts: Facts) -> None:
    """The same weights may be reached in this process once, and through a server next."""
    names = {name.partition(":")[2].rpartition("/")[2] for name in (saved.model.name, facts.name)}
    same = len(names) == 1 or saved.model.revision == facts.revision
    if not (same and Capability.SOFT_INPUT in facts.capabilities):
        raise InputError(
            f"The other run's soft vectors were made for {saved.model.name}, and {facts.name} "
            "cannot use them. Leave soft out of transfer.parts."
        )
