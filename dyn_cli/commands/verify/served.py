"""The `dyn serve` under test. It runs under a keeper, so that it never outlives this command."""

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

from dyn_cli.commands.verify.verdict import Verdict
from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.tasks import task_group, wait_first
from dyn_cli.launcher.console.plain import write_line
from dyn_cli.launcher.deployment import UNCLEAN_EXIT
from dyn_cli.launcher.supervisor import PARKED
from dyn_cli.process.managed import ManagedProcess, describe_exit

_POLL_S = 0.05
_EXIT_S = 120
_TAIL_LINES = 200


class Served:
    def __init__(self, process: ManagedProcess, ready_file: Path) -> None:
        self._process = process
        self._ready_file = ready_file
        self._pid: int | None = None
        self._read_all = asyncio.Event()
        self.tail: deque[str] = deque(maxlen=_TAIL_LINES)
        """What it wrote once it was ready. Its start is shown as it happens."""

    async def read_output(self) -> None:
        async for line in self._process.lines():
            if self._pid is not None:
                self.tail.append(line)
            elif line.startswith(("[", "dyn: ", "  | ")):  # and not the greeting
                write_line(sys.stderr, line)
        self._read_all.set()

    async def url(self) -> str:
        """Waits until it is ready. It has a deadline of its own for that."""

        async def fail() -> None:
            status = await self._process.wait()
            await self._read_all.wait()
            raise (ConfigError if status == 2 else LaunchError)("The tree did not start.")

        await wait_first(fail(), _appears(self._ready_file))
        ready = json.loads(self._ready_file.read_bytes())
        self._pid = ready["pid"]
        return str(ready["url"])

    async def stop(self) -> Verdict:
        assert self._pid is not None
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)
        try:
            status = await asyncio.wait_for(self._process.wait(), _EXIT_S)
        except TimeoutError:
            return Verdict("clean_exit", "FAIL", f"dyn still ran {_EXIT_S} s after SIGTERM")
        await self._read_all.wait()
        hung = next((line for line in self.tail if UNCLEAN_EXIT in line or PARKED in line), None)
        if status or hung:
            return Verdict("clean_exit", "FAIL", hung or f"dyn {describe_exit(status)}")
        return Verdict("clean_exit", "pass")


@asynccontextmanager
async def served(args: Sequence[str], environ: Mapping[str, str]) -> AsyncIterator[Served]:
    with tempfile.TemporaryDirectory(prefix="dyn-") as folder:
        ready_file = Path(folder, "ready.json")
        # As variables, these beat a config file that is also used for real serving.
        own = {
            "DYN_HTTP_HOST": "127.0.0.1",
            "DYN_HTTP_PORT": "0",
            "DYN_UDS": "",
            "DYN_READY_FILE": str(ready_file),
            "DYN_MAX_RESTARTS": "0",  # healing would hide a death
            "DYN_DETACH": "false",
            "DYN_LOG_FORMAT": "text",
            "DYN_STATE_DIR": folder,
        }
        command = [sys.executable, "-P", "-m", "dyn_cli", "serve", *args]
        process = await ManagedProcess.spawn(
            command, env={**environ, **own}, leftovers=[Path(folder)]
        )
        async with task_group() as tasks:
            tasks.create_task((tree := Served(process, ready_file)).read_output())
            try:
                yield tree
            finally:
                process.kill()
                await process.wait()


async def _appears(path: Path) -> None:
    while not path.exists():  # noqa: ASYNC110, ASYNC240 (a local file, with nothing to wait on)
        await asyncio.sleep(_POLL_S)
