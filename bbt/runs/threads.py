"""Runs blocking work for the async API, and stops it when its task is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
# asyncio's own pool has a few threads for each core, and these mostly wait for a service.
_POOL = ThreadPoolExecutor(256, "bbt")


class _Cancelled(BaseException):
    pass


async def in_thread(work: Callable[[Callable[..., None]], T], *, wait: bool = False) -> T:
    """`work` gets a function to call after each step, which ends it once the task is cancelled.

    With `wait`, cancelling returns only when it has ended.
    """
    cancelled = threading.Event()

    def check(*_: object) -> None:
        if cancelled.is_set():
            raise _Cancelled

    running = _POOL.submit(work, check)
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        cancelled.set()
        if wait and not running.cancelled():
            await asyncio.to_thread(running.exception)
        raise
