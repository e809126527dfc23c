"""`bbt:` for a model behind `bbt serve`. It needs no torch and no tokenizer."""

import logging
import threading
from copy import copy
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import JsonValue, ValidationError

from bbt.errors import InputError, TooLong, explain
from bbt.prompts.listing import Replies
from bbt.prompts.reply import text_scores
from bbt.prompts.soft import Placement, Population, SoftPrompt, Subspace
from bbt.prompts.template import Rendered
from bbt.service.budget import Caps, Usage
from bbt.service.dispatch import Dispatcher
from bbt.service.ledger import Ledger
from bbt.service.protocol import (
    Capability,
    Facts,
    GenerateRequest,
    Request,
    ScoreRequest,
    Sizes,
    Written,
)
from bbt.service.remote import (
    Answered,
    Ask,
    Call,
    Failure,
    Rejected,
    RemoteBackend,
    Reply,
    Transient,
)
from bbt.service.throttle import Throttle
from bbt_backends.hosted.connection import Connection, versioned
from bbt_backends.hosted.failures import cause_of, read_response
from bbt_backends.hosted.proof import PROOF, differ
from bbt_backends.server import wire

log = logging.getLogger(__name__)

# Bounds the work that one lost reply wastes.
_MOST_ROWS = 256
# The most bytes that JSON makes of a character.
_BYTES_A_CHARACTER = 12
_KNOWN_SIZES = 50_000
_SOFT = (Capability.SOFT_INPUT, Capability.LAYER_INPUT)
# What a plan assumes before the probe.
_ANY_MODEL = Facts(
    name="",
    revision="",
    capabilities=tuple(one for one in Capability if one is not Capability.LABEL_PROBABILITIES),
    engine="not probed yet",
    top_tokens=1024,
    vocabulary=1 << 20,
    width=1,
    scales=(1.0,),
)


class Unfit(TooLong, Failure):
    """The server will never take this request, and has not billed it."""


class ServedBackend(RemoteBackend):
    """Once probed, it has the server count each request's tokens, which runs no model."""

    # Its limits may have changed, and a dry run must send it nothing.
    keeps_findings = False
    formats = ("messages", "python", "peft")

    def __init__(
        self,
        name: str,
        *,
        base_url: str = "http://127.0.0.1:8000",
        api_key_env: str | None = None,
        max_wait: float | None = None,
    ) -> None:
        self._name, self._connection = name, Connection(versioned(base_url), api_key_env)
        self._throttle, self._lock = Throttle(max_wait=max_wait), threading.Lock()
        self._info: wire.Info | None = None
        self._sizes: dict[object, tuple[int, bool]] = {}
        self._sent: set[str] = set()

    @property
    def facts(self) -> Facts:
        info, connection = self._info, self._connection
        own = {"endpoint": connection.endpoint, "key_variable": connection.key_variable}
        findings = info and info.model_dump(mode="json")
        model = info.facts if info else _ANY_MODEL
        return model.model_copy(update={"name": f"bbt:{self._name}", "findings": findings, **own})

    @property
    def weights(self) -> str:
        return f"hf:{self._limits.facts.name}"

    def price(self) -> None:
        return None

    def check(self) -> None:
        self._connection.check()

    def knowing(self, revision: str, findings: dict[str, JsonValue] | None) -> Self:
        known = copy(self)
        try:
            known._info, known._sizes = (
                None if findings is None else wire.Info.model_validate(findings),
                {},
            )
        except ValidationError as error:
            raise InputError(f"The stored findings are damaged: {explain(error)}.") from error
        return known

    def probe(self, ask: Ask, sample: Request | None) -> Facts:
        try:
            known = self.knowing("", ask(Call("bbt/info", {}, Usage())).content)
        except Rejected as error:
            raise InputError(
                f"{self._connection.endpoint} is not bbt serve, or it runs with --max-logprobs. "
                f"Try openai:{self._name}."
            ) from error
        facts = known._limits.facts
        if self._name.rstrip("/").rpartition("/")[2] != facts.name.rpartition("/")[2]:
            log.warning("%s serves %r, and not %r.", self._connection.host, facts.name, self._name)
        if sample and Capability.SOFT_INPUT in facts.capabilities and not known._heeds_soft(ask):
            offered = tuple(one for one in facts.capabilities if one not in _SOFT)
            facts = facts.model_copy(update={"capabilities": offered})
            known._info = known._limits.model_copy(update={"facts": facts})
        return known.facts

    def tokenize(self, text: str) -> tuple[int, ...]:
        if not self._info:
            return (0,) * len(text.split())
        return self._ask_free(Call("bbt/tokenize", {"text": text}, Usage())).tokens

    def measure(self, request: Request) -> Sizes:
        if isinstance(request, ScoreRequest) and request.from_text:
            request = request.as_written()
        output, soft = getattr(request, "max_tokens", 0), _base(request)
        if not self._info:
            added = len(soft.placement.tokens) if soft else 0
            tokens = [added + 4 + text.characters // 4 for text in request.texts]
            return Sizes(np.array(tokens, np.int64), (False,) * len(tokens), output)
        blank = _without_vectors(request)
        kind = (_options(blank), soft and (soft.placement, soft.offsets.shape))
        with self._lock:
            if len(self._sizes) > _KNOWN_SIZES:
                self._sizes.clear()
            new = [text for text in dict.fromkeys(request.texts) if (kind, text) not in self._sizes]
            rows = self._rows_at_once(replace(blank, texts=tuple(new))) if new else 1
            for texts in (tuple(new[at : at + rows]) for at in range(0, len(new), rows)):
                sized = self._ask_free(self._call(replace(blank, texts=texts), None))
                for text, count, cut in zip(texts, sized.tokens, sized.cut, strict=True):
                    self._sizes[kind, text] = count, cut
            found = [self._sizes[kind, text] for text in request.texts]
        return Sizes(np.array([n for n, _ in found], np.int64), tuple(c for _, c in found), output)

    def part_size(self, request: ScoreRequest) -> tuple[int, int]:
        longest = int(self.measure(request).tokens.max())
        if request.from_text:
            return 1, 1
        numbers = wire.MOST_NUMBERS // (request.columns + request.top)
        queries = max(1, min(numbers, self._limits.max_tokens // max(1, longest)))
        members = min(request.members, wire.MOST_MEMBERS, queries)
        return members, min(self._rows_at_once(request), queries // members)

    def answer(self, ask: Ask, request: ScoreRequest) -> Answered:
        sizes, whole = self.measure(request), [False] * len(request.texts)
        if request.from_text:
            reply = self.write(ask, request.texts[0], request.as_written(), 0).text
            return Answered(Replies.of(text_scores(reply, request.answers)[None]), sizes.cut, whole)
        content = ask(self._call(request, sizes.usage(request.members))).content
        return Answered(Replies.unpacked(wire.from_text(content["replies"])), sizes.cut, whole)

    def write(self, ask: Ask, text: Rendered, request: GenerateRequest, sample: int) -> Written:
        one = replace(request, texts=(text,), seed=sample if request.temperature else 0)
        sizes = self.measure(one)
        content = ask(self._call(one, sizes.usage())).content
        problem: Literal["unfinished"] | None = None if content["ended"][0] else "unfinished"
        return Written(content["texts"][0], problem, sizes.cut[0])

    def send(self, call: Call, seconds: float) -> Reply:
        for held in (self._sent, set()):
            tensors = {k: wire.to_text(v) for k, v in call.attachments.items() if k not in held}
            body = call.body | {"tensors": tensors} if tensors else call.body
            response = self._connection.post(call.route, body, seconds)
            if response.status_code != 409:  # the server no longer has a tensor
                break
        if response.status_code in (413, 422):
            cause = cause_of(response, self._connection)
            raise Unfit(f"{self._connection.host} refused the request: {cause}")
        content = read_response(response, self._connection)
        if isinstance(content, Reply):
            raise Failure(f"{self._connection.host} does not answer as bbt serve does.")
        self._sent.update(call.attachments)
        if not call.body:
            return Reply(content)
        try:
            answered = wire.Answered.model_validate(content)
        except ValidationError as error:
            raise Transient(f"{self._connection.host} sent no answer.", "broken") from error
        usage = replace(call.most, output_tokens=answered.output_tokens)
        return Reply(content, usage, model=answered.revision)

    @property
    def _limits(self) -> wire.Info:
        if not self._info:
            raise InputError(f"bbt:{self._name} has not been probed.")
        return self._info

    def _rows_at_once(self, request: Request) -> int:
        info, soft = self._limits, _base(request)
        longest = max(text.cut(info.longest_field).characters for text in request.texts) + 16
        passes = len(getattr(request, "answers", " ")) or wire.MOST_EXPECTED
        # Half the body is left for tensors, if there are any.
        room = min(info.max_characters, info.max_body // _BYTES_A_CHARACTER // (2 if soft else 1))
        room = min(room, wire.MOST_PASSED // passes)
        return max(1, min(_MOST_ROWS, info.max_rows, room // longest))

    def _call(self, request: Request, most: Usage | None) -> Call:
        """Without `most`, it asks for the sizes alone."""
        texts = [text.cut(self._limits.longest_field) for text in request.texts]
        soft = Population(request.soft) if isinstance(request.soft, SoftPrompt) else request.soft
        scores = isinstance(request, ScoreRequest)
        try:
            sent, attached = wire.Soft.of(soft) if soft else (None, {})
            fields = wire.Rows.framed(texts) | {"soft": sent, "dry_run": most is None}
            body = (wire.Score if scores else wire.Generate).model_validate(
                fields | dict(_options(request))
            )
        except ValidationError as error:
            raise TooLong(f"bbt serve cannot take this prompt: {explain(error)}.") from error
        content = body.model_dump(mode="json", exclude_defaults=True)
        route = "bbt/score" if scores else "bbt/generate"
        return Call(route, content, most or Usage(), attachments=attached)

    def _ask_free(self, call: Call) -> wire.Answered:
        """A call that runs no model. It is retried like any other, and is on no bill."""
        dispatcher = Dispatcher(self, Ledger(Caps()), "model", self._throttle)
        return wire.Answered.model_validate(dispatcher.run([lambda ask: ask(call)])[0].content)

    def _heeds_soft(self, ask: Ask) -> bool:
        facts = self._limits.facts
        base = SoftPrompt.blank(
            Placement((facts.vocabulary // 2,), facts.start_tokens), facts.width
        )
        soft = Population(base, Subspace(0, 2, 1, facts.width, facts.scales[:1]), 2 * np.eye(2))
        request = replace(PROOF, soft=soft)
        first, second = self.answer(ask, request).replies.scores
        return differ(first, second, self.facts)


def _base(request: Request) -> SoftPrompt | None:
    return request.soft.base if isinstance(request.soft, Population) else request.soft


def _without_vectors(request: Request) -> Request:
    """A request of the same size, which costs next to nothing to send."""
    base = _base(request)
    blank = base and SoftPrompt(base.placement, np.zeros_like(base.offsets))
    if isinstance(request, GenerateRequest):
        return GenerateRequest(request.texts, request.max_tokens, blank)
    return replace(request, soft=Population(blank) if blank else None)


def _options(request: Request) -> tuple[tuple[str, Any], ...]:
    local = ("texts", "soft", "from_text", "one_seed")
    return tuple(item for item in vars(request).items() if item[0] not in local)
