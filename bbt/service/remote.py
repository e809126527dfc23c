"""A backend that reaches its model one call at a time, and the ways in which a call ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from bbt.errors import ServiceError
from bbt.prompts.listing import Replies
from bbt.prompts.template import Rendered
from bbt.service.budget import Price, Usage
from bbt.service.protocol import Backend, Facts, GenerateRequest, Request, ScoreRequest, Written

# The most queries that a probe may spend: for a task, and for a model that only writes.
PROBE_QUERIES = 16
WRITER_PROBE_QUERIES = 5
# Of the user's, on which a probe tries the prompt.
SAMPLE_ROWS = 3
# A service's revision lists the models that answered its probe, with this between them.
MODEL_SEPARATOR = " | "


def is_other(model: str, revision: str) -> bool:
    return bool(model and revision) and model not in revision.split(MODEL_SEPARATOR)


@dataclass(frozen=True)
class Call:
    route: str
    body: dict[str, Any]
    most: Usage  # what it can cost
    sample: int = 0  # tells apart samples that have one body
    trial: bool = False  # tries a feature, so a lasting server error only means "no"
    # Large parts that the body names by their digests, so that they need not be sent each time.
    attachments: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    """An ending that the same call would meet again, and that is therefore stored.

    `content` is JSON in the adapter's own form. `model` and `fingerprint` say what answered.
    """

    content: Any = None
    usage: Usage = field(default_factory=Usage)
    problem: Literal["refused", "too_long"] | None = None
    model: str = ""
    fingerprint: str = ""


class Failure(ServiceError):
    """A call that failed, and that waiting will not mend. `usage` is None if it is not known."""

    def __init__(self, message: str, usage: Usage | None = Usage()) -> None:  # noqa: B008
        super().__init__(message)
        self.usage = usage


class Rejected(Failure):
    """The service does not take a request of this form. `detail` holds its own words."""

    def __init__(self, message: str, status: int, detail: str) -> None:
        super().__init__(message)
        self.status, self.detail = status, detail


class Transient(Failure):
    """A failure that may pass. `wait` is the delay in seconds that the service asked for."""

    def __init__(
        self,
        message: str,
        kind: Literal["busy", "broken", "unreachable", "late"],
        *,
        usage: Usage | None = Usage(),  # noqa: B008
        wait: float | None = None,
    ) -> None:
        super().__init__(message, usage)
        self.kind, self.wait = kind, wait

    @property
    def may_be_billed(self) -> bool:
        return self.usage != Usage()


@dataclass(frozen=True, eq=False)
class Answered:
    """`replies` has a row for each query, member by member. The rest is by text."""

    replies: Replies
    cut: Sequence[bool]
    trimmed: Sequence[bool]  # answered only with fewer demonstrations


Ask = Callable[[Call], Reply]


class RemoteBackend(Backend, ABC):
    """Turns rows into calls and replies into scores. It never sends by itself.

    The gateway hands it `ask`, behind which lie the journal, the caps and the retries. Instances
    do not change, and many threads use one at once.
    """

    keeps_findings: ClassVar[bool] = True  # whether a saved prompt is used without a new probe

    @abstractmethod
    def price(self) -> Price | None:
        """The listed price, if there is one."""

    @abstractmethod
    def check(self) -> None:
        """Raise `InputError` for what can be known to fail without sending, such as no key."""

    @abstractmethod
    def send(self, call: Call, seconds: float) -> Reply:
        """Make one attempt that ends within about `seconds`. Raises `Failure`."""

    @abstractmethod
    def probe(self, ask: Ask, sample: Request | None) -> Facts:
        """Learn what the service does, and how best to answer `sample`; without one, to write."""

    @abstractmethod
    def knowing(self, revision: str, findings: dict[str, Any] | None) -> Self:
        """This backend with a probe's findings."""

    def recalling(self, findings: dict[str, Any] | None) -> Self:
        """With what a saved prompt's run found elsewhere, for the next probe to keep to."""
        return self

    def part_size(self, request: ScoreRequest) -> tuple[int, int]:
        """The most members and texts that `answer` takes at once."""
        return 1, 1

    @abstractmethod
    def answer(self, ask: Ask, request: ScoreRequest) -> Answered: ...

    @abstractmethod
    def write(self, ask: Ask, text: Rendered, request: GenerateRequest, sample: int) -> Written: ...
