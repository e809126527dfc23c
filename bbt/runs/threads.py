"""Runs blocking work for the async API, and stops it when its task is cancelled."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from bbt.service.throttle import CANCELLATION, Cancellation, Stopped

T = TypeVar("T")
# asyncio's own pool has a few threads for each core, and these mostly wait for a service.
_POOL = ThreadPoolExecutor(256, "bbt")


async def in_thread(work: Callable[[Callable[..., None]], T], *, wait: bool = False) -> T:
    """`work` gets a function to call after each step, which ends it once the task is cancelled.

    With `wait`, cancelling returns only when it has ended.
    """
    cancelled = Cancellation()

    def check(*_: object) -> None:
        if cancelled.is_set:
            raise Stopped

    (context := copy_context()).run(CANCELLATION.set, cancelled)
    running = _POOL.submit(context.run, work, check)
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        cancelled.set()
        if wait and not running.cancelled():
            await asyncio.to_thread(running.exception)
        raise
