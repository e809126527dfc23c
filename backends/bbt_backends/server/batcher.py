"""Joins the passes that wait for a model, whoever sent them."""

import asyncio
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.soft import Population
from bbt.storage import digest
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.encode import Pass

# Of the engine's batches in one joined run. More would only keep other callers waiting.
_MOST_BATCHES = 8
# Lets the writers whose last token has just come ask for the next, and so stay in one batch.
_GATHER_SECONDS = 0.001


@dataclass(eq=False)
class _Job:
    passes: Sequence[Pass]
    soft: Population | None
    relative: bool
    kind: Hashable  # jobs of one kind can run together
    tokens: int
    result: asyncio.Future[Floats] = field(default_factory=asyncio.Future)


class Batcher:
    """The oldest job goes first, with the later ones of its kind."""

    def __init__(self, backend: LocalBackend) -> None:
        self._backend = backend
        self._waiting: list[_Job] = []
        self._draining: asyncio.Task[None] | None = None
        # One thread for good, since torch keeps a pool of workers for each thread that calls it.
        self.thread = ThreadPoolExecutor(1, "bbt-model")

    async def run(
        self,
        passes: Sequence[Pass],
        soft: Population | None = None,
        *,
        relative: bool = False,
        new_tokens: int | None = None,
    ) -> Floats:
        """As `Engine.run`. `new_tokens` is the work, if the cache holds the rest."""
        kind: Hashable = soft
        if soft and soft.points is None:
            kind = soft.base.placement, digest(soft.base.offsets.tobytes())
        results = []
        # A slice at a time, so that other clients get their turns in between.
        for part, tokens in self._slices(passes, len(soft) if soft else 1):
            job = _Job(part, soft, relative, (kind, relative), new_tokens or tokens)
            self._waiting.append(job)
            if not self._draining or self._draining.done():
                self._draining = asyncio.create_task(self._drain())
            results.append(await job.result)
        return np.hstack(results)

    @property
    def _room(self) -> int:
        return _MOST_BATCHES * self._backend.engine.batch_tokens

    def _slices(self, passes: Sequence[Pass], members: int) -> Iterator[tuple[Sequence[Pass], int]]:
        start = tokens = 0
        for i, one in enumerate(passes):
            if tokens and tokens + members * one.length > self._room:
                yield passes[start:i], tokens
                start, tokens = i, 0
            tokens += members * one.length
        yield passes[start:], tokens

    async def _drain(self) -> None:
        while jobs := self._take():
            passes = [one for job in jobs for one in job.passes]
            running = asyncio.get_running_loop().run_in_executor(
                self.thread, self._backend.run, passes, jobs[0].soft, jobs[0].relative
            )
            await asyncio.wait([running])
            if running.exception() and len(jobs) > 1:
                # One of them may be at fault, so each gets a run of its own.
                self._waiting[:0] = [replace(job, kind=job) for job in jobs]
            else:
                _hand_out(jobs, running)
            await asyncio.sleep(_GATHER_SECONDS)

    def _take(self) -> list[_Job]:
        self._waiting = [job for job in self._waiting if not job.result.cancelled()]
        jobs = self._waiting[:1]
        room = self._room - sum(job.tokens for job in jobs)
        for job in self._waiting[1:]:
            if job.kind == jobs[0].kind and job.tokens <= room:
                jobs.append(job)
                room -= job.tokens
        self._waiting = [job for job in self._waiting if job not in jobs]
        return jobs


def _hand_out(jobs: list[_Job], done: asyncio.Future[Floats]) -> None:
    ends = np.cumsum([0, *(sum(one.columns for one in job.passes) for job in jobs)])
    for job, start, end in zip(jobs, ends, ends[1:], strict=False):
        if job.result.cancelled():
            continue
        if error := done.exception():
            job.result.set_exception(error)
        else:
            job.result.set_result(done.result()[:, start:end])
