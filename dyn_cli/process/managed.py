"""Running a command under the reaper, so that none of its descendants can outlive it."""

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

_REAPER_SCRIPT = str(Path(__file__).with_name("reaper.py"))
_INTERMEDIATE_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
_MAX_LINE_BYTES = 2**16
_CONTROL_CHARACTERS = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ManagedProcess:
    """A command whose whole process tree ends when it exits, is killed, or this process dies.

    The command's real parent is `reaper.py`, which this class controls through the lifeline pipe.
    """

    def __init__(self, reaper: asyncio.subprocess.Process, lifeline: int, output: int) -> None:
        self._reaper = reaper
        self.reaper_pid = reaper.pid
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
        cleanup_paths: Sequence[Path] = (),
        attached: bool = False,
        as_grandchild: bool = False,
    ) -> Self:
        """Start `command`, passing it the descriptors in `fds` and pinning it to `cores`.

        The reaper deletes `cleanup_paths` if this process dies without killing the command. An
        `attached` command shares this process's terminal and standard streams, so its output
        cannot be read. With `as_grandchild`, the reaper survives a kill of this process's children.
        """
        # With asyncio's own pipes, waiting for the exit would also wait for the output to close.
        lifeline_end, lifeline = os.pipe()
        output, output_end = os.pipe()
        spec = {"fds": list(fds), "cores": list(cores), "cleanup": list(map(str, cleanup_paths))}
        try:
            reaper = await asyncio.create_subprocess_exec(
                *(_INTERMEDIATE_SHELL if as_grandchild else ()),
                *(sys.executable, "-I", "-S", _REAPER_SCRIPT, str(lifeline_end), json.dumps(spec)),
                *command,
                stdin=None if attached else subprocess.DEVNULL,
                stdout=None if attached else output_end,
                stderr=None if attached else output_end,
                env=env,
                pass_fds=[lifeline_end, *fds],
                start_new_session=not attached,  # so that Ctrl-C reaches only the launcher
            )
        except BaseException:
            os.close(lifeline)
            os.close(output)
            raise
        finally:
            os.close(lifeline_end)
            os.close(output_end)
        return cls(reaper, lifeline, output)

    async def read_lines(self) -> AsyncIterator[str]:
        """Yield the lines of stdout and stderr.

        The caller must iterate over this exactly once. Otherwise the command blocks on a full pipe.
        """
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
                    yield _decode_line(line)
            if rest.strip():
                yield _decode_line(rest)
        finally:
            transport.close()

    def terminate(self) -> None:
        """Send SIGTERM to the command and all of its descendants."""
        if self._lifeline is not None:
            with suppress(BrokenPipeError):
                os.write(self._lifeline, b"t")

    def kill(self) -> None:
        """Send SIGKILL to the command and all of its descendants."""
        if self._lifeline is not None:
            with suppress(BrokenPipeError):
                os.write(self._lifeline, b"k")
            os.close(self._lifeline)
            self._lifeline = None
            if self._reaper.returncode is None:
                with suppress(ProcessLookupError):  # the reaper may have been stopped as well
                    os.kill(self.reaper_pid, signal.SIGCONT)

    async def wait(self) -> int:
        """Wait until no descendant is left, and return the exit status, or -N after signal N."""
        status = await self._reaper.wait()
        if status < 0 and self._lifeline is not None:
            # Someone killed the reaper itself. Its process group is all that can still be found.
            with suppress(ProcessLookupError):
                os.killpg(self._reaper.pid, signal.SIGKILL)
        self.kill()
        return 128 - status if status - 128 in signal.valid_signals() else status


def _decode_line(line: bytes) -> str:
    return remove_control_characters(line.decode(errors="replace"))


def remove_control_characters(text: str) -> str:
    """Remove escape sequences. Logs can quote client input, which must not control a terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def describe_exit_status(status: int) -> str:
    """Return a phrase for a status from `wait`, such as "was killed by SIGKILL"."""
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"was killed by signal {-status}"
