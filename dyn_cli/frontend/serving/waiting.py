"""The sequences of one model that no worker can take just now."""

import asyncio
from typing import Protocol

from dyn_cli.core.errors import RequestError, ServiceUnavailable


class Waiter(Protocol):
    def dispatch(self) -> None:
        """Starts, fails, or asks to wait again."""

    def fail(self, error: RequestError) -> None: ...


class WaitingRoom:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._deadlines: dict[Waiter, asyncio.TimerHandle] = {}
        self._closed: ServiceUnavailable | None = None

    def __len__(self) -> int:
        return len(self._deadlines)

    def enter(self, waiter: Waiter) -> None:
        """One that is here already keeps its place and its deadline."""
        if self._closed:
            waiter.fail(self._closed)
        elif waiter not in self._deadlines:
            error = ServiceUnavailable(
                f"No worker could take this request within {self._timeout_s:g} s, which is "
                "--dyn-wait-timeout. /dyn/status shows their states."
            )
            loop = asyncio.get_running_loop()
            self._deadlines[waiter] = loop.call_later(self._timeout_s, waiter.fail, error)

    def leave(self, waiter: Waiter) -> None:
        if deadline := self._deadlines.pop(waiter, None):
            deadline.cancel()

    def call_all(self) -> None:
        for waiter in list(self._deadlines):
            if waiter in self._deadlines:
                waiter.dispatch()

    def close(self, reason: str) -> None:
        """No worker will come back."""
        self._closed = ServiceUnavailable(reason)
        self.call_all()
