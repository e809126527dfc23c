"""Replicas on Ray Serve, behind the same routes."""

import asyncio
import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from bbt.errors import BbtError, InputError, ServiceError
from bbt.prompts.listing import Replies
from bbt.service.protocol import GenerateRequest, Generation, ScoreRequest, Sizes
from bbt_backends.server.jobs import Completion, Written
from bbt_backends.server.settings import Settings
from bbt_backends.server.wire import Info

_ROUTER = "ray.serve.experimental.round_robin_router.RoundRobinRouter"
# A request that kills its replica must not go on to kill them all, again and again.
_ATTEMPTS = 4


class Cluster:
    """A request's rows are dealt out alike whichever replicas live, so a death changes no score."""

    def __init__(self, handle: Any, replicas: int) -> None:
        self._handle, self._replicas = handle, replicas

    async def describe(self) -> Info:
        info: Info = await self._call("describe")
        engine = f"{info.facts.engine}, {self._replicas} on Ray"
        return info.model_copy(update={"facts": info.facts.model_copy(update={"engine": engine})})

    async def tokenize(self, text: str) -> tuple[int, ...]:
        return tuple(await self._call("tokenize", text))

    async def measure(self, request: ScoreRequest | GenerateRequest) -> Sizes:
        sizes: Sizes = await self._call("measure", request)
        return sizes

    async def score(self, request: ScoreRequest) -> Replies:
        if len(request.texts) < self._replicas:
            blocks = request.split(-(-request.members // self._replicas), len(request.texts))
            return Replies.joined(await asyncio.gather(*(self._call("score", *b) for b in blocks)))
        hands = _dealt([text.characters for text in request.texts], self._replicas)
        parts = (replace(request, texts=tuple(request.texts[i] for i in hand)) for hand in hands)
        replies = await asyncio.gather(*(self._call("score", part) for part in parts))
        members = np.arange(request.members)[:, None] * len(request.texts)
        return Replies.joined(replies)[
            np.argsort(np.hstack([(members + h).ravel() for h in hands]))
        ]

    async def generate(self, request: GenerateRequest) -> list[Generation]:
        return list(await self._call("generate", request))

    async def complete(self, jobs: list[Completion]) -> list[Written]:
        return list(await self._call("complete", jobs))

    async def _call(self, method: str, *arguments: Any) -> Any:
        from ray.exceptions import RayActorError, RayTaskError

        async def attempt() -> Any:
            return await getattr(self._handle, method).remote(*arguments)

        died = retry_if_exception_type(RayActorError)
        retrying = AsyncRetrying(
            retry=died, stop=stop_after_attempt(_ATTEMPTS), wait=wait_fixed(0.2), reraise=True
        )
        try:
            return await retrying(attempt)
        except RayActorError as error:
            raise ServiceError("The replicas that took this request have died.") from error
        except RayTaskError as error:
            # Ray's wrapper would show the client a traceback.
            if isinstance(error.cause, BbtError):
                raise error.cause from None
            raise


def _dealt(lengths: list[int], hands: int) -> list[list[int]]:
    """The longest rows first, back and forth, so that the hands come out even."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    for turn, row in enumerate(np.argsort(lengths, kind="stable")[::-1].tolist()):
        dealt[min(turn % (2 * hands), (-1 - turn) % (2 * hands))].append(row)
    return [hand for hand in dealt if hand]


@contextmanager
def open_cluster(settings: Settings) -> Iterator[Cluster]:
    # Ray reads these as it is imported.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if not settings.ray_address:
        # Whoever reaches Ray's own ports can run code. The first of these keeps them on loopback,
        # but for one that Serve opens everywhere for each replica, so all also need a token.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray
    from ray import serve

    from bbt_backends.server.replica import Replica

    try:
        ray.init(
            settings.ray_address or "local", logging_level=logging.WARNING, include_dashboard=False
        )
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at {settings.ray_address}: {error}") from error
    name = f"bbt-{secrets.token_hex(4)}"
    try:
        serve.start(proxy_location="Disabled")
        free = ray.available_resources() if settings.ray_address else ray.cluster_resources()
        replicas, each = _resources(settings, free)
        deployment = serve.deployment(
            num_replicas=replicas,
            ray_actor_options=each,
            max_ongoing_requests=settings.max_queue,
            max_constructor_retry_count=2,
            request_router_config={"request_router_class": _ROUTER},
            logging_config={"enable_access_log": False, "log_level": "WARNING"},
        )(Replica)
        if Path(settings.model).is_dir():
            settings = settings.model_copy(update={"model": str(Path(settings.model).resolve())})
        try:
            handle = serve.run(deployment.bind(settings), name=name, route_prefix=None)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"The replicas did not start: {cause}") from error
        yield Cluster(handle, replicas)
    finally:
        # A cluster that was there before may serve other things.
        if settings.ray_address:
            with suppress(serve.exceptions.RayServeException):
                serve.delete(name)
        ray.shutdown()


def _resources(settings: Settings, cluster: dict[str, float]) -> tuple[int, dict[str, int]]:
    """How many replicas, and what each gets: a GPU, or else its share of the cores."""
    gpus = 0 if settings.device == "cpu" else int(cluster.get("GPU", 0))
    kind, have = ("GPU", gpus) if gpus else ("core", int(cluster.get("CPU", 0)))
    replicas = settings.replicas or gpus or 1
    if replicas > have:
        raise InputError(
            f"Each of {replicas} replicas needs a {kind}, and the cluster has {have} free."
        )
    if gpus:
        return replicas, {"num_gpus": 1, "num_cpus": 0}
    # Ray sets a worker's threads by its cores, unless OMP_NUM_THREADS is set.
    nodes = sum(name.startswith("node:") and "__" not in name for name in cluster)
    return replicas, {"num_cpus": max(1, have // (nodes * -(-replicas // nodes)))}
