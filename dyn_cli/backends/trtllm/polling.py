"""Asks TensorRT-LLM for news off the event loop: even its `_async` getters block on a call."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


async def poll(fetch: Callable[[], T], deliver: Callable[[T], None], interval_s: float) -> None:
    """Runs `fetch` on a thread and `deliver` on the loop, until cancelled or either raises."""
    loop, stopped = asyncio.get_running_loop(), threading.Event()
    results: asyncio.Queue[T | Exception] = asyncio.Queue()

    def fetch_until_stopped() -> None:
        while not stopped.is_set():
            result: T | Exception
            try:
                result = fetch()
            except Exception as error:
                result = error
            with suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(results.put_nowait, result)
            stopped.wait(interval_s)

    # A daemon, since a call to a dead engine may never return, and the loop's pool would wait.
    threading.Thread(target=fetch_until_stopped, daemon=True).start()
    try:
        while not isinstance(result := await results.get(), Exception):
            deliver(result)
        raise result
    finally:
        stopped.set()
