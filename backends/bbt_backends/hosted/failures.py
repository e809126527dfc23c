"""Tells what an HTTP response means: an answer, a refusal, or a failure and of which kind."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from bbt.service.budget import Usage
from bbt.service.remote import Failure, Rejected, Reply, Transient
from bbt_backends.hosted.connection import Connection
from bbt_backends.hosted.replies import is_filtered

_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance|billing_not_active|(usage|spend)_limit_(exceeded|reached)"
)
# llama-server's slots share one cache, and all of them fail when it is full.
_CACHE_FULL = "context size has been exceeded"
_TOO_LONG = re.compile(
    r"context[_ ](length|size|window)|(prompt|input) is too long|maximum model length"
    r"|`inputs` (tokens|must have less)"
)
_BUSY = (429, 503, 529)
# A gateway gave up on the model, which may have answered and been billed all the same.
_TIMED_OUT = (504, 524)
_RESET = re.compile(r"(?:(\d+)m(?!s))?(?:([\d.]+)s)?(?:([\d.]+)ms)?")


def read_response(response: httpx2.Response, connection: Connection) -> dict[str, Any] | Reply:
    """The body of an answer, or the `Reply` for a problem with the row. Raises `Failure`."""
    try:
        body = response.json()
    except ValueError:
        body = None
    body = body[0] if isinstance(body, list) and body else body  # Gemini's errors
    status, error = response.status_code, body.get("error") if isinstance(body, dict) else None
    if response.is_success and isinstance(body, dict) and not error:
        return body
    if response.is_success and isinstance(error, dict) and error.get("code") in range(400, 600):
        status = error["code"]
    detail = connection.redacted(_detail(error or body, response))[:400]
    message, words = f"{connection.host} answered {status}: {detail.rstrip('.')}.", detail.lower()
    wait = _wait(response.headers, status)
    if _NO_CREDIT.search(words) or (status == 402 and wait is None):
        raise Failure(f"{message} The account is out of credit or over its spending limit.")
    if is_filtered(status, words):
        return Reply(problem="refused")
    if status == 500 and _CACHE_FULL in words:
        raise Transient(message, "busy")
    if status == 413 or (status in (200, 400, 422, 500) and _TOO_LONG.search(words)):
        return Reply(problem="too_long")
    if status in (401, 403) or "invalid_api_key" in words:
        raise Failure(f"{message} Check the key in {connection.key_variable}.")
    if response.is_redirect:
        raise Failure(f"{message} It redirects, which bbt never follows. Give the final base URL.")
    passing = status in (402, 408, 409, 424, 429) or (status != 501 and not 300 <= status < 500)
    if not passing or response.headers.get("x-should-retry") == "false":
        mend = " Check the model's name and the base URL, which mostly ends in /v1."
        raise Rejected(message + mend * (status == 404), status, words)
    usage = None if status in _TIMED_OUT else Usage()
    raise Transient(message, "busy" if status in _BUSY else "broken", usage=usage, wait=wait)


def cause_of(response: httpx2.Response, connection: Connection) -> str:
    """An error's own words."""
    with suppress(ValueError, LookupError, TypeError):
        return connection.redacted(_detail(response.json()["error"]["message"], response))[:400]
    return connection.redacted(_detail(None, response))[:400]


def _detail(error: Any, response: httpx2.Response) -> str:
    if isinstance(error, dict) and error.get("message"):
        named = [error[k] for k in ("param", "code", "type") if isinstance(error.get(k), str)]
        text = f"{error['message']} ({', '.join(dict.fromkeys(named))})".removesuffix(" ()")
    elif error:
        text = str(error)
    elif response.text.lstrip().startswith("<"):
        text = "a web page, not JSON"
    else:
        text = response.text.strip() or "an empty body"
    # It will be printed, and a terminal acts on control characters.
    return " ".join("".join(c if c.isprintable() else " " for c in text[:2000]).split())


def _wait(headers: httpx2.Headers, status: int) -> float | None:
    """The pause in seconds that the service asks for."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    for limit in ("requests", "tokens") if status == 429 else ():
        reset = _RESET.fullmatch(headers.get(f"x-ratelimit-reset-{limit}", "?"))
        if reset and headers.get(f"x-ratelimit-remaining-{limit}") == "0":
            with suppress(ValueError):
                minutes, seconds, milliseconds = (float(part or 0) for part in reset.groups())
                # This is when the whole allowance is back. Some of it returns sooner.
                return min(5.0, 60 * minutes + seconds + milliseconds / 1e3)
    return None
