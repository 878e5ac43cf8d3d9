"""A child process's side of the control socket, its logging, and the wrapper around its `main`."""

import asyncio
import logging
import os
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import UnionType
from typing import Any, NoReturn, TypeVar

from dyn_cli.core.errors import DynError, ErrorInfo, LaunchError
from dyn_cli.ipc.channel import MessageChannel, encode_frame, receive_blocking
from dyn_cli.ipc.control import (
    ChildReport,
    ControlCommand,
    LogLevel,
    LogMessage,
    Ping,
    Pong,
    ProcessFailed,
    ProcessStarted,
)

Job = TypeVar("Job")

_MAX_LOG_CHARACTERS = 2**20  # far below the frame size at which the parent stops reading

log = logging.getLogger("dyn_cli")


class ParentConnection:
    """The child's end of the control socket."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._lock = threading.RLock()
        self._unsent: deque[bytes] = deque()
        self._is_sending = False

    def report(self, report: ChildReport) -> None:
        """Send a report from any thread, with or without an event loop.

        The call returns once the kernel has the report, so a crash right afterwards cannot lose it.
        """
        frame = encode_frame(report)
        # A signal handler or a finalizer can log while its own thread is in the middle of a frame.
        # Such a call only queues its frame, and the interrupted call sends it next.
        with self._lock:
            self._unsent.append(frame)
            while self._unsent and not self._is_sending:
                self._is_sending = True
                try:
                    while self._unsent:
                        self._send_frame(self._unsent.popleft())
                finally:
                    self._is_sending = False

    def receive(self, kind: Any) -> Any:
        """Block until the parent's next message arrives. Not for use after `receive_commands`."""
        return receive_blocking(self._control, kind)

    async def receive_commands(self, on_command: Callable[[ControlCommand], None]) -> NoReturn:
        """Pass the launcher's commands to `on_command`, and reply to its liveness checks."""
        streams = await asyncio.open_unix_connection(sock=self._control.dup())
        channel: MessageChannel[ControlCommand, ChildReport] = MessageChannel(
            *streams, ControlCommand
        )
        try:
            while True:
                command = await channel.receive()
                if isinstance(command, Ping):
                    self.report(Pong())
                else:
                    on_command(command)
        finally:
            await channel.close()

    def _send_frame(self, frame: bytes) -> None:
        # `receive_commands` makes the socket non-blocking for every copy of its descriptor, so
        # `sendall` would give up halfway through a frame whenever the parent falls behind.
        rest = memoryview(frame)
        with suppress(OSError):  # the parent is gone, so the reaper is about to kill this process
            while rest:
                try:
                    rest = rest[self._control.send(rest) :]
                except BlockingIOError:
                    poller = select.poll()
                    poller.register(self._control, select.POLLOUT)
                    poller.poll()


class ChildLogHandler(logging.Handler):
    """A handler that sends log records to the parent, or to stderr if it has no control socket."""

    def __init__(self, parent: ParentConnection | None) -> None:
        super().__init__()
        self._parent = parent
        self._pid = os.getpid()

    def handle(self, record: logging.LogRecord) -> bool:
        # The handler's own lock is skipped: `report` has one, and two locks could be taken in
        # opposite orders when a signal handler logs.
        self.emit(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)[:_MAX_LOG_CHARACTERS]
            # Messages quote paths and client input, which need not be valid Unicode.
            text = text.encode(errors="backslashreplace").decode()
            message = LogMessage(
                text, _convert_level(record.levelno), getattr(record, "fields", {})
            )
            # A process that the engine has forked inherits this handler. Its frames would
            # interleave with those of the socket's owner.
            if self._parent and os.getpid() == self._pid:
                self._parent.report(message)
            else:
                sys.stderr.write(f"{message.format()}\n")
        except Exception:
            self.handleError(record)


def _convert_level(number: int) -> LogLevel:
    if number >= logging.ERROR:
        return "error"
    return "warning" if number >= logging.WARNING else "info"


def configure_logging(parent: ParentConnection | None = None) -> None:
    """Route dyn's log records to the launcher, unless this process has done so already.

    Code that runs in an engine's own subprocess has no control socket, and calls this without
    `parent`. Its records then reach the launcher as output, behind `Warning: ` or `Error: `.
    """
    if not log.handlers:
        log.addHandler(ChildLogHandler(parent))
        log.setLevel(logging.INFO)
        log.propagate = False  # engines reconfigure the root logger


def run_child(
    job_type: type[Job] | UnionType, main: Callable[[Job, ParentConnection], None]
) -> NoReturn:
    """Read the job from the descriptor named in `argv`, run `main`, and report any failure."""
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    parent = ParentConnection(control)
    parent.report(ProcessStarted(os.getpid()))
    log.handlers.clear()  # an import may have configured logging without the parent
    configure_logging(parent)
    try:
        main(parent.receive(job_type), parent)
    except DynError as error:
        parent.report(ProcessFailed(ErrorInfo.from_error(error)))
    except Exception as error:
        log.exception("The process crashed with an unexpected exception.")
        parent.report(
            ProcessFailed(ErrorInfo.from_error(LaunchError(f"{type(error).__name__}: {error}")))
        )
    else:
        sys.exit(0)
    sys.exit(1)
