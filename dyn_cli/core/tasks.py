"""Ways to wait for several things, which leave no task behind and raise errors unwrapped."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

T = TypeVar("T")


async def wait_first(*waits: Awaitable[Any]) -> None:
    """Waits for the first to end, and cancels the rest."""
    async with _running(waits) as tasks:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task in done:
                task.result()


async def wait_all(*waits: Awaitable[T]) -> list[T]:
    """Waits for all. The first error cancels the rest."""
    async with _running(waits) as tasks:
        return await asyncio.gather(*tasks)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A `TaskGroup` that raises its first error as it is, so that callers can branch on type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


class TaskSet:
    """Owns tasks that outlive the call that started them. Leaving its block cancels them."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        async with _running(list(self._tasks)):
            pass


@asynccontextmanager
async def _running(waits: Iterable[Awaitable[T]]) -> AsyncIterator[list[asyncio.Future[T]]]:
    tasks: list[asyncio.Future[T]] = [asyncio.ensure_future(wait) for wait in waits]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
