"""A child process that runs one of dyn's modules, with its control socket and its output."""

import asyncio
import logging
import re
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from dyn_cli.core.errors import ConfigError, DynError, LaunchError, LinkError
from dyn_cli.core.tasks import TaskSet, run_in_thread, wait_all, wait_first
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import (
    ChildReport,
    Drain,
    LogMessage,
    Ping,
    Pong,
    ProcessFailed,
    ProcessStarted,
    StartupPhase,
)
from dyn_cli.process.managed import ManagedProcess, describe_exit_status, remove_control_characters
from dyn_cli.process.stats import has_stopped_process, read_process_stats

Expected = TypeVar("Expected")
_ControlChannel = MessageChannel[ChildReport, object]

_TAIL_LINES = 20
_FINAL_OUTPUT_WAIT_S = 1
_CHECKS_PER_TIMEOUT = 10
_BUSY_TIMEOUT_FACTOR = 6
_LOGGING_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_EXIT_HINTS = {-9: ", perhaps because it ran out of memory", 0: ", as it does after a SIGTERM"}
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): .+")
# Engines end with "see root cause above", and stack frames would push that cause out of the tail.
_STACK_FRAME = re.compile(r'(^|\] )(  File "|    )')


class ChildExited(LaunchError):
    """The error for a child that has ended. The message is `cause` and the child's last lines."""

    def __init__(self, cause: str, last_lines: str) -> None:
        super().__init__(cause + last_lines)
        self.cause = cause


def get_cause(error: Exception) -> str:
    """Return an error's message, without the last lines of a child that has exited."""
    return error.cause if isinstance(error, ChildExited) else str(error)


@dataclass(frozen=True, slots=True, kw_only=True)
class ChildSpec:
    """The module that a child runs, and its job. `ManagedProcess.spawn` explains the rest."""

    name: str
    python: str
    module: str
    job: object
    env: Mapping[str, str]
    cleanup_paths: Sequence[Path] = ()
    fds: Sequence[int] = ()
    cores: Sequence[int] = ()
    as_grandchild: bool = False


class ChildProcess:
    """The parent's handle on a child that calls `run_child`. `monitor` must run while it lives."""

    def __init__(
        self,
        name: str,
        process: ManagedProcess,
        incoming: _ControlChannel,
        outgoing: _ControlChannel,
    ) -> None:
        self.name = name
        self.status: int | None = None
        """The exit status, which is set once the child and all of its descendants are gone."""
        self.pid: int | None = None
        self.is_draining = False
        self.send = outgoing.send
        self._process = process
        self._incoming = incoming
        self._outgoing = outgoing
        self._has_pong = False
        self._reports: asyncio.Queue[ChildReport | None] = asyncio.Queue()
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._failure: DynError | None = None
        self._kill_reason: str | None = None
        self._started = asyncio.Event()
        self._exited = asyncio.Event()

    @classmethod
    async def spawn(cls, spec: ChildSpec) -> Self:
        """Start the child and send it its job."""
        parent_end, child_end = socket.socketpair()
        with parent_end, child_end:
            incoming, outgoing = await _open_channels(parent_end)
            try:
                process = await ManagedProcess.spawn(
                    # With -P, a `vllm` directory in the working directory cannot shadow the engine.
                    [spec.python, "-P", "-u", "-m", spec.module, str(child_end.fileno())],
                    env=spec.env,
                    fds=[child_end.fileno(), *spec.fds],
                    cores=spec.cores,
                    cleanup_paths=spec.cleanup_paths,
                    as_grandchild=spec.as_grandchild,
                )
            except BaseException:
                await wait_all(incoming.close(), outgoing.close())
                raise
        child = cls(spec.name, process, incoming, outgoing)
        child.send(spec.job)
        return child

    async def monitor(
        self,
        on_log: Callable[[LogMessage], None] = lambda _: None,
        on_phase: Callable[[StartupPhase], None] = lambda _: None,
    ) -> None:
        """Read the child's output and reports until it exits. Cancelling this kills the child.

        `on_log` receives both log records and raw output. Without it, the child stays quiet, but
        its last lines still appear in its error.
        """

        # Watch the exit separately: a process that escaped the reaper could hold the pipe open.
        async def wait_for_exit() -> None:
            self.status = await self._process.wait()
            await asyncio.sleep(_FINAL_OUTPUT_WAIT_S)

        try:
            reading = wait_all(self._read_output(on_log), self._read_reports(on_log, on_phase))
            await wait_first(reading, wait_for_exit())
            self.status = await self._process.wait()
        finally:
            self._process.kill()
            self._exited.set()
            self._reports.put_nowait(None)
            await wait_all(self._incoming.close(), self._outgoing.close())

    def relay_log(self, message: LogMessage) -> None:
        """Log a message of this child in the current process, at its own level.

        A child that has children of its own passes this method to `monitor`.
        """
        level = _LOGGING_LEVELS[message.resolve_level()]
        logging.getLogger(__name__).log(level, "%s: %s", self.name, message.text)

    async def expect(self, kind: type[Expected]) -> Expected:
        """Return the next report of type `kind`, skipping others. Raise if the child ends first."""
        while (report := await self._reports.get()) is not None:
            if isinstance(report, kind):
                return report
        self._reports.put_nowait(None)
        raise self.build_error(while_starting=True)

    async def expect_unless_stopped(self, kind: type[Expected], timeout_s: float) -> Expected:
        """Do as `expect` does, but kill a child that a signal has stopped for `timeout_s`.

        This is for a child that is starting, which may be slow and does not reply to pings.
        """
        async with TaskSet() as tasks:
            tasks.start(self._kill_when_stopped(timeout_s))
            return await self.expect(kind)

    async def wait(self) -> None:
        """Wait until the child and all of its descendants are gone."""
        await self._exited.wait()

    async def kill_when_frozen(self, timeout_s: float) -> None:
        """Ping the child, and kill it if it does not reply for `timeout_s`.

        A child that is using the CPU or the disk gets several times as long. Only a child that
        runs `ParentConnection.receive_commands` replies to pings.
        """
        await wait_first(self._started.wait(), self._kill_when_stopped(timeout_s))
        while self.status is None:
            self._has_pong = False
            self.send(Ping())
            if not await self._wait_for_pong(timeout_s):
                await self._kill_as_frozen(timeout_s)

    async def kill_with_reason(self, reason: str) -> None:
        """Kill the child and wait for it. `reason` is a phrase that follows the child's name."""
        self._kill_reason = reason
        self.kill()
        await self.wait()

    def drain(self) -> None:
        """Ask the child to finish its requests and exit."""
        self.is_draining = True
        self.send(Drain())

    def kill(self) -> None:
        """Kill the child and all of its descendants, without waiting for them."""
        self._process.kill()

    def describe_exit(self, *, while_starting: bool = False) -> str:
        """Return one sentence that says why the child ended."""
        when = " while starting" if while_starting else ""
        if self._failure:
            return f"{self.name} failed{when}: {self._find_root_cause().rstrip('.')}."
        if self._kill_reason:
            return f"{self.name} {self._kill_reason}."
        status = self.status or 0
        return f"{self.name} {describe_exit_status(status)}{when}{_EXIT_HINTS.get(status, '')}."

    def build_error(self, *, while_starting: bool = False) -> DynError:
        """Return the error to raise for a child that has ended."""
        if isinstance(self._failure, ConfigError):
            return self._failure
        cause = self.describe_exit(while_starting=while_starting)
        return ChildExited(cause, self.format_last_lines())

    def format_last_lines(self) -> str:
        """Return the child's last log lines, ready to be appended to an error message."""
        lines = "".join(f"\n  | {line}" for line in self._tail)
        return f" Its last lines:{lines}" if lines else ""

    async def _kill_when_stopped(self, timeout_s: float) -> None:
        num_checks = 0
        while num_checks < _CHECKS_PER_TIMEOUT:
            await asyncio.sleep(timeout_s / _CHECKS_PER_TIMEOUT)
            is_stopped = await run_in_thread(has_stopped_process, self._process.reaper_pid)
            num_checks = num_checks + 1 if is_stopped else 0
        await self._kill_as_frozen(timeout_s)

    async def _kill_as_frozen(self, timeout_s: float) -> None:
        await self.kill_with_reason(f"was frozen for over {timeout_s:g} s (--dyn-stall-timeout)")

    async def _wait_for_pong(self, timeout_s: float) -> bool:
        # Count missed checks, not elapsed time: if this process is suspended, healthy children
        # must not time out. A check at which the child is busy counts for less.
        missed, previous = 0, None
        while missed < _CHECKS_PER_TIMEOUT * _BUSY_TIMEOUT_FACTOR:
            await asyncio.sleep(timeout_s / _CHECKS_PER_TIMEOUT)
            if self._has_pong:
                return True
            stats = await run_in_thread(read_process_stats, self.pid)
            missed += 1 if stats.is_busy_since(previous or stats) else _BUSY_TIMEOUT_FACTOR
            previous = stats
        return False

    def _find_root_cause(self) -> str:
        """Return the reported error, or the logged one if the report only says "root cause".

        An engine's subprocess logs the real error, and the engine then merely points to it.
        """
        reported = str(self._failure)
        if "root cause" in reported:
            logged = filter(None, map(_EXCEPTION.search, reversed(self._tail)))
            return next((found[0] for found in logged if "root cause" not in found[0]), reported)
        return reported

    def _add_to_tail(self, message: LogMessage) -> None:
        lines = message.format().split("\n")
        self._tail.extend(line for line in lines if line and not _STACK_FRAME.search(line))

    async def _read_output(self, on_log: Callable[[LogMessage], None]) -> None:
        async for line in self._process.read_lines():
            message = LogMessage(line)
            self._add_to_tail(message)
            on_log(message)

    async def _read_reports(
        self, on_log: Callable[[LogMessage], None], on_phase: Callable[[StartupPhase], None]
    ) -> None:
        with suppress(LinkError):
            while True:
                match await self._incoming.receive():
                    case LogMessage(text, level, fields):
                        message = LogMessage(remove_control_characters(text), level, fields)
                        self._add_to_tail(message)
                        on_log(message)
                    case StartupPhase() as phase:
                        on_phase(phase)
                    case ProcessStarted(pid):
                        self.pid = pid
                        self._started.set()
                    case Pong():
                        self._has_pong = True
                    case ProcessFailed(failure):
                        self._failure = failure.to_error()
                        self._process.kill()  # a broken engine can hang on its way out
                    case report:
                        self._reports.put_nowait(report)


async def _open_channels(control: socket.socket) -> tuple[_ControlChannel, _ControlChannel]:
    """Return one channel that only reads from `control`, and one that only writes to it.

    asyncio closes a whole transport when a write fails. With a single transport, a ping to a child
    that has just crashed would discard the child's last, unread reports.
    """
    read_streams = await asyncio.open_unix_connection(sock=control.dup())
    unused_reader, writer = await asyncio.open_unix_connection(sock=control.dup())
    writer.transport.pause_reading()  # type: ignore[attr-defined]  # it is a full transport
    return (
        MessageChannel(*read_streams, ChildReport),
        MessageChannel(unused_reader, writer, ChildReport),
    )


async def drain_children(children: Sequence[ChildProcess], timeout_s: float) -> None:
    """Ask the children to finish their requests and exit, and wait up to `timeout_s` for that."""
    for child in children:
        child.drain()
    with suppress(TimeoutError):
        await asyncio.wait_for(wait_all(*(child.wait() for child in children)), timeout_s)
