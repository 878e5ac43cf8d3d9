"""Starts and stops the `dyn serve` under test. A reaper kills it if `dyn verify` dies."""

import asyncio
import json
import os
import signal
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from dyn_cli.commands.verify.results import ConformanceResult
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.tasks import task_group, wait_first
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.launcher.deployment import UNCLEAN_EXIT
from dyn_cli.launcher.supervisor import PARKED
from dyn_cli.process.managed import ManagedProcess, describe_exit_status

_POLL_INTERVAL_S = 0.05
_EXIT_TIMEOUT_S = 120
_LOG_TAIL_LINES = 200
# These begin the server's log lines and errors, but not the usage example that it prints.
_LOG_LINE_PREFIXES = ("[", "dyn: ", "  | ")


class ServerUnderTest:
    """The `dyn serve` process against which the checks run."""

    def __init__(self, process: ManagedProcess, ready_file: Path) -> None:
        self._process = process
        self._ready_file = ready_file
        self._pid: int | None = None  # known once the server is ready
        self._output_ended = asyncio.Event()
        self.log_tail: deque[str] = deque(maxlen=_LOG_TAIL_LINES)
        """The last lines that the server wrote after it became ready."""

    async def read_output(self) -> None:
        """Show the server's startup log as it is written, and keep later lines in `log_tail`."""
        async for line in self._process.read_lines():
            if self._pid is not None:
                self.log_tail.append(line)
            elif line.startswith(_LOG_LINE_PREFIXES):
                write_line(sys.stderr, line)
        self._output_ended.set()

    async def wait_until_ready(self) -> str:
        """Return the server's URL once it is ready. The server enforces its own startup timeout."""

        async def raise_on_exit() -> None:
            status = await self._process.wait()
            await self._output_ended.wait()
            error_type = ConfigError if status == ConfigError.exit_status else LaunchError
            raise error_type("The server under test did not start. Its log above says why.")

        await wait_first(raise_on_exit(), _wait_for_file(self._ready_file))
        ready = json.loads(self._ready_file.read_bytes())
        self._pid = ready["pid"]
        return str(ready["url"])

    async def stop(self) -> ConformanceResult:
        """Stop the server with SIGTERM, and return the result of the `clean_exit` check."""
        assert self._pid is not None
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)
        try:
            status = await asyncio.wait_for(self._process.wait(), _EXIT_TIMEOUT_S)
        except TimeoutError:
            detail = f"the server was still running {_EXIT_TIMEOUT_S} s after SIGTERM"
            return ConformanceResult("clean_exit", "FAIL", detail)
        await self._output_ended.wait()
        problems = [line for line in self.log_tail if UNCLEAN_EXIT in line or PARKED in line]
        if problems:
            return ConformanceResult("clean_exit", "FAIL", problems[0])
        if status:
            return ConformanceResult(
                "clean_exit", "FAIL", f"the server {describe_exit_status(status)}"
            )
        return ConformanceResult("clean_exit", "pass")


@asynccontextmanager
async def start_server(
    args: Sequence[str], environ: Mapping[str, str]
) -> AsyncIterator[ServerUnderTest]:
    """Run `dyn serve ARGS` on a free loopback port, and kill it when the block ends."""
    with tempfile.TemporaryDirectory(prefix="dyn-") as directory:
        ready_file = Path(directory, "ready.json")
        # As environment variables, these override a config file that is also used in production.
        overrides = {
            "DYN_HTTP_HOST": "127.0.0.1",
            "DYN_HTTP_PORT": "0",
            "DYN_UDS": "",
            "DYN_READY_FILE": str(ready_file),
            "DYN_MAX_RESTARTS": "0",  # a restart would hide a crash
            "DYN_DETACH": "false",
            "DYN_LOG_FORMAT": "text",
            "DYN_STATE_DIR": directory,
        }
        command = [sys.executable, "-P", "-m", "dyn_cli", "serve", *args]
        process = await ManagedProcess.spawn(
            command, env={**environ, **overrides}, cleanup_paths=[Path(directory)]
        )
        server = ServerUnderTest(process, ready_file)
        async with task_group() as tasks:
            tasks.create_task(server.read_output())
            try:
                yield server
            finally:
                process.kill()
                await process.wait()


async def _wait_for_file(path: Path) -> None:
    while not path.exists():  # noqa: ASYNC110, ASYNC240 (a local file, with no event to wait on)
        await asyncio.sleep(_POLL_INTERVAL_S)
