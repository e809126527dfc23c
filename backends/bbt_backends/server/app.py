"""Puts the routes, the guard and the errors together."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from bbt.errors import BbtError, InputError
from bbt_backends.server import openai_routes, scoring
from bbt_backends.server.guard import Guard, Metrics, refusal
from bbt_backends.server.jobs import Model
from bbt_backends.server.settings import Settings
from bbt_backends.server.wire import Info, TooLarge, Unseen

_STATUSES = ((TooLarge, 413), (Unseen, 409), (InputError, 422), (BbtError, 503))


def build_app(model: Model, info: Info, settings: Settings) -> Guard:
    app, metrics = FastAPI(title="bbt", version=version("bbt"), redoc_url=None), Metrics()
    app.include_router(openai_routes.routes(model, info, settings, metrics))
    if settings.max_logprobs is None:
        app.include_router(scoring.routes(model, info, metrics))

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(BbtError)
    async def failed(_: Request, error: BbtError) -> Response:
        return refusal(
            next(code for kind, code in _STATUSES if isinstance(error, kind)), str(error)
        )

    @app.exception_handler(HTTPException)
    async def refused(_: Request, error: HTTPException) -> Response:
        response = refusal(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        # FastAPI's own reply would repeat the input, which may be huge or not fit for JSON.
        causes = (f"{'.'.join(map(str, e['loc'][1:]))}: {e['msg']}" for e in error.errors()[:3])
        return refusal(422, "; ".join(causes))

    return Guard(app, settings, metrics)
