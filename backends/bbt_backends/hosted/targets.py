"""Hosted models, as an export sees them."""

from dataclasses import asdict
from typing import Any

from bbt.export.target import Target
from bbt.service.protocol import GenerateRequest, Request, ScoreRequest
from bbt_backends.hosted.dialect import Dialect
from bbt_backends.hosted.form import Form
from bbt_backends.hosted.runners import DecisionsRunner, OpenAIRunner, decision_body

_LISTED = (
    "Go to the token at which the reply names a label's word, or else to its first word. A word's "
    "probability is the sum over the tokens listed there that spell or begin it, in any case and "
    "with any space or marks before it. Where the written token begins several words, the next "
    "token's list shares its probability out. A word that is not listed gets half of the least of: "
    "any listed token's probability, and an even share of what the list leaves over."
)
_ECHOED = "Each prompt ends in one word. Its probability is that of its tokens in the echo."


class OpenAITarget(Target):
    needs = (
        "the openai package,\nwith OPENAI_API_KEY and, for another service, OPENAI_BASE_URL.\n"
        "A row that is too long for the model raises that package's error"
    )

    def __init__(self, name: str, dialect: Dialect) -> None:
        self.name, self._dialect = name, dialect

    def sent(self, request: Request) -> dict[str, Any]:
        return self._form(request).body(request.texts[0])

    def scoring_rule(self, request: ScoreRequest) -> str:
        form = self._form(request)
        return _ECHOED if form.echoed else _LISTED * ("logprobs" in form.fields)

    def runner(self) -> tuple[type, dict[str, Any]]:
        return OpenAIRunner, {"name": self.name}

    def asking(self, request: Request) -> dict[str, Any]:
        read = "stops" if isinstance(request, GenerateRequest) else "answers"
        return {"form": asdict(self._form(request)), read: getattr(request, read)}

    def _form(self, request: Request) -> Form:
        if isinstance(request, ScoreRequest):
            return self._dialect.scoring_form(self.name, request.texts[0], request)
        room, temperature = request.max_tokens, request.temperature
        return self._dialect.writing_form(self.name, room, temperature, request.seed)


class DecisionsTarget(Target):
    needs = OpenAITarget.needs

    def __init__(self, name: str) -> None:
        self.name = name

    def sent(self, request: Request) -> dict[str, Any]:
        return decision_body(self.name, request.texts[0], self.asking(request)["answers"])

    def scoring_rule(self, request: ScoreRequest) -> str:
        return (
            "The reply gives each word's probability. A zero counts as 0.0025, or as half of the "
            "least other one if that is less."
        )

    def runner(self) -> tuple[type, dict[str, Any]]:
        return DecisionsRunner, {"name": self.name}

    def asking(self, request: Request) -> dict[str, Any]:
        return {"answers": getattr(request, "answers", ())}
