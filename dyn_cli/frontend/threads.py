"""Runs the work whose cost grows with a request's size, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

Args = TypeVarTuple("Args")
Result = TypeVar("Result")

_LOOP_ITERATIONS_PER_TOKEN = 3  # to read the link, to run its task, and to write to the client

HUGE_REQUEST_BYTES = 2**21
# Each busy thread takes turns with the event loop at the GIL, and needs several times its request's
# size in memory. So huge requests share one thread, which also keeps them from delaying the rest.
_HUGE_REQUEST_THREAD = ThreadPoolExecutor(1, "huge-requests")


async def run_by_size(num_bytes: int, function: Callable[[*Args], Result], *args: *Args) -> Result:
    """Call `function` on a thread. If the caller is cancelled before its turn, it never runs."""
    executor = _HUGE_REQUEST_THREAD if num_bytes > HUGE_REQUEST_BYTES else None
    return await asyncio.get_running_loop().run_in_executor(executor, function, *args)


async def let_streams_run() -> None:
    """Yield between two steps of a large request, until tokens that have arrived are written."""
    for _ in range(_LOOP_ITERATIONS_PER_TOKEN):
        await asyncio.sleep(0)
