"""Helpers for running several awaitables, which leave no task behind and raise errors unwrapped."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

T = TypeVar("T")


async def wait_first(*waits: Awaitable[Any]) -> None:
    """Wait until the first awaitable finishes or fails, and cancel the rest."""
    async with _run_as_tasks(waits) as tasks:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task in done:
                task.result()


async def wait_all(*waits: Awaitable[T]) -> list[T]:
    """Return the results of all awaitables. The first error cancels the rest."""
    async with _run_as_tasks(waits) as tasks:
        return await asyncio.gather(*tasks)


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open a `TaskGroup` that raises its first error itself, instead of an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
        raise first from first.__cause__


class TaskSet:
    """The owner of tasks that outlive their caller. Leaving its block cancels the tasks."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        async with _run_as_tasks(list(self._tasks)):
            pass


@asynccontextmanager
async def _run_as_tasks(waits: Iterable[Awaitable[T]]) -> AsyncIterator[list[asyncio.Future[T]]]:
    """Run the awaitables as tasks during the block, and then cancel and await them."""
    tasks: list[asyncio.Future[T]] = [asyncio.ensure_future(wait) for wait in waits]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
