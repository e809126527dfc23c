"""Changes a dialect until a service accepts it, led by the words of each rejection."""

import re
from collections.abc import Iterator

from bbt.service.remote import Rejected
from bbt_backends.hosted.dialect import Dialect

_NO_MODEL = re.compile(r"model_not_found|model\b.*\b(not found|not exist|deprecated)")
_NO_CHAT = re.compile(r"chat template|not a chat model|not support chat")
_TOO_FEW = re.compile(r"could not finish|max\w*_tokens.*(minimum|at least|>=|too small)")


def mended(history: list[tuple[Dialect, Rejected]]) -> Dialect | None:
    """The likeliest dialect that has not been tried, if there is one."""
    tried, (dialect, rejection) = [dialect for dialect, _ in history], history[-1]
    if dialect.quiet != "none" and "reasoning_effort" in rejection.detail:
        # Reasoning cannot be turned off, so the complaint that led to trying it stands.
        dialect, rejection = next(entry for entry in history[::-1] if entry[0].quiet == "none")
    return next((other for other in _mends(dialect, rejection, tried) if other not in tried), None)


def _mends(dialect: Dialect, rejection: Rejected, tried: list[Dialect]) -> Iterator[Dialect]:
    words, but = rejection.detail, dialect.but
    if _NO_MODEL.search(words):
        return
    if rejection.status in (404, 405, 501) or _NO_CHAT.search(words):
        yield but(route="completions")
        return
    if _TOO_FEW.search(words):
        yield but(least_output=min(256, max(32, 4 * dialect.least_output)))
    if re.search("max_(completion_)?tokens", words):
        # These models answer a limit of three with nothing.
        yield but(limit_field="max_completion_tokens", least_output=max(4, dialect.least_output))
    limits = [n for n in map(int, re.findall(r"\b\d+\b", words)) if 0 < n < dialect.top]
    if "logprobs" in words and limits:
        yield but(top=max(limits))
    reasons = re.search("logprobs|temperature", words) and re.search("support|reasoning", words)
    if reasons and all(earlier.quiet == "none" for earlier in tried):
        yield but(quiet="effort")
    if "logprobs" in words and re.search(r"\bint", words):
        yield but(top_as_number=True)
    if "top_logprobs" in words and dialect.top > 1:
        yield but(top=5 if dialect.top > 5 else 1)
    if "logprobs" in words:
        yield but(top=0)
    yield from (but(**{name: False}) for name in ("temperature", "seed", "system") if name in words)
    # The words name nothing, so drop what is optional, the least missed first.
    yield but(seed=False)
    yield but(top=min(5, dialect.top))
    yield but(top=0)
    yield but(temperature=False)
    yield but(system=False)
