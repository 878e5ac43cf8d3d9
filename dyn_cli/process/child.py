"""One child: its process, its control socket and its output."""

import asyncio
import re
import socket
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from dyn_cli.core.errors import ConfigError, DynError, LaunchError, LinkError
from dyn_cli.core.tasks import wait_all, wait_first
from dyn_cli.ipc.channel import MessageChannel
from dyn_cli.ipc.control import (
    ChildReport,
    Drain,
    Ping,
    Pong,
    ProcessFailed,
    ProcessStarted,
    StartupPhase,
)
from dyn_cli.process.managed import ManagedProcess, describe_exit
from dyn_cli.process.stats import read_process_stats

Expected = TypeVar("Expected")

_TAIL_LINES = 20
_LAST_WORDS_S = 1
_CHECKS = 10
_BUSY_PATIENCE = 6
_EXCEPTION = re.compile(r"\b\w+(Error|Exception): .+")
# Engines end with "see root cause above", and stack frames would push that cause out of the tail.
_STACK_FRAME = re.compile(r'(^|\] )(  File "|    )')


@dataclass(frozen=True, slots=True, kw_only=True)
class ChildSpec:
    name: str
    python: str
    module: str
    job: object
    env: Mapping[str, str]
    leftovers: Sequence[Path] = ()
    fds: Sequence[int] = ()
    cores: Sequence[int] = ()
    indirect: bool = False


class ChildProcess:
    def __init__(
        self, name: str, process: ManagedProcess, control: MessageChannel[ChildReport, object]
    ) -> None:
        self.name = name
        self.status: int | None = None
        """Set once the child and all of its descendants are gone."""
        self.pid: int | None = None
        self.send = control.send
        self._has_answered = False
        self._process = process
        self._control = control
        self._reports: asyncio.Queue[ChildReport | None] = asyncio.Queue()
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._failure: DynError | None = None
        self._verdict: str | None = None
        self._gone = asyncio.Event()

    @classmethod
    async def spawn(cls, spec: ChildSpec) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await ManagedProcess.spawn(
                # -P: a folder named like an engine in the working directory must not shadow it.
                [spec.python, "-P", "-u", "-m", spec.module, str(theirs.fileno())],
                env=spec.env,
                fds=[theirs.fileno(), *spec.fds],
                cores=spec.cores,
                leftovers=spec.leftovers,
                indirect=spec.indirect,
            )
        child = cls(
            spec.name,
            process,
            MessageChannel(*await asyncio.open_unix_connection(sock=ours), ChildReport),
        )
        child.send(spec.job)
        return child

    async def monitor(
        self, on_line: Callable[[str], None], on_phase: Callable[[StartupPhase], None]
    ) -> None:
        """Runs for the child's whole life. Its exit is watched apart from its output."""

        async def exited() -> None:
            self.status = await self._process.wait()
            await asyncio.sleep(_LAST_WORDS_S)

        try:
            await wait_first(
                wait_all(self._read_output(on_line), self._read_reports(on_phase)), exited()
            )
            self.status = await self._process.wait()
        finally:
            self._process.kill()
            self._gone.set()
            self._reports.put_nowait(None)
            await self._control.close()

    async def expect(self, kind: type[Expected]) -> Expected:
        """The next report of that kind. Raises if the child ends first."""
        while (report := await self._reports.get()) is not None:
            if isinstance(report, kind):
                return report
        self._reports.put_nowait(None)
        raise self.error(" while starting")

    async def gone(self) -> None:
        await self._gone.wait()

    async def kill_when_frozen(self, timeout_s: float) -> None:
        """For a child that follows commands. One that is busy gets several times as long."""
        silence, vitals = 0, read_process_stats(self.pid)
        # Counts checks and not seconds, so that a pause of this process condemns no child.
        while silence < _CHECKS * _BUSY_PATIENCE:
            if not silence:
                self._has_answered = False
                self.send(Ping())
            await asyncio.sleep(timeout_s / _CHECKS)
            earlier, vitals = vitals, read_process_stats(self.pid)
            weight = 1 if vitals.is_busy_since(earlier) else _BUSY_PATIENCE
            silence = 0 if self._has_answered else silence + weight
        await self.kill_with_reason(f"froze for over {timeout_s:g} s, which is --dyn-stall-timeout")

    async def kill_with_reason(self, verdict: str) -> None:
        """Returns once it is gone. `verdict` follows its name, as the cause."""
        self._verdict = verdict
        self.kill()
        await self.gone()

    def kill(self) -> None:
        self._process.kill()

    def cause(self, when: str = "") -> str:
        """Why the child is gone, in one line."""
        if self._failure:
            return f"{self.name} failed{when}: {self._root_cause().rstrip('.')}."
        if self._verdict:
            return f"{self.name} {self._verdict}."
        hints = {-9: ", perhaps for lack of memory", 0: ", as it does after a SIGTERM"}
        hint = hints.get(self.status or 0, "")
        return f"{self.name} {describe_exit(self.status or 0)}{when}{hint}."

    def error(self, when: str = "") -> DynError:
        if isinstance(self._failure, ConfigError):
            return self._failure
        return LaunchError(self.cause(when) + self.last_lines())

    def last_lines(self) -> str:
        lines = "".join(f"\n  | {line}" for line in self._tail)
        return f" Its last lines:{lines}" if lines else ""

    def _root_cause(self) -> str:
        """An engine's subprocess logs the real error, and its parent only points to it."""
        reported = str(self._failure)
        if "root cause" in reported:
            logged = filter(None, map(_EXCEPTION.search, reversed(self._tail)))
            return next((found[0] for found in logged if "root cause" not in found[0]), reported)
        return reported

    async def _read_output(self, on_line: Callable[[str], None]) -> None:
        async for line in self._process.lines():
            if not _STACK_FRAME.search(line):
                self._tail.append(line)
            on_line(line)

    async def _read_reports(self, on_phase: Callable[[StartupPhase], None]) -> None:
        with suppress(LinkError):
            while True:
                match await self._control.receive():
                    case StartupPhase() as phase:
                        on_phase(phase)
                    case ProcessStarted(pid):
                        self.pid = pid
                    case Pong():
                        self._has_answered = True
                    case ProcessFailed(failure):
                        self._failure = failure.error()
                        self._process.kill()  # a broken engine can hang on its way out
                    case report:
                        self._reports.put_nowait(report)


async def ask_to_exit(children: Sequence[ChildProcess], timeout_s: float) -> None:
    for child in children:
        child.send(Drain())
    with suppress(TimeoutError):
        await asyncio.wait_for(wait_all(*(child.gone() for child in children)), timeout_s)
