"""What the routes ask of a model, which may be in this process or in a cluster."""

from dataclasses import dataclass
from typing import Protocol

from bbt.prompts.listing import Replies
from bbt.service.protocol import GenerateRequest, Generation, ScoreRequest, Sizes
from bbt_backends.server.wire import Info


@dataclass(frozen=True)
class Completion:
    """With `messages`, `prompt` is the words that begin the reply."""

    prompt: str | tuple[int, ...]
    messages: tuple[dict[str, str], ...] = ()
    max_tokens: int = 16
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | tuple[int, int] | None = None
    stop: tuple[str, ...] = ()
    stop_after_text: tuple[str, ...] = ()  # a reply may open with these, and they are kept
    top: int = 0
    chosen: tuple[int, ...] = ()  # listed in place of the top tokens
    echo: bool = False


@dataclass(frozen=True)
class Token:
    spelled: bytes
    logprob: float | None


@dataclass(frozen=True)
class Step:
    id: int
    token: Token
    listed: list[Token]


@dataclass(frozen=True)
class Written:
    text: bytes
    input_tokens: int
    output_tokens: int
    steps: list[Step]
    ended: bool  # by the model or a stop string, and not by a limit


class Model(Protocol):
    async def describe(self) -> Info: ...

    async def tokenize(self, text: str) -> tuple[int, ...]: ...

    async def measure(self, request: ScoreRequest | GenerateRequest) -> Sizes: ...

    async def score(self, request: ScoreRequest) -> Replies: ...

    async def generate(self, request: GenerateRequest) -> list[Generation]: ...

    async def complete(self, jobs: list[Completion]) -> list[Written]: ...
