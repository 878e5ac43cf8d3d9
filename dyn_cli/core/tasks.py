"""Helpers for running several awaitables, which leave no task behind and raise errors unwrapped."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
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
    """The owner of tasks that outlive their caller. Leaving its block cancels the tasks.

    No task can fail unseen. Its error interrupts the block and is raised from there, or with
    `logs_errors`, it is logged and the block goes on.
    """

    def __init__(self, *, logs_errors: bool = False) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._logs_errors = logs_errors
        self._block: asyncio.Task[Any] | None = None
        self._error: BaseException | None = None

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def __aenter__(self) -> Self:
        self._block = asyncio.current_task()
        return self

    async def __aexit__(self, *_: object) -> None:
        block, self._block = self._block, None
        async with _run_as_tasks(list(self._tasks)):
            pass
        if block and self._error:
            block.uncancel()
            raise self._error

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is None:
            return
        if self._block and not (self._logs_errors or self._error):
            self._error = error
            self._block.cancel()
        else:
            context = {"message": "A background task failed.", "exception": error}
            task.get_loop().call_exception_handler(context)


async def run_in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Do as `asyncio.to_thread` does, on a thread that cannot keep the process from exiting.

    This is for file I/O, which can hang for good on a network file system.
    """
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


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
