"""What a backend is. Methods know a model through this and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal, Protocol

from pydantic import JsonValue

from bbt.arrays import Floats, Ints
from bbt.errors import InputError
from bbt.prompts.listing import Replies
from bbt.prompts.reply import reply_room
from bbt.prompts.soft import Population, SoftPrompt
from bbt.prompts.template import Rendered
from bbt.service.budget import Usage
from bbt.storage import Record


class Capability(StrEnum):
    CHOSEN_TOKENS = "chosen-token log-probabilities"
    TOP_TOKENS = "top-token log-probabilities"
    LABEL_PROBABILITIES = "label probabilities"
    LIKELIHOOD = "the likelihood of a whole answer"
    MASK_FILLING = "mask filling"
    GENERATION = "text generation"
    SOFT_INPUT = "soft prompts at the input"
    LAYER_INPUT = "soft prompts at every layer"


_PROBABILITIES = {Capability.CHOSEN_TOKENS, Capability.TOP_TOKENS, Capability.LABEL_PROBABILITIES}


class Facts(Record):
    """What a backend publishes about its model."""

    name: str  # as `--model` takes it
    revision: str
    capabilities: tuple[Capability, ...]
    engine: str = ""  # how the model is run, in words
    top_tokens: int = 0  # the most that a reply lists at the answer's place
    begins_replies: bool = True  # whether the answer goes on from the template's last words
    vocabulary: int = 0
    width: int = 0
    start_tokens: int = 0  # special tokens that open every input
    scales: tuple[float, ...] = ()  # deviation of the embeddings, then of each later layer's input
    endpoint: str = ""  # empty for a model in this process
    key_variable: str = ""  # the name of the environment variable, never its value
    findings: dict[str, JsonValue] | None = None  # the probe's, which only the adapter reads

    @property
    def gives_probabilities(self) -> bool:
        return not _PROBABILITIES.isdisjoint(self.capabilities)


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """Every text under every soft prompt. Each pair is one query.

    Without `answers`, a query has one score: that of writing one of its text's `expected` answers
    and then stopping.
    """

    texts: tuple[Rendered, ...]
    answers: tuple[str, ...]
    soft: Population | None = None
    any_case: bool = False  # also count each answer in lower case and capitalised
    relative: bool = False  # a query's scores may all be off by one constant, if that saves work
    from_text: bool = False  # read a written reply, even where log-probabilities are on offer
    top: int = 0  # also list this many of the likeliest tokens, under one soft prompt at most
    top_only: bool = False  # the answers' scores may all be zero, if that saves work

    @property
    def members(self) -> int:
        return len(self.soft) if self.soft else 1

    @property
    def columns(self) -> int:
        return len(self.answers) or 1

    @property
    def queries(self) -> int:
        return self.members * len(self.texts)

    def split(self, members: int, texts: int) -> list[list["ScoreRequest"]]:
        """Blocks of at most `members`, each in parts of at most `texts`."""
        softs = [self.soft]
        if self.soft and (points := self.soft.points) is not None and len(points) > members:
            starts = range(0, len(points), members)
            softs = [replace(self.soft, points=points[at : at + members]) for at in starts]
        parts = [self.texts[at : at + texts] for at in range(0, len(self.texts), texts)]
        return [[replace(self, texts=part, soft=soft) for part in parts] for soft in softs]

    def as_written(self) -> "GenerateRequest":
        """What is sent when the answer is to be read from text."""
        if self.members > 1:
            raise InputError(
                "A search of soft prompts needs log-probabilities, not --scoring text."
            )
        soft = self.soft.member(0) if self.soft else None
        return GenerateRequest(self.texts, reply_room(self.answers), soft)


@dataclass(frozen=True, eq=False)
class GenerateRequest:
    """A backend may stop writing once one of `stops` follows some text."""

    texts: tuple[Rendered, ...]
    max_tokens: int
    soft: SoftPrompt | None = None
    temperature: float = 0.0
    seed: int = 0
    stops: tuple[str, ...] = ()
    one_seed: bool = False  # for all texts, so that no row's sample depends on its place

    def seed_of(self, place: int) -> int:
        return self.seed if self.one_seed else self.seed + place

    def split(self, texts: int) -> list["GenerateRequest"]:
        starts = range(0, len(self.texts), texts)
        return [
            replace(self, texts=self.texts[i : i + texts], seed=self.seed_of(i)) for i in starts
        ]


Request = ScoreRequest | GenerateRequest


@dataclass(frozen=True, eq=False)
class Sizes:
    """For each text: the input tokens of one query, and whether the row had to be cut.

    A service's tokens are estimates, since it publishes no tokenizer.
    """

    tokens: Ints
    cut: tuple[bool, ...]
    output_tokens: int = 0  # of each query
    reserved: Usage = field(default_factory=Usage)  # by a service's largest query, while in flight

    def usage(self, members: int = 1) -> Usage:
        queries = members * len(self.tokens)
        return Usage(queries, members * int(self.tokens.sum()), queries * self.output_tokens)


@dataclass(frozen=True)
class Generation:
    text: str
    input_tokens: int
    output_tokens: int
    ended: bool = True  # by the model or a stop, and not for want of room


@dataclass(frozen=True)
class Written:
    """A reply to one text. A refused one is empty."""

    text: str
    problem: Literal["refused", "unfinished"] | None = None
    cut: bool = False
    trimmed: bool = False  # answered only with fewer demonstrations


class Backend(Protocol):
    """What every backend has. Each is also a `BatchBackend` or a `RemoteBackend`."""

    @property
    def facts(self) -> Facts: ...

    def tokenize(self, text: str) -> tuple[int, ...]:
        """The ids of plain text, without special tokens."""

    def measure(self, request: Request) -> Sizes:
        """Size a request without sending it. Raises `InputError` if it cannot be answered."""


class BatchBackend(Backend, Protocol):
    """Answers a whole request at once."""

    def score(self, request: ScoreRequest, on_done: Callable[[int], None] | None = None) -> Floats:
        """Log-probabilities, (members, texts, answers). `on_done` hears the queries done so far."""

    def list_top(
        self, request: ScoreRequest, on_done: Callable[[int], None] | None = None
    ) -> Replies:
        """Answers a request that has `top`. Needed only if `facts.top_tokens` is not zero."""

    def generate(self, request: GenerateRequest) -> list[Generation]:
        """A model that only fills masks fills one to `max_tokens` of them."""
