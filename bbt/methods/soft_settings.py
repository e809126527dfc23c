"""The settings of `soft`, and the prompt that it starts from."""

from abc import ABC
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from bbt.errors import InputError
from bbt.methods.base import Method, Search
from bbt.methods.slots import find_slots
from bbt.methods.strategy import SOFT_LIBRARIES, SOFT_NEEDS
from bbt.prompts.formats import Feature, Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.soft import Placement, SoftPrompt, Subspace
from bbt.service.protocol import Backend, Capability


class SoftSettings(Method, ABC):
    """What `soft` is for labels and for free text alike."""

    needs: ClassVar[frozenset[Capability]] = SOFT_NEEDS
    libraries: ClassVar[tuple[str, ...]] = SOFT_LIBRARIES

    text: str = "Consider the following text:\n"
    slots: str = ""
    dimension: int = Field(500, ge=2, le=5000)
    population: int = Field(20, ge=4, le=1000)
    sigma: float = Field(0.1, gt=0)
    step: float = Field(0.2, gt=0)
    sharpness: float = Field(0.3, gt=0)
    penalty: float = Field(10.0, gt=0)
    patience: int = Field(8, ge=1)
    plain: bool = False

    @property
    def makes(self) -> Features:
        inner = [Feature.INNER_SOFT] * (bool(self.slots) or not self.plain)
        return {Feature.SOFT, *inner, *[Feature.CALIBRATION] * (not self.plain)}

    def within(self, holds: Features) -> Self:
        return self.model_copy(update={"plain": self.plain or Feature.INNER_SOFT not in holds})

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        facts, soft = backend.facts, prompt.soft
        if soft is None:
            placement = Placement(
                backend.tokenize(self.text), facts.start_tokens * (not self.plain)
            )
            soft = SoftPrompt.blank(placement, facts.width)
        if self.slots:
            template, words = find_slots(self.slots, prompt.template)
            prompt, soft = replace(prompt, template=template), soft.on_words(words)
        if Capability.LAYER_INPUT in facts.capabilities and not self.plain:
            soft = soft.grown(len(facts.scales), at_slot=True)
        if not soft.placement.positions:
            raise InputError("soft.text is empty, which leaves nothing to tune on this model.")
        return replace(prompt.by_words().unfitted() if self.plain else prompt.by_words(), soft=soft)

    def subspace(self, soft: SoftPrompt, search: Search, rng: np.random.Generator) -> Subspace:
        layers, positions, width = soft.offsets.shape
        scales = search.facts.scales[:layers]
        return Subspace(int(rng.integers(2**63)), self.dimension, positions, width, scales)
