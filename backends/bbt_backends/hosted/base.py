"""What the hosted backends share: sending, counting tokens, and rows that do not go through."""

import logging
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Generic, Self, TypeVar

from pydantic import Field, ValidationError

from bbt.arrays import Floats
from bbt.errors import InputError, explain
from bbt.prompts.listing import Listed, Replies
from bbt.prompts.template import Rendered
from bbt.service.budget import Usage
from bbt.service.protocol import Capability, Facts, ScoreRequest
from bbt.service.remote import (
    MODEL_SEPARATOR,
    Answered,
    Ask,
    Call,
    Failure,
    Rejected,
    RemoteBackend,
    Reply,
    Transient,
)
from bbt.storage import Record, digest
from bbt_backends.hosted.connection import Connection
from bbt_backends.hosted.failures import read_response

log = logging.getLogger(__name__)

# A chat template's marks around one message: as planned for, and at most.
_TOKENS_A_MESSAGE, _MOST_A_MESSAGE = 5, 12
# For what a template adds only at times, such as a default system message.
_SPARE_TOKENS = 64
_MARGIN = 1.1
_SHORTEST_CUT, _MOST_TOKENS = 16, 1 << 32
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


class Counting(Record):
    """How a service counts input tokens, as far as its replies show."""

    overhead: int = Field(24, ge=0)
    tokens_a_byte: float = Field(0.3, gt=0)
    reports_usage: bool = True

    def expected(self, parts: Sequence[str]) -> int:
        if not self.reports_usage:
            return self.most(parts, 0).input_tokens
        tokens = self.overhead + _TOKENS_A_MESSAGE * len(parts) + self.tokens_a_byte * _size(parts)
        return math.ceil(_MARGIN * tokens)

    def most(self, parts: Sequence[str], output_tokens: int, prompts: int = 1) -> Usage:
        """No tokenizer makes more than a token of a byte. All may be written to a cache."""
        fixed = prompts * (self.overhead + _SPARE_TOKENS) + _MOST_A_MESSAGE * len(parts)
        tokens = fixed + _size(parts)
        return Usage(1, tokens, output_tokens, written_tokens=tokens)

    def fitted(
        self, short: tuple[Sequence[str], int], rows: Sequence[tuple[Sequence[str], int]]
    ) -> Self:
        """From the tokens of one short English request, and of some with the user's rows."""

        def text_tokens(parts: Sequence[str], tokens: int) -> int:
            return tokens - _TOKENS_A_MESSAGE * len(parts)

        if short[1] == self.most(short[0], 0).input_tokens:
            return self.model_copy(update={"reports_usage": False})
        overhead = max(0, text_tokens(*short) - _size(short[0]) // 4)
        rates = [(text_tokens(*row) - overhead) / _size(row[0]) for row in rows]
        rate = min(1.0, max(0.25, *rates)) if rates else self.tokens_a_byte
        return self.model_copy(update={"overhead": overhead, "tokens_a_byte": round(rate, 3)})


@dataclass(frozen=True, eq=False)
class Reading:
    """One row's log-probabilities of the answers: NaN if it was refused, all equal if unread."""

    scores: Floats
    sent: Rendered  # shorter than what was asked for, if that did not fit
    listed: Listed = ()  # the likeliest tokens where the answer begins


F = TypeVar("F", bound=Counting)


class HostedBackend(RemoteBackend, Generic[F]):
    """`findings` starts as what a plan assumes before the probe."""

    scheme: str
    findings: F

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key_env: str | None = None
    ) -> None:
        self.model, self.connection = name, Connection(base_url, api_key_env)
        self._revision, self._probed = "", False
        self._facts: Facts | None = None

    @property
    def facts(self) -> Facts:
        # Every call asks for them.
        self._facts = self._facts or self._find_facts()
        return self._facts

    def _find_facts(self) -> Facts:
        capabilities, engine = self._describe()
        return Facts(
            name=f"{self.scheme}:{self.model}",
            revision=self._revision,
            capabilities=capabilities,
            engine=engine if self._probed else "not probed yet",
            endpoint=self.connection.endpoint,
            key_variable=self.connection.key_variable,
            findings=self.findings.model_dump(mode="json") if self._probed else None,
        )

    def tokenize(self, text: str) -> tuple[int, ...]:
        raise InputError(f"{self.facts.name} publishes no tokenizer.")

    def check(self) -> None:
        self.connection.check()

    def knowing(self, revision: str, findings: dict[str, Any] | None) -> Self:
        known = copy(self)
        known._revision, known._probed, known._facts = revision, findings is not None, None
        try:
            known.findings = self.findings.model_validate(findings or {})
        except ValidationError as error:
            raise InputError(f"The stored findings are damaged: {explain(error)}.") from error
        return known

    @staticmethod
    def revision_of(models: set[str]) -> str:
        return MODEL_SEPARATOR.join(sorted(models - {""}))

    def send(self, call: Call, seconds: float) -> Reply:
        response = self.connection.post(call.route, call.body, seconds)
        body = read_response(response, self.connection)
        if isinstance(body, Reply):
            return body
        usage = _usage(body.get("usage"), call.most)
        try:
            content = self._parse(call, body)
        except _MALFORMED as error:
            cause = str(error) if type(error) is ValueError else "it has another form"
            message = f"{self.connection.host} sent a reply that holds no answer: {cause[:80]}."
            billed = usage if body.get("usage") or not self.findings.reports_usage else Usage()
            raise Transient(message, "broken", usage=billed) from error
        model, fingerprint = (str(body.get(key) or "") for key in ("model", "system_fingerprint"))
        return Reply(content, usage, "refused" if content is None else None, model, fingerprint)

    def answer(self, ask: Ask, request: ScoreRequest) -> Answered:
        (text,) = request.texts
        reading = self.score_text(ask, text, request)
        replies = Replies.of(reading.scores[None], [reading.listed], request.top)
        cut, trimmed = shortened(text, reading.sent)
        return Answered(replies, [cut], [trimmed])

    @abstractmethod
    def score_text(self, ask: Ask, text: Rendered, request: ScoreRequest) -> Reading: ...

    def fitting(
        self, ask: Ask, text: Rendered, call_for: Callable[[Rendered], Call]
    ) -> tuple[Reply, Rendered]:
        """Ask, with less until it goes through. Returns the reply and the text that got it."""
        while True:
            reply = self._row_reply(ask, text, call_for)
            if reply.problem and text.shown:
                # A filter may object to any one of them, so halving could take many tries.
                text = text.fewer_shown(len(text.shown) // 2 if reply.problem == "too_long" else 0)
            elif reply.problem != "too_long":
                return reply, text
            elif text.longest_field > _SHORTEST_CUT:
                text = text.cut(text.longest_field * 2 // 3)
            else:
                raise Failure(
                    f"The prompt leaves no room for a row in the context of {self.facts.name}. "
                    "Give the server a larger context, or shorten the prompt."
                )

    def _row_reply(self, ask: Ask, text: Rendered, call_for: Callable[[Rendered], Call]) -> Reply:
        """A rejection is the row's own if the same request goes through without its text."""
        try:
            return ask(call_for(text))
        except Rejected as rejection:
            if not self._probed or rejection.status not in (400, 422):
                raise
            # A sample of its own, since a stored success says nothing of the service as it is now.
            sample = int(digest(call_for(text).body)[:8], 16)
            ask(replace(call_for(text.fewer_shown(0).cut(1)), sample=sample))
            _warn_once(f"{rejection} Rows that get this answer count as refused.")
            return Reply(problem="refused")

    @abstractmethod
    def _describe(self) -> tuple[tuple[Capability, ...], str]: ...

    @abstractmethod
    def _parse(self, call: Call, body: dict[str, Any]) -> Any:
        """The content to store, or None for a refusal."""


def shortened(text: Rendered, sent: Rendered) -> tuple[bool, bool]:
    """Whether the row was cut, and whether demonstrations were left out."""
    return sent.fields != text.fields, len(sent.shown) < len(text.shown)


@lru_cache(maxsize=16)
def _warn_once(notice: str) -> None:
    log.warning("%s", notice)


def _size(parts: Sequence[str]) -> int:
    return max(1, sum(len(part.encode()) for part in parts))


def _usage(reported: Any, most: Usage) -> Usage:
    """A service that reports nothing is charged the most that the call can have cost."""
    try:
        side = "prompt" if "prompt_tokens" in reported else "input"
        tokens, details = (
            int(reported[f"{side}_tokens"]),
            reported.get(f"{side}_tokens_details") or {},
        )
        output = int(reported.get("completion_tokens") or reported.get("output_tokens") or 0)
        # Some leave reasoning out of the output's count, but bill it.
        output = max(output, int(reported.get("total_tokens") or 0) - tokens)
        cached = int(details.get("cached_tokens") or reported.get("prompt_cache_hit_tokens") or 0)
        written = int(details.get("cache_write_tokens") or 0)
    except _MALFORMED:
        return most
    if tokens <= 0 or min(output, cached, written) < 0 or tokens + output > _MOST_TOKENS:
        return most
    cached = min(cached, tokens)
    return Usage(1, tokens, output, cached, min(written, tokens - cached))
