"""A child's side of the control socket, and the frame around its `main`."""

import asyncio
import logging
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from dyn_cli.core.errors import DynError, ErrorInfo, LaunchError
from dyn_cli.ipc.channel import MessageChannel, encode_frame, receive_blocking
from dyn_cli.ipc.control import (
    ChildReport,
    ControlCommand,
    Ping,
    Pong,
    ProcessFailed,
    ProcessStarted,
)

Job = TypeVar("Job")


class ParentConnection:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._sending = threading.Lock()

    def report(self, report: ChildReport) -> None:
        """Works from any thread, with or without an event loop."""
        # If the launcher is gone, the keeper is about to end this process.
        with self._sending, suppress(ConnectionError):
            self._control.sendall(encode_frame(report))

    def receive(self, kind: Any) -> Any:
        return receive_blocking(self._control, kind)

    async def follow(self, obey: Callable[[ControlCommand], None]) -> NoReturn:
        """Passes the launcher's commands to `obey`. While this runs, the child counts as alive."""
        streams = await asyncio.open_unix_connection(sock=self._control.dup())
        channel: MessageChannel[ControlCommand, ChildReport] = MessageChannel(
            *streams, ControlCommand
        )
        try:
            while True:
                if isinstance(command := await channel.receive(), Ping):
                    self.report(Pong())
                else:
                    obey(command)
        finally:
            await channel.close()


def _prefix_warning(record: logging.LogRecord) -> bool:
    if record.levelno == logging.WARNING:
        record.msg = f"Warning: {record.msg}"
    return True


def run_child(job_type: type[Job], main: Callable[[Job, ParentConnection], None]) -> NoReturn:
    """Reads the job from the descriptor named in `argv`, runs `main`, and reports how it failed."""
    handler = logging.StreamHandler()
    handler.addFilter(_prefix_warning)
    logger = logging.getLogger("dyn_cli")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # engines reconfigure the root logger

    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    parent = ParentConnection(control)
    parent.report(ProcessStarted(os.getpid()))
    try:
        main(parent.receive(job_type), parent)
    except DynError as error:
        parent.report(ProcessFailed(ErrorInfo.of(error)))
    except Exception as error:
        traceback.print_exc()
        parent.report(ProcessFailed(ErrorInfo.of(LaunchError(f"{type(error).__name__}: {error}"))))
    else:
        sys.exit(0)
    sys.exit(1)
