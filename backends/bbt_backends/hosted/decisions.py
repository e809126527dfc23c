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

_MOST_CHOICES = 255
# Probabilities may be rounded to two decimals, so a zero only says "less than 0.005".
_ROUNDED_AWAY = 0.0025
# The route takes no limit on output, and writes next to none.
_OUTPUT_TOKENS = 16
_PLAIN_QUESTION = "Choose the label that fits the input."
_GREETING = ScoreRequest((Rendered("Is this an animal?", ("", "A cat.", "")),), ("yes", "no"))


class DecisionsBackend(HostedBackend[Counting]):
    scheme = "decisions"
    findings = Counting()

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
        chances = np.array(reply.content)
        floor = min(_ROUNDED_AWAY, chances[chances > 0].min() / 2)
        return Reading(np.log(np.maximum(chances, floor)), sent)

    def write(self, ask: Ask, text: Rendered, request: GenerateRequest, sample: int) -> Written:
        raise self._cannot_write()

    def _cannot_write(self) -> InputError:
        return InputError(f"{self.facts.name} gives probabilities, and cannot write text.")

    def _call(self, text: Rendered, answers: tuple[str, ...]) -> Call:
        parts = _parts(text, answers)
        choices = [{"value": answer} for answer in answers]
        question = {"type": "choice", "name": "label", "instructions": parts[0], "choices": choices}
        body = {"model": self.model, "input": parts[1], "questions": [question]}
        return Call("decisions", body, self.findings.most(parts, _OUTPUT_TOKENS))

    def _describe(self) -> tuple[tuple[Capability, ...], str]:
        return (Capability.LABEL_PROBABILITIES,), "decisions, label probabilities"

    def _parse(self, call: Call, body: dict[str, Any]) -> list[float] | None:
        (answer,) = body["answers"]
        if answer["type"] == "refusal":
            return None
        given = {entry["value"]: float(entry["probability"]) for entry in answer["probabilities"]}
        chances = [given.get(c["value"], 0.0) for c in call.body["questions"][0]["choices"]]
        if not all(0 <= chance <= 1 for chance in chances) or not any(chances):
            raise ValueError("its probabilities are not those of the labels")
        return chances


def _parts(text: Rendered, answers: tuple[str, ...]) -> list[str]:
    """The question, the input and the choices. A slot inside the input shows as a blank."""
    before, after = "".join(text.before), "".join(text.after)
    shown = f"{before}___{after}" if len(text.after) > 1 else before.rstrip()
    return [text.preamble() or _PLAIN_QUESTION, shown, *answers]
