"""One copy of the model, which answers many requests at once."""

import asyncio
from collections.abc import Coroutine, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from cachetools import LRUCache

from bbt.errors import InputError
from bbt.prompts.listing import Replies
from bbt.prompts.soft import Subspace
from bbt.service.protocol import GenerateRequest, Generation, ScoreRequest, Sizes
from bbt_backends.hf.backend import LocalBackend, is_relative
from bbt_backends.hf.encode import CHARACTERS_A_TOKEN
from bbt_backends.hf.packed import CausalEngine
from bbt_backends.hf.prefixes import PrefixCache
from bbt_backends.server.batcher import Batcher
from bbt_backends.server.jobs import Completion, Written
from bbt_backends.server.settings import MIB, Settings
from bbt_backends.server.wire import LARGEST_SUBSPACE, LONGEST_TEXT, Info, TooLarge
from bbt_backends.server.writer import Writer

# Of a request's prompts, for each token that it may hold. More is refused before it is tokenized.
_CHARACTERS_A_TOKEN = 8
# Tokens with their log-probabilities in a reply of JSON.
_MOST_LISTED = 1 << 18


class Replica:
    def __init__(self, settings: Settings, backend: LocalBackend | None = None) -> None:
        backend = backend or LocalBackend.load(
            settings.model, device=settings.device, dtype=settings.dtype
        )
        self._settings, self._backend, self._batcher = settings, backend, Batcher(backend)
        backend.facts = backend.facts.model_copy(update={"name": settings.public_name})
        self._cache = None
        if isinstance(engine := backend.engine, CausalEngine) and settings.cache_mib:
            size = settings.cache_mib * MIB
            self._cache = PrefixCache.of_size(engine.model.config, backend.dtype, size)
            engine.prefixes = self._cache
        self._writer = Writer(backend, self._batcher, self._cache)
        # A search names the same subspaces in every generation, and drawing one takes a second.
        self._subspaces = LRUCache[Subspace, Subspace](2 * LARGEST_SUBSPACE, lambda one: one.size)

    async def describe(self) -> Info:
        settings, context = self._settings, self._backend.encoder.limit
        return Info(
            facts=self._backend.facts,
            context=context,
            longest_field=min(LONGEST_TEXT, context * CHARACTERS_A_TOKEN),
            max_body=settings.max_body_mib * MIB,
            max_characters=settings.max_request_tokens * _CHARACTERS_A_TOKEN,
            max_rows=settings.max_rows,
            max_tokens=settings.max_request_tokens,
        )

    async def tokenize(self, text: str) -> tuple[int, ...]:
        return await asyncio.to_thread(self._backend.tokenize, text)

    async def measure(self, request: ScoreRequest | GenerateRequest) -> Sizes:
        return await asyncio.to_thread(self._backend.measure, request)

    async def score(self, request: ScoreRequest) -> Replies:
        soft, queries = request.soft, await asyncio.to_thread(self._backend.prepare, request)
        if soft and soft.subspace:
            soft = replace(soft, subspace=self._subspaces.setdefault(soft.subspace, soft.subspace))
        passes = [one for query in queries for one in query.passes]
        reads = await self._batcher.run(passes, soft, relative=is_relative(request, queries))
        if np.isnan(reads).any() or np.isposinf(reads).any():
            raise InputError(
                "The model gave NaN for this request. Its soft vectors may be too large."
            )
        return await asyncio.to_thread(self._backend.finish, request, queries, reads)

    async def generate(self, request: GenerateRequest) -> list[Generation]:
        if request.soft or not self._cache:
            # Without the cache, each step through the batcher would read the whole text again.
            running = self._batcher.thread.submit(self._backend.generate, request)
            return await asyncio.wrap_future(running)
        job = Completion("", max_tokens=request.max_tokens, temperature=request.temperature)
        job = replace(job, stop_after_text=request.stops)
        opened = await asyncio.to_thread(self._backend.openers, request)
        writers = (
            self._writer.write(one, replace(job, seed=request.seed_of(i)))
            for i, (one, _) in enumerate(opened)
        )
        return [
            Generation(w.text.decode(errors="replace"), w.input_tokens, w.output_tokens, w.ended)
            for w in await _together(writers)
        ]

    async def complete(self, jobs: list[Completion]) -> list[Written]:
        starts, tokens, listed = [], 0, 0
        for job in jobs:
            starts.append(one := await asyncio.to_thread(self._writer.start, job))
            tokens += one.length + job.max_tokens
            listed += (job.echo * one.length + job.max_tokens) * (1 + max(job.top, len(job.chosen)))
            if tokens > self._settings.max_request_tokens or listed > _MOST_LISTED:
                raise TooLarge(
                    f"A request may hold {self._settings.max_request_tokens:,} tokens, and its "
                    f"reply may list {_MOST_LISTED:,}."
                )
        return await _together(map(self._writer.write, starts, jobs))


async def _together(writers: Iterable[Coroutine[Any, Any, Written]]) -> list[Written]:
    """When one fails, the others stop."""
    tasks = [*map(asyncio.create_task, writers)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
