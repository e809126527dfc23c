"""What a method is, and what it is given."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.prompts.prompt import Prompt
from bbt.scoring.evaluator import Evaluator
from bbt.scoring.metrics import Metric
from bbt.service.gateway import Gateway
from bbt.service.protocol import Backend, Capability, Facts
from bbt.storage import Record


class Search:
    """One stage's rows, evaluator and allowance of queries."""

    def __init__(
        self,
        gateway: Gateway,
        train: Examples,
        selection: Examples,
        *,
        metric: Metric,
        facts: Facts,
        queries: int,
        stage: int,
    ) -> None:
        self.evaluator = Evaluator(gateway)
        self.train, self.selection = train, selection
        self.metric, self.facts = metric, facts
        self._gateway = gateway
        self._last_query = gateway.asked + queries
        self._stage = stage

    def affords(self, *, train: int = 0, selection: int = 0) -> bool:
        """Whether this many more calls on the training and selection rows fit.

        A method may stop on this but must not steer by it, so a raised cap continues its path.
        """
        queries = train * len(self.train) + selection * len(self.selection)
        return self._gateway.asked + queries <= self._last_query

    def checkpoint(self, name: str, array: Floats) -> Floats:
        """The array as it was when this point of the search was first reached.

        Linear algebra differs in its last bits between machines and thread counts. Without this,
        a resume would ask for slightly different prompts and buy them all again.
        """
        return self._gateway.checkpoint(f"{self._stage}/{name}", array)


class Method(Record, ABC):
    """Takes a prompt and returns a better one. Its fields are its settings. It does no I/O."""

    needs: ClassVar[frozenset[Capability]] = frozenset({Capability.CHOSEN_TOKENS})
    # Whether more queries buy more search.
    open_ended: ClassVar[bool] = True

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        """The prompt in the form that is searched. It spends nothing, so a plan can size it."""
        return prompt

    @abstractmethod
    def least_calls(self) -> tuple[int, int]:
        """The calls on the training and selection rows that one step takes."""

    def wanted_rows(self, queries: int) -> int:
        """How many training rows suit this allowance. More rows mean fewer candidates."""
        return math.isqrt(queries)

    @abstractmethod
    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Prompt:
        """`prompt` comes from `start`."""
