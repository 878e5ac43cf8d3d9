"""No task of a `TaskSet` can fail unseen."""

import asyncio

import pytest

from dyn_cli.core.tasks import TaskSet


async def fail():
    raise OSError("no room")


async def test_a_failure_interrupts_the_block_and_is_raised_from_it():
    async def run_block():
        async with TaskSet() as tasks:
            tasks.start(fail())
            await asyncio.Event().wait()

    with pytest.raises(OSError, match="no room"):
        await run_block()
    assert not asyncio.current_task().cancelling()


async def test_a_failure_can_be_logged_instead(caplog):
    async with TaskSet(logs_errors=True) as tasks:
        await asyncio.wait([tasks.start(fail())])
    assert "no room" in caplog.text
