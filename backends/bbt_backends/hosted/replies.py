"""The reply shapes of OpenAI-compatible services, brought to one form."""

import math
import re
from collections.abc import Sequence
from typing import Any, TypedDict

# Services write -9999 for a token that they did not score.
_UNSCORED = -9000.0
# Products of a few probabilities must not underflow to zero.
_LEAST_LOGPROB = -60.0
_CONTENT_FILTER = re.compile(r"content[_ ](filter|policy|management)|moderation|flagged")
# One position: the token written, and every scored candidate there, which includes that token.
Step = tuple[str, list[tuple[str, float]]]


class Completion(TypedDict):
    text: str
    steps: list[Step]
    cut_off: bool  # by the limit on output
    thought: bool
    legacy: bool  # its log-probabilities came in the shape of the completions route
    cache_writes: bool  # its usage counts them


def is_filtered(status: int, error: str) -> bool:
    return status in (200, 400, 403) and bool(_CONTENT_FILTER.search(error.lower()))


def parse_completion(body: dict[str, Any]) -> Completion | None:
    """None for a refusal. Raises `ValueError` for a reply that holds no answer."""
    choice = body["choices"][0]
    message, finish = choice.get("message") or {}, choice.get("finish_reason")
    if finish in ("content_filter", "refusal") or message.get("refusal"):
        return None
    text = message.get("content") if "message" in choice else choice["text"]
    if isinstance(text, list):
        text = "".join(part.get("text", "") for part in text)
    if finish == "error" or (text is None and finish != "length"):
        raise ValueError("generation failed" if finish == "error" else "its content is null")
    logprobs, usage = choice.get("logprobs") or {}, body.get("usage") or {}
    legacy = bool(logprobs.get("tokens")) and not logprobs.get("content")
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    text = str(text or "")
    return Completion(
        text=text,
        steps=_legacy_steps(logprobs, choice) if legacy else _chat_steps(logprobs),
        cut_off=finish == "length",
        thought=bool(reasoning or message.get("reasoning_content") or message.get("reasoning"))
        or text.lstrip().startswith("<think>"),
        legacy=legacy,
        cache_writes="cache_write_tokens" in (usage.get("prompt_tokens_details") or {}),
    )


def parse_echo(body: dict[str, Any], prompts: list[str]) -> list[list[tuple[str, float | None]]]:
    """Each prompt's tokens with their log-probabilities. A prompt's first token has none."""
    echoed = []
    choices = sorted(body["choices"], key=lambda choice: choice.get("index", 0))
    for choice, prompt in zip(choices, prompts, strict=True):
        logprobs = choice.get("logprobs") or {}
        tokens = [str(token) for token in logprobs.get("tokens") or ()]
        if len(tokens) < 2 or not tokens[-1].endswith(prompt[-1]):
            raise ValueError("it does not echo its prompt")
        echoed.append(list(zip(tokens, map(_scored, logprobs["token_logprobs"]), strict=True)))
    return echoed


def parse_decision(body: dict[str, Any], answers: Sequence[str]) -> list[float] | None:
    """Each answer's probability, or None for a refusal."""
    (answer,) = body["answers"]
    if answer["type"] == "refusal":
        return None
    given = {entry["value"]: float(entry["probability"]) for entry in answer["probabilities"]}
    chances = [given.get(value, 0.0) for value in answers]
    if not all(0 <= chance <= 1 for chance in chances) or not any(chances):
        raise ValueError("its probabilities are not those of the labels")
    return chances


def _chat_steps(logprobs: dict[str, Any]) -> list[Step]:
    return [
        _step(
            _token(entry),
            entry.get("logprob"),
            [(_token(other), other.get("logprob")) for other in entry.get("top_logprobs") or ()],
        )
        for entry in logprobs.get("content") or ()
    ]


def _legacy_steps(logprobs: dict[str, Any], choice: dict[str, Any]) -> list[Step]:
    tops = logprobs.get("top_logprobs") or choice.get("top_logprobs") or []
    tops = [tops] if isinstance(tops, dict) else tops  # Together: the first position's alone
    pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    return [
        _step(str(token), value, list((tops[i] or {}).items()) if i < len(tops) else [])
        for i, (token, value) in enumerate(pairs)
    ]


def _step(token: str, value: Any, others: list[tuple[str, Any]]) -> Step:
    if all(other != token for other, _ in others):
        others = [*others, (token, value)]
    return token, [(text, scored) for text, raw in others if (scored := _scored(raw)) is not None]


def _token(entry: dict[str, Any]) -> str:
    """A token can be part of a character. Its bytes then become lone surrogates."""
    text = str(entry["token"])
    if entry.get("bytes") and max(entry["bytes"]) > 127:
        return bytes(entry["bytes"]).decode("utf-8", "surrogateescape")
    return text


def _scored(value: Any) -> float | None:
    if value is None or not math.isfinite(value) or value <= _UNSCORED:
        return None
    return min(0.0, max(_LEAST_LOGPROB, float(value)))
