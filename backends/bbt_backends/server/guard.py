"""What every request passes first: the key, the limits on size and queue, and the metrics."""

import asyncio
import hmac
import time
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bbt_backends.server.settings import MIB, Settings, is_loopback

# A load balancer and a browser cannot send a key, and these show nothing of the model.
_OPEN = ("/health", "/docs", "/openapi.json")
# A sender that stalls must not keep its place in the queue.
_BODY_SECONDS = 60
# A 503 is a request that ran out of memory or killed replicas, as it would again.
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"X-Should-Retry": "false"},
}


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("bbt_requests", "Requests", ["route", "status"], registry=own)
        self.seconds = Histogram("bbt_request_seconds", "Time to answer", ["route"], registry=own)
        self.queue = Gauge("bbt_queue", "Requests that wait or run", registry=own)
        self.queries = Counter("bbt_queries", "Rows answered, under each prompt", registry=own)
        self.tokens = Counter("bbt_tokens", "Tokens billed", ["kind"], registry=own)

    def count(self, queries: int, input_tokens: int, output_tokens: int) -> None:
        self.queries.inc(queries)
        self.tokens.labels("input").inc(input_tokens)
        self.tokens.labels("output").inc(output_tokens)


def refusal(status: int, message: str) -> JSONResponse:
    """In OpenAI's shape."""
    kind = "invalid_request_error" if status < 429 else "server_error"
    message = message.encode(errors="replace").decode()[:1000]
    return JSONResponse({"error": {"message": message, "type": kind}}, status, _HEADERS.get(status))


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._key, self._queue = settings.key(), 0
        metrics.queue.set_function(lambda: self._queue)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Only known routes become labels, or strangers could fill the registry.
                route = getattr(scope.get("route"), "path", "other")
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.seconds.labels(route).observe(time.monotonic() - started)
            await send(message)

        if refused := self._refusal(scope):
            return await refused(scope, receive, counted)
        if scope["method"] != "POST":
            return await self._app(scope, receive, counted)
        self._queue += 1
        try:
            return await self._with_body(scope, receive, counted)
        finally:
            self._queue -= 1

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers = Headers(scope=scope)
        if self._key and scope["path"] not in _OPEN:
            given = headers.get("authorization", "").encode("latin-1")
            if not hmac.compare_digest(given, f"Bearer {self._key}".encode()):
                return refusal(401, "This server needs its key, as `Authorization: Bearer KEY`.")
        # A web page can point its own name at loopback, and would then be taken for a local user.
        if not self._key and not _names_loopback(headers.get("host", "")):
            return refusal(421, "Without a key, this server answers only to a loopback address.")
        if int(headers.get("content-length", 0)) > self._settings.max_body_mib * MIB:
            return self._too_large()
        if scope["method"] == "POST" and self._queue >= self._settings.max_queue:
            return refusal(429, f"The queue is full, with {self._queue} requests.")
        return None

    async def _with_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while more and len(body) <= self._settings.max_body_mib * MIB:
                    message = await receive()
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
        except TimeoutError:
            return await refusal(408, "The request's body came too slowly.")(scope, receive, send)
        if len(body) > self._settings.max_body_mib * MIB:
            return await self._too_large()(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]
        del body

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        # Work for a client that has gone would only keep the others waiting.
        working = asyncio.ensure_future(self._app(scope, replay, send))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            working.cancel()
        return working.result() if working.done() else None

    def _too_large(self) -> JSONResponse:
        return refusal(413, f"A request's body may hold {self._settings.max_body_mib} MiB.")


def _names_loopback(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
