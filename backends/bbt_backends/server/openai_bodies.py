"""The parts of OpenAI's requests that the server honours, and those that it must refuse."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from bbt_backends.server.wire import MOST_OUTPUT, Count, Words

MOST_CHOICES = 256
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Ids = Annotated[tuple[Count, ...], Field(min_length=1, max_length=1 << 20, fail_fast=True)]
_MANY = Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True)


class Lenient(BaseModel):
    """Clients send many fields that change no reply, such as `user`."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


class Part(Lenient):
    type: Literal["text"]
    text: Words


class Message(Lenient):
    role: Literal["system", "developer", "user", "assistant"]
    content: Words | Annotated[list[Part], _MANY]

    def plain(self) -> dict[str, str]:
        content = self.content
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "".join(p.text for p in content),
        }


class StreamOptions(Lenient):
    include_usage: bool | None = None


class Format(Lenient):
    type: Literal["text"]


class Sampling(Lenient):
    max_tokens: int | None = Field(None, ge=0, le=1 << 31)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprob_token_ids: Annotated[tuple[Count, ...], Field(max_length=256)] | None = None
    # To ignore these would give a reply that the client did not ask for.
    frequency_penalty: float | None = Field(None, ge=0, le=0)
    presence_penalty: float | None = Field(None, ge=0, le=0)
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    response_format: Format | None = None

    def room(self, default: int) -> int:
        return min(MOST_OUTPUT, default if self.max_tokens is None else self.max_tokens)


class Chat(Sampling):
    """A last message from the assistant is continued, unless the server has --no-prefill."""

    messages: list[Message] = Field(min_length=1, max_length=1024, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1, le=1 << 31)
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    continue_final_message: bool | None = None


class Completions(Sampling):
    prompt: Words | _Ids | Annotated[list[Words], _MANY] | Annotated[list[_Ids], _MANY]
    logprobs: Count | None = None
    echo: bool | None = None


class Tokenize(Lenient):
    """As vLLM takes it, so that a client can find the ids for `logprob_token_ids`."""

    prompt: Words
