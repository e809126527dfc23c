"""`openai:` for OpenAI and every server that speaks its chat or completions API."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from bbt.errors import InputError
from bbt.prompts.template import Rendered
from bbt.service.budget import Price
from bbt.service.protocol import (
    Capability,
    Facts,
    GenerateRequest,
    Request,
    ScoreRequest,
    Sizes,
    Written,
)
from bbt.service.remote import Ask, Call
from bbt_backends.hosted.base import HostedBackend, Reading, shortened
from bbt_backends.hosted.dialect import Dialect
from bbt_backends.hosted.prices import listed_price
from bbt_backends.hosted.probe import TOKENIZE, Probe
from bbt_backends.hosted.reading import echo_scores, first_list, read_scores
from bbt_backends.hosted.replies import parse_completion, parse_echo
from bbt_backends.hosted.runners import has_ended
from bbt_backends.hosted.targets import OpenAITarget


class OpenAIBackend(HostedBackend[Dialect]):
    scheme = "openai"
    findings = Dialect()
    formats: tuple[str, ...] = ("messages", "python")
    _earlier: Dialect | None = None

    def target(self) -> OpenAITarget:
        return OpenAITarget(self.model, self.findings)

    def _find_facts(self) -> Facts:
        dialect = self.findings
        own = {
            "top_tokens": dialect.top and (dialect.listed or dialect.top),
            "begins_replies": dialect.prefill != "none" or not dialect.chat,
        }
        return super()._find_facts().model_copy(update=own)

    def price(self) -> Price | None:
        return listed_price(self.model, self.connection.endpoint)

    def recalling(self, findings: dict[str, Any] | None) -> Self:
        recalled = copy(self)
        recalled._earlier = self.knowing("", findings).findings if findings else None
        return recalled

    def probe(self, ask: Ask, sample: Request | None) -> Facts:
        probe = Probe(self, ask, self._earlier)
        dialect = probe.run(sample)
        return self.knowing(self.revision_of(probe.models), dialect.model_dump(mode="json")).facts

    def measure(self, request: Request) -> Sizes:
        if request.soft:
            raise InputError(f"{self.facts.name} takes no soft prompt. Use the model of its run.")
        dialect, answers, prompts = self.findings, getattr(request, "answers", ()), 1
        if isinstance(request, GenerateRequest):
            output = dialect.limit(request.max_tokens)
        elif dialect.echoes(request):
            output, prompts = 0, len(answers)
        else:
            output = max((dialect.answer_tokens(t, request) for t in request.texts[:1]), default=0)
        tokens = [prompts * dialect.expected(dialect.parts(t, answers)) for t in request.texts]
        sizes = Sizes(np.array(tokens, np.int64), (False,) * len(tokens), output)
        if not tokens:
            return sizes
        largest = request.texts[sizes.tokens.argmax()]
        if isinstance(request, GenerateRequest):
            return replace(sizes, reserved=dialect.most(dialect.parts(largest), output))
        return replace(sizes, reserved=dialect.scoring_call(self.model, largest, request).most)

    def score_text(self, ask: Ask, text: Rendered, request: ScoreRequest) -> Reading:
        dialect = self.findings
        call_for = partial(dialect.scoring_call, self.model, request=request)
        reply, sent = self.fitting(ask, text, call_for)
        if reply.problem:
            return Reading(np.full(len(request.answers), np.nan), sent)
        if dialect.echoes(request):
            return Reading(np.array(reply.content), sent)
        # llama-server repeats the words that began the reply.
        written = reply.content["text"].removeprefix(dialect.lead(sent))
        steps = reply.content["steps"] if dialect.top and not request.from_text else []
        return Reading(read_scores(written, steps, request.answers), sent, first_list(steps))

    def write(self, ask: Ask, text: Rendered, request: GenerateRequest, sample: int) -> Written:
        dialect = self.findings

        def call_for(shown: Rendered) -> Call:
            room, temperature = request.max_tokens, request.temperature
            return dialect.writing_call(self.model, shown, room, temperature, sample)

        reply, sent = self.fitting(ask, text, call_for)
        if reply.problem:
            return Written("", "refused")
        written = reply.content["text"].removeprefix(dialect.lead(sent))
        ended = has_ended(written, reply.content["cut_off"], request.stops)
        return Written(written, None if ended else "unfinished", *shortened(text, sent))

    def _describe(self) -> tuple[tuple[Capability, ...], str]:
        dialect = self.findings
        chosen = dialect.echo or bool(dialect.token_ids)
        offered = {
            Capability.CHOSEN_TOKENS: chosen,
            Capability.TOP_TOKENS: dialect.top > 0,
            Capability.GENERATION: True,
        }
        top = f"top {dialect.listed} log-probabilities" if dialect.top else "text only"
        words = [
            "chat" if dialect.chat else "completions",
            "chosen tokens" if chosen else top,
            *["answer prefill"] * (dialect.prefill != "none" and not dialect.restarts),
            *["the answer's first words as an earlier turn"] * dialect.restarts,
            *["asks for the label alone"] * dialect.hint,
            *["reasoning off"] * (dialect.quiet != "none"),
            *["reasons first"] * bool(dialect.thinking_room),
        ]
        return tuple(capability for capability, has in offered.items() if has), ", ".join(words)

    def _parse(self, call: Call, body: dict[str, Any]) -> Any:
        if call.route == TOKENIZE:
            return [int(token) for token in body["tokens"]]
        if not call.body.get("echo"):
            return parse_completion(body)
        try:
            return echo_scores(parse_echo(body, call.body["prompt"]))
        except ValueError:
            if call.trial:  # the field was accepted and ignored
                return []
            raise
