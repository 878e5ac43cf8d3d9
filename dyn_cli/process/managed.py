"""A command running under a keeper."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

_KEEPER = str(Path(__file__).with_name("reaper.py"))
_GO_BETWEEN = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
_MAX_LINE_BYTES = 2**16
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ManagedProcess:
    def __init__(self, keeper: asyncio.subprocess.Process, lifeline: int, output: int) -> None:
        self._keeper = keeper
        self._lifeline: int | None = lifeline
        self._output = output

    @classmethod
    async def spawn(
        cls,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        fds: Sequence[int] = (),
        cores: Sequence[int] = (),
        leftovers: Sequence[Path] = (),
        attached: bool = False,
        indirect: bool = False,
    ) -> Self:
        """`leftovers` are deleted if this process dies without killing the command.

        An `attached` one shares this process's terminal and standard streams, and has no `lines`.
        The keeper of an `indirect` one is a grandchild, and survives a kill of this one's children.
        """
        # Our own pipes: with asyncio's, waiting for the exit also waits for the output to close.
        lifeline_end, lifeline = os.pipe()
        output, output_end = os.pipe()
        spec = {"fds": list(fds), "cores": list(cores), "leftovers": list(map(str, leftovers))}
        try:
            keeper = await asyncio.create_subprocess_exec(
                *(_GO_BETWEEN if indirect else ()),
                *(sys.executable, "-I", "-S", _KEEPER, str(lifeline_end), json.dumps(spec)),
                *command,
                stdin=None if attached else subprocess.DEVNULL,
                stdout=None if attached else output_end,
                stderr=None if attached else output_end,
                env=env,
                pass_fds=[lifeline_end, *fds],
                start_new_session=not attached,  # Ctrl-C reaches the launcher alone
            )
        except BaseException:
            os.close(lifeline)
            os.close(output)
            raise
        finally:
            os.close(lifeline_end)
            os.close(output_end)
        return cls(keeper, lifeline, output)

    async def lines(self) -> AsyncIterator[str]:
        """Standard output and error. Someone must read this once, or the command will block."""
        reader = asyncio.StreamReader()
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(self._output, "rb", 0)
        )
        try:
            rest = b""
            while chunk := await reader.read(_MAX_LINE_BYTES):
                # Progress bars redraw with a bare carriage return.
                *lines, rest = (rest + chunk).replace(b"\r", b"\n").split(b"\n")
                if len(rest) > _MAX_LINE_BYTES:
                    lines, rest = [*lines, rest], b""
                for line in filter(bytes.strip, lines):
                    yield _printable(line)
            if rest.strip():
                yield _printable(rest)
        finally:
            transport.close()

    def terminate(self) -> None:
        """Sends SIGTERM to the command and all of its descendants."""
        if self._lifeline is not None:
            with suppress(BrokenPipeError):
                os.write(self._lifeline, b"t")

    def kill(self) -> None:
        if self._lifeline is not None:
            with suppress(BrokenPipeError):
                os.write(self._lifeline, b"k")
            os.close(self._lifeline)
            self._lifeline = None

    async def wait(self) -> int:
        """Returns once no descendant is left. A negative status is the signal that ended it."""
        status = await self._keeper.wait()
        if status < 0 and self._lifeline is not None:
            # Someone killed the keeper itself. Its process group is all that can still be found.
            with suppress(ProcessLookupError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
        self.kill()
        return 128 - status if status - 128 in signal.valid_signals() else status


def _printable(line: bytes) -> str:
    """Engines' logs can quote users' text, which must not steer the terminal."""
    return _CONTROL.sub("", line.decode(errors="replace"))


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
