"""The server's process: its socket, its model, and a clean end."""

import asyncio
import logging
import signal
import socket
import threading
from contextlib import ExitStack

import uvicorn

from bbt.errors import InputError
from bbt_backends.server.app import build_app
from bbt_backends.server.jobs import Model
from bbt_backends.server.settings import Settings

log = logging.getLogger(__name__)

# Longer than clients keep an idle connection, or they would send on one that is being closed.
_KEEP_ALIVE_SECONDS = 75
_DRAIN_SECONDS = 600


def run(settings: Settings) -> None:
    settings.key()
    with ExitStack() as stack:
        # Taken before the model loads, so that a port in use is named at once.
        listener = stack.enter_context(_bound(settings))
        model: Model
        if settings.clustered:
            from bbt_backends.server.cluster import open_cluster

            model = stack.enter_context(open_cluster(settings))
        else:
            from bbt_backends.server.replica import Replica

            model = Replica(settings)
        # uvicorn drains, then raises the signal again, which would skip the cluster's shutdown.
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGTERM, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGTERM, usual)
        asyncio.run(_serve(model, settings, listener))


async def _serve(model: Model, settings: Settings, listener: socket.socket) -> None:
    info = await model.describe()
    config = uvicorn.Config(
        build_app(model, info, settings),
        log_level="warning",
        lifespan="off",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    listener.listen()
    url = f"http://{host}:{listener.getsockname()[1]}/v1"
    log.info("Serving %s (%s) at %s", info.facts.name, info.facts.engine, url)
    await uvicorn.Server(config).serve([listener])


def _bound(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns Nagle's delay off only for a socket that names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Change --host "
            "or --port."
        ) from error
    return listener
