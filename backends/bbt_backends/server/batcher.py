"""Joins the passes that wait for a model, whoever sent them."""

import asyncio
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from bbt.arrays import Floats
from bbt.prompts.soft import Population
from bbt_backends.hf.backend import LocalBackend
from bbt_backends.hf.encode import Pass

# Of the engine's batches in one joined run. More would only keep its first caller waiting.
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
            kind = soft.base.placement, soft.base.offsets.tobytes()
        tokens = new_tokens or sum(one.length for one in passes)
        self._waiting.append(job := _Job(passes, soft, relative, (kind, relative), tokens))
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await job.result

    async def _drain(self) -> None:
        while self._waiting:
            jobs = self._take()
            passes = [one for job in jobs for one in job.passes]
            running = asyncio.get_running_loop().run_in_executor(
                self.thread, self._backend.run, passes, jobs[0].soft, jobs[0].relative
            )
            await asyncio.wait([running])
            _hand_out(jobs, running)
            await asyncio.sleep(_GATHER_SECONDS)

    def _take(self) -> list[_Job]:
        jobs, room = self._waiting[:1], _MOST_BATCHES * self._backend.engine.batch_tokens
        room -= jobs[0].tokens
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
