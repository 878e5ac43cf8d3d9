import os
import signal
from contextlib import aclosing

import psutil
import pytest

from dyn_cli.process.managed import ManagedProcess, describe_exit_status
from tests.support.server import is_running

# This starts a daemon, which has its own session, ignores SIGTERM, and is orphaned at once.
DAEMON = """(setsid sh -c 'trap "" TERM; echo $$; exec sleep 600' &)"""


async def spawn(script):
    return await ManagedProcess.spawn(["sh", "-c", script], env=os.environ)


async def test_a_kill_reaches_a_daemon_of_a_frozen_command():
    process = await spawn(f"echo $$; {DAEMON}; exec sleep 600")
    async with aclosing(process.read_lines()) as lines:
        command, daemon = [psutil.Process(int(await anext(lines))) for _ in range(2)]
        command.suspend()
        process.kill()
        await process.wait()
    assert not is_running(command)
    assert not is_running(daemon)


async def test_a_daemon_is_killed_when_its_command_ends():
    process = await spawn(f"echo $$; {DAEMON}; exec sleep 600")
    async with aclosing(process.read_lines()) as lines:
        command, daemon = [psutil.Process(int(await anext(lines))) for _ in range(2)]
        command.send_signal(signal.SIGSEGV)
        assert describe_exit_status(await process.wait()) == "was killed by SIGSEGV"
    assert not is_running(daemon)


@pytest.mark.parametrize("status", [0, 3])
async def test_output_and_status_come_through(status):
    process = await spawn(rf"printf 'a\r\nb\rc\377\n' >&2; printf end; exit {status}")
    assert [line async for line in process.read_lines()] == ["a", "b", "c\ufffd", "end"]
    assert await process.wait() == status
