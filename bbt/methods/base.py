"""What a method is, and what it is given."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np

from bbt.arrays import Floats
from bbt.data.examples import Examples
from bbt.methods.board import Board
from bbt.prompts.ensemble import Answerer
from bbt.prompts.formats import Features
from bbt.prompts.prompt import Prompt
from bbt.prompts.similarity import Inputs
from bbt.scoring.evaluator import Evaluator
from bbt.scoring.examiner import Exam, Examiner, LabelExaminer
from bbt.scoring.metrics import METRICS
from bbt.scoring.requests import usage_of
from bbt.scoring.text_examiners import LikelihoodExaminer, open_examiner
from bbt.scoring.text_metrics import TEXT_METRICS
from bbt.service.budget import Usage
from bbt.service.gateway import Gateway, estimate
from bbt.service.protocol import Backend, Capability, Facts, GenerateRequest, Request
from bbt.storage import Record

Growth = Literal["none", "continues", "repeats"]


class Search:
    """One stage's rows, evaluator, proposer and allowance.

    `incumbent` is the result so far. With `must_gain`, the stage's own is dropped if no better.
    `is_held_out` says whether all of some texts are in the verdict's rows, so that a method can
    keep those out of other data that it uses.
    """

    def __init__(
        self,
        board: Board,
        train: Examples,
        selection: Examples,
        *,
        incumbent: Answerer,
        must_gain: bool,
        proposer: Gateway | None,
        allowance: Usage,
        name: str,
        is_held_out: Callable[..., bool],
    ) -> None:
        gateway = board.gateway
        self.board, self.metric = board, board.examiner.metric
        self.held_back = 0  # queries for the stage's last step
        self.incumbent, self.must_gain = incumbent, must_gain
        self.train, self.selection = train, selection
        self.facts, self.proposer = gateway.backend.facts, proposer
        self._gateway = gateway
        self._end = gateway.ledger.asked + allowance
        self._name, self._allowance, self.is_held_out = name, allowance, is_held_out

    def aside(self, start: Prompt, train: Examples, selection: Examples) -> "Search":
        """A search on another task, which draws on this one's allowance."""
        metric = TEXT_METRICS["token_f1"] if start.writes else METRICS["accuracy"]
        gateway, other = self._gateway, copy(self)
        likelihood = self.board.likelihood and LikelihoodExaminer(gateway)
        other.board = Board(gateway, open_examiner(gateway, metric, None), likelihood)
        other.metric, other.incumbent, other.must_gain = metric, start, False
        other.train, other.selection = train, selection
        return other

    def pace(self, prompt: Prompt, rows: Inputs) -> None:
        """Leaves only as many queries as the tokens pay for, if each is like these."""
        usage = self._gateway.priced(usage_of(self._gateway.backend, prompt, rows))
        left = range(1, self.queries_left + 1)
        fitting = bisect_left(
            left, True, key=lambda n: not self._affords(usage.times(n / usage.queries))
        )
        self._end -= Usage(len(left) - fitting)

    @property
    def evaluator(self) -> Evaluator:
        """For methods that work on labels."""
        assert isinstance(self.board.examiner, LabelExaminer)
        return self.board.examiner.evaluator

    @property
    def fills_masks(self) -> bool:
        return Capability.MASK_FILLING in self.facts.capabilities

    @property
    def queries_left(self) -> int:
        return self._end.queries - self._gateway.ledger.asked.queries - self.held_back

    def queries(self, train: int, selection: int) -> int:
        """Of this many calls on the training and selection rows."""
        return train * len(self.train) + selection * len(self.selection)

    def affords_scoring(self, prompt: Prompt, rows: Inputs) -> bool:
        new = self.evaluator.memory.unasked(prompt, rows)
        return self._affords(self._gateway.priced(usage_of(self._gateway.backend, prompt, new)))

    def affords_request(self, gateway: Gateway, *requests: Request) -> bool:
        usage = sum((estimate(gateway.backend, request) for request in requests), Usage())
        return self._affords(gateway.priced(usage))

    def propose(self, request: GenerateRequest) -> list[str]:
        """The proposer's replies to as many of the first texts as the allowance pays for."""
        proposer = self.proposer
        assert proposer

        def first(count: int) -> GenerateRequest:
            return replace(request, texts=request.texts[:count])

        def too_dear(count: int) -> bool:
            return not self.affords_request(proposer, first(count))

        count = bisect_left(range(1, len(request.texts) + 1), True, key=too_dear)
        return proposer.generate(first(count)) if count else []

    def deepest(self, most: int, exams: Callable[[int], Sequence[Exam]], examiner: Examiner) -> int:
        """The largest number up to `most` whose exams fit what is left."""

        def too_dear(depth: int) -> bool:
            usage = sum((examiner.usage(*exam) for exam in exams(depth)), Usage())
            return usage.queries > 0 and not self._affords(usage)

        return (
            bisect_left(range(1, most), True, key=too_dear)
            if most > 0 and too_dear(most)
            else max(0, most)
        )

    def _affords(self, usage: Usage) -> bool:
        """Also counts tokens and dollars, since the plan could only guess a prompt's size."""
        kept = self._allowance.times(self.held_back / max(1, self._allowance.queries))
        ledger = self._gateway.ledger
        return ledger.caps.within(usage, self._end - ledger.asked - kept)

    def trimmed(self, prompt: Prompt, rows: Inputs) -> int:
        """How many of these rows were answered only without some of their demonstrations."""
        trimmed = self._gateway.trimmed
        return sum(text in trimmed for text in prompt.render(rows)) if trimmed else 0

    def checkpoint(self, name: str, array: Floats) -> Floats:
        """The array as it was when this point of the search was first reached.

        Linear algebra differs in its last bits between machines and thread counts. Without this,
        a resume would ask for slightly different prompts and buy them all again.
        """
        return self._gateway.checkpoint(f"{self._name}/{name}", array)


class Method(Record, ABC):
    """Takes a prompt and returns a better one. Its fields are its settings. It does no I/O."""

    needs: ClassVar[frozenset[Capability]] = frozenset()
    # What a raised cap buys. A method that "continues" may stop on its allowance but must not
    # steer by it. One that "repeats" fits its work to the allowance, and is run once more.
    growth: ClassVar[Growth] = "continues"
    needs_probabilities: ClassVar[bool] = False
    uses_proposer: ClassVar[bool] = False  # if there is one
    # Its weight when the stages divide the queries that are left once each has its least.
    share: ClassVar[int] = 20
    # The most that it takes when it comes again later in the chain.
    early_queries: ClassVar[int | None] = None
    # A later method would undo its work.
    ends_chain: ClassVar[bool] = False
    # Slow to import, so they are loaded only for a search, and before its clock starts.
    libraries: ClassVar[tuple[str, ...]] = ("scipy.optimize",)
    is_long_shot: ClassVar[bool] = False  # it seldom wins

    def for_text(self) -> "Method | None":
        """The method as it works on free text, if it does."""
        return None

    def for_labels(self) -> "Method | None":
        return self

    @property
    def is_ready(self) -> bool:
        """Whether it has the settings that `auto` cannot guess."""
        return True

    @property
    def added_labels(self) -> tuple[str, ...]:
        """Labels that it can teach although no row has them."""
        return ()

    @property
    def makes(self) -> Features:
        """What it can add to a prompt, of the things that some export format cannot hold."""
        return set()

    def within(self, holds: Features) -> "Method":
        """With the settings that keep it to these features, as far as it has such."""
        return self

    def start(self, prompt: Prompt, backend: Backend) -> Prompt:
        """The prompt in the form that is searched. It spends nothing, so a plan can size it."""
        return prompt

    def largest(self, prompt: Prompt, train: Examples) -> Answerer:
        """A prompt as long as any that the search may try, for the plan to size."""
        return prompt

    def writing(self, prompt: Prompt, train: Examples, queries: int) -> tuple[GenerateRequest, int]:
        """The longest request to the proposer, and the most times that one is sent."""
        raise NotImplementedError("A method that needs a proposer must size its requests.")

    @property
    def needs_proposer(self) -> bool:
        return False

    @property
    def queries_a_row(self) -> int:
        """The most that a prediction with its result can take."""
        return 1

    def share_for(self, prompt: Prompt, facts: Facts) -> int:
        return self.share

    @abstractmethod
    def least_queries(self, train: int, selection: int) -> int:
        """Of one step, given these numbers of rows."""

    def worthwhile_queries(self, train: int, selection: int) -> int:
        """With fewer, `auto` does better to leave the method out."""
        return 0

    def most_queries(self, train: int, selection: int) -> int | None:
        """Beyond this, more queries buy nothing."""
        return None

    def closing_queries(self, selection: int) -> int:
        """Of a method that continues: what it spends on a result that a raised cap discards."""
        return selection

    def wanted_rows(self, queries: int) -> int:
        """How many training rows suit this allowance. More rows mean fewer candidates."""
        return math.isqrt(queries)

    def selection_rows(self, wanted_rows: int) -> int:
        return wanted_rows

    @abstractmethod
    def run(self, prompt: Prompt, search: Search, rng: np.random.Generator) -> Answerer:
        """`prompt` comes from `start`."""
