"""`decisions:` for the route that returns each label's probability."""

from typing import Any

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
from bbt.service.remote import Ask, Call, Failure
from bbt_backends.hosted.base import Counting, HostedBackend, Reading
from bbt_backends.hosted.prices import listed_price
from bbt_backends.hosted.replies import parse_decision
from bbt_backends.hosted.runners import decision_body, decision_scores
from bbt_backends.hosted.targets import DecisionsTarget

_MOST_CHOICES = 255
# The route takes no limit on output, and writes next to none.
_OUTPUT_TOKENS = 16
_GREETING = ScoreRequest((Rendered("Is this an animal?", ("", "A cat.", "")),), ("yes", "no"))


class DecisionsBackend(HostedBackend[Counting]):
    scheme = "decisions"
    findings = Counting()
    formats = ("messages", "python")

    def target(self) -> DecisionsTarget:
        return DecisionsTarget(self.model)

    def price(self) -> Price | None:
        return listed_price(self.model, self.connection.endpoint, product="decisions")

    def probe(self, ask: Ask, sample: Request | None) -> Facts:
        if not isinstance(sample, ScoreRequest):
            raise self._cannot_write()
        sized, models = [], set()
        for request in (_GREETING, sample):
            for text in request.texts[:2]:
                reply = ask(self._call(text, request.answers))
                models.add(reply.model)
                if not reply.problem:
                    sized.append((_parts(text, request.answers), reply.usage.input_tokens))
        if not sized:
            raise Failure(f"{self.facts.name} refused every test question.")
        findings = self.findings.fitted(sized[0], sized[1:])
        return self.knowing(self.revision_of(models), findings.model_dump()).facts

    def measure(self, request: Request) -> Sizes:
        if isinstance(request, GenerateRequest) or request.from_text:
            raise self._cannot_write()
        if request.soft:
            raise InputError(f"{self.facts.name} takes no soft prompt. Use the model of its run.")
        if len(request.answers) > _MOST_CHOICES:
            raise InputError(
                f"{self.facts.name} takes {_MOST_CHOICES} choices at most, and this task has "
                f"{len(request.answers)}. Use an openai: model."
            )
        tokens = [self.findings.expected(_parts(text, request.answers)) for text in request.texts]
        largest = self._call(request.texts[np.argmax(tokens)], request.answers)
        return Sizes(np.array(tokens, np.int64), (False,) * len(tokens), 1, largest.most)

    def score_text(self, ask: Ask, text: Rendered, request: ScoreRequest) -> Reading:
        reply, sent = self.fitting(ask, text, lambda shown: self._call(shown, request.answers))
        if reply.problem:
            return Reading(np.full(len(request.answers), np.nan), sent)
        return Reading(np.array(decision_scores(reply.content)), sent)

    def write(self, ask: Ask, text: Rendered, request: GenerateRequest, sample: int) -> Written:
        raise self._cannot_write()

    def _cannot_write(self) -> InputError:
        return InputError(f"{self.facts.name} gives probabilities, and cannot write text.")

    def _call(self, text: Rendered, answers: tuple[str, ...]) -> Call:
        most = self.findings.most(_parts(text, answers), _OUTPUT_TOKENS)
        return Call("decisions", decision_body(self.model, text, answers), most)

    def _describe(self) -> tuple[tuple[Capability, ...], str]:
        return (Capability.LABEL_PROBABILITIES,), "decisions, label probabilities"

    def _parse(self, call: Call, body: dict[str, Any]) -> list[float] | None:
        return parse_decision(body, [own["value"] for own in call.body["questions"][0]["choices"]])


def _parts(text: Rendered, answers: tuple[str, ...]) -> list[str]:
    """The question, the input and the choices."""
    body = decision_body("", text, ())
    return [body["questions"][0]["instructions"], body["input"], *answers]
