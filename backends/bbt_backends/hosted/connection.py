"""One service's address and key, and one HTTP exchange with it."""

import os
import re
import time
import weakref
from functools import cached_property, lru_cache
from typing import Any

import httpx2

from bbt.errors import InputError
from bbt.service.remote import Transient

OPENAI_URL = "https://api.openai.com/v1"
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_CONNECT_SECONDS = 10.0
_ACCOUNT_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}


class Connection:
    """Redirects are not followed, so the key and the rows go to this origin alone."""

    def __init__(self, base_url: str | None, key_variable: str | None) -> None:
        if base_url is None:
            base_url = os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        self._url = _checked(base_url)
        self.endpoint, self.host = str(self._url).rstrip("/"), self._url.netloc.decode()
        self.key_variable = key_variable or DEFAULT_KEY_VARIABLE
        if not re.fullmatch(r"[A-Za-z_]\w*", self.key_variable, re.ASCII):
            raise InputError("--api-key-env takes the name of a variable, not the key itself.")

    def check(self) -> None:
        key, variable = self._key, self.key_variable
        if not key and (variable != DEFAULT_KEY_VARIABLE or self.endpoint == OPENAI_URL):
            # What was typed may be a key, which must not reach a log.
            name = variable if variable.isupper() else "that --api-key-env names"
            raise InputError(f"{self.host} needs a key, and the variable {name} is not set.")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{variable} holds characters that no key has. Set it again.")

    def post(self, route: str, body: dict[str, Any], seconds: float) -> httpx2.Response:
        """A route with a leading slash starts from the server's root. Raises `Transient`.

        An empty body makes it a GET.
        """
        timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        until, content = time.monotonic() + seconds, bytearray()
        try:
            with self._client.stream(
                "POST" if body else "GET",
                _route_url(self._url, route),
                json=body or None,
                timeout=timeout,
            ) as response:
                # A service that sends blank lines while it queues never trips a read timeout.
                for chunk in response.iter_bytes():
                    content += chunk
                    if time.monotonic() > until:
                        raise httpx2.ReadTimeout("")
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise Transient(f"Cannot reach {self.endpoint}: {error}.", "unreachable") from error
        except httpx2.TimeoutException as error:
            message = f"{self.host} did not answer within {seconds:.0f} s."
            raise Transient(message, "late", usage=None) from error
        except httpx2.RequestError as error:
            message = f"The connection to {self.host} broke ({type(error).__name__})."
            raise Transient(message, "broken", usage=None) from error
        headers = response.headers.copy()
        headers.pop("content-encoding", None)
        return httpx2.Response(response.status_code, headers=headers, content=bytes(content))

    def redacted(self, text: str) -> str:
        """Some services quote the key that they turn down."""
        return text.replace(self._key, "***") if self._key else text

    @cached_property
    def _key(self) -> str:
        return os.environ.get(self.key_variable, "").strip()

    @cached_property
    def _client(self) -> httpx2.Client:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        if self.endpoint == OPENAI_URL:
            headers |= {h: os.environ[v] for h, v in _ACCOUNT_HEADERS.items() if os.environ.get(v)}
        # The gateway limits the calls in flight.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)
        client = httpx2.Client(headers=headers, limits=limits)
        weakref.finalize(self, client.close)
        return client


@lru_cache(maxsize=64)
def _route_url(base: httpx2.URL, route: str) -> httpx2.URL:
    return base.copy_with(path=route if route[0] == "/" else f"{base.path.rstrip('/')}/{route}")


def versioned(base_url: str) -> str:
    """For servers whose routes are always under /v1, which may then be left out."""
    url = _checked(base_url)
    return str(url.copy_with(path=f"{url.path.rstrip('/').removesuffix('/v1')}/v1"))


def _checked(base_url: str) -> httpx2.URL:
    try:
        url = httpx2.URL(base_url.strip())
    except httpx2.InvalidURL as error:
        raise InputError(f"The base URL is not a URL: {error}.") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(
            "The base URL must start with http:// or https://, as in http://localhost:8080/v1."
        )
    if url.userinfo or url.fragment or set(url.params) - {"api-version"}:
        raise InputError(
            "The base URL is stored in the run folder, so it may hold no password, and no query "
            "but api-version. Put the key in a variable, and name that with --api-key-env."
        )
    # People often paste the URL of a whole route.
    path = re.sub(r"(/chat)?/completions$|/decisions$", "", url.path.rstrip("/"))
    return url.copy_with(path=path)
