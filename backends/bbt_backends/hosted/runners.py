"""What an exported program uses to reach a hosted model: OpenAI's SDK, and nothing else."""

import json
import math
from typing import Any

from bbt.prompts.reply import before_stop, without_thought
from bbt.prompts.template import Rendered
from bbt_backends.hosted.form import Form
from bbt_backends.hosted.reading import answer_scores, echo_scores, first_list
from bbt_backends.hosted.replies import is_filtered, parse_completion, parse_decision, parse_echo

Scored = tuple[list[float], list[tuple[str, float]]]
_PLAIN_QUESTION = "Choose the label that fits the input."
# Probabilities may be rounded to two decimals, so a zero only says "less than 0.005".
_ROUNDED_AWAY = 0.0025


class Service:
    """The SDK takes its address and key from OPENAI_BASE_URL and OPENAI_API_KEY."""

    def __init__(self, name: str) -> None:
        import openai

        self._name, self._client, self._error = name, openai.OpenAI(), openai.APIStatusError

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        """None if a content filter stops the row."""
        try:
            return json.loads(self._client.post(f"/{route}", body=body, cast_to=str))
        except self._error as error:
            if is_filtered(error.status_code, error.response.text):
                return None
            raise


class OpenAIRunner(Service):
    def score(self, asking: dict[str, Any], text: Rendered) -> Scored | None:
        form, answers = Form(**asking["form"]), tuple(asking["answers"])
        reply = self._post(form.route, body := form.body(text))
        if reply and form.echoed:
            return echo_scores(parse_echo(reply, body["prompt"])), []
        if not (completion := reply and parse_completion(reply)):
            return None
        written = completion["text"].removeprefix(form.begun(text))
        steps = completion["steps"] if "logprobs" in body else []
        return answer_scores(written, steps, answers), list(first_list(steps))

    def write(self, asking: dict[str, Any], text: Rendered) -> tuple[str, bool] | None:
        form = Form(**asking["form"])
        reply = self._post(form.route, form.body(text))
        if not (completion := reply and parse_completion(reply)):
            return None
        written = completion["text"].removeprefix(form.begun(text))
        return written, has_ended(written, completion["cut_off"], asking["stops"])


class DecisionsRunner(Service):
    def score(self, asking: dict[str, Any], text: Rendered) -> Scored | None:
        reply = self._post("decisions", decision_body(self._name, text, asking["answers"]))
        chances = reply and parse_decision(reply, asking["answers"])
        return (decision_scores(chances), []) if chances else None


def has_ended(written: str, cut_off: bool, stops: tuple[str, ...]) -> bool:
    # `stop` is not sent: some models reject it, and a reply may open with a line break.
    return not cut_off or before_stop(without_thought(written), stops)[1]


def decision_body(model: str, text: Rendered, answers: tuple[str, ...]) -> dict[str, Any]:
    """A slot inside the input shows as a blank."""
    before, after = "".join(text.before), "".join(text.after)
    question = {
        "type": "choice",
        "name": "label",
        "instructions": text.preamble() or _PLAIN_QUESTION,
        "choices": [{"value": answer} for answer in answers],
    }
    shown = f"{before}___{after}" if len(text.after) > 1 else before.rstrip()
    return {"model": model, "input": shown, "questions": [question]}


def decision_scores(chances: list[float]) -> list[float]:
    floor = min(_ROUNDED_AWAY, min(filter(None, chances)) / 2)
    return [math.log(max(chance, floor)) for chance in chances]
