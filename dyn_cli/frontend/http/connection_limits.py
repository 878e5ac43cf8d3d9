"""The limits that all of a frontend's connections share: their number, and their unread output."""

import resource
import sys
from typing import Protocol

from dyn_cli.config.limits import RequestLimits
from dyn_cli.core.errors import ServerOverloaded
from dyn_cli.frontend.memory_budget import SMALL_REQUEST_BYTES, MemoryBudget

_RESERVED_FILES = 48  # for the links to workers, the helper processes and the libraries


class LimitedConnection(Protocol):
    """A connection that may have to make room for others."""

    @property
    def unread_bytes(self) -> int:
        """The size of the output that the client has not read yet."""

    def abort(self) -> None: ...


class ConnectionLimiter:
    """Closes idle connections once there are too many, and stalled ones that hold much output."""

    def __init__(self, limits: RequestLimits) -> None:
        self.memory = MemoryBudget(limits.max_request_memory)
        max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if max_files == resource.RLIM_INFINITY:
            max_files = sys.maxsize
        self._max_busy = max(1, min(limits.max_connections, max_files - 2 * _RESERVED_FILES))
        # Further connections are let in, so that their requests can be read and get a proper 429.
        self._max_open = max(
            2, min(2 * self._max_busy + _RESERVED_FILES, max_files - _RESERVED_FILES)
        )
        self._open: set[LimitedConnection] = set()
        self._idle: dict[LimitedConnection, None] = {}
        """The connections on which no request is being handled, the longest idle first."""

    def admit(self, connection: LimitedConnection) -> bool:
        """Add a new connection, in place of an idle one if need be. Return whether it may stay."""
        if len(self._open) >= self._max_open:
            oldest = next((idle for idle in self._idle if not idle.unread_bytes), None)
            if oldest is None:
                return False
            self.remove(oldest)
            oldest.abort()
        self._open.add(connection)
        self._idle[connection] = None
        return True

    def check_room(self) -> None:
        """Raise `ServerOverloaded` if too many connections are busy, counting the caller's."""
        if len(self._open) - len(self._idle) > self._max_busy:
            raise ServerOverloaded(
                f"The server is overloaded: it has {self._max_busy} busy connections "
                "(--dyn-max-connections, or the limit on open files). Retry shortly."
            )

    def remove(self, connection: LimitedConnection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)

    def mark_busy(self, connection: LimitedConnection) -> None:
        self._idle.pop(connection, None)

    def mark_idle(self, connection: LimitedConnection) -> None:
        if connection in self._open:
            self._idle[connection] = None

    def abort_slowest_readers(self) -> None:
        """Disconnect the clients that are furthest behind, until their output fits the budget."""
        behind = [each for each in self._open if each.unread_bytes > SMALL_REQUEST_BYTES]
        behind.sort(key=lambda connection: connection.unread_bytes)
        total = sum(connection.unread_bytes for connection in behind)
        while len(behind) > 1 and total > self.memory.limit:
            total -= behind[-1].unread_bytes
            behind.pop().abort()
