"""The limit on sequences that wait for their first token, and the queue for a worker.

`AdmissionQueue` holds no sequence itself. It only counts those that a frontend has accepted and
that have no output yet, which normally wait inside an engine. `WaitQueue` does hold sequences: the
ones that no worker can take at the moment.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from dyn_cli.core.errors import DynError, ServerOverloaded, ServiceUnavailable


@dataclass(slots=True)
class AdmissionQueue:
    """Counts the sequences that have no output yet, and rejects requests beyond the limit."""

    limit: int
    length: int = 0

    def admit(self, num_sequences: int) -> "AdmissionTicket":
        """Add a request's sequences, or raise `ServerOverloaded`.

        An empty queue admits any request, or one larger than the limit could never be served.
        """
        if self.length and self.length + num_sequences > self.limit:
            raise ServerOverloaded(
                f"The server is overloaded: {self.length} sequences are waiting, and "
                f"--dyn-max-queue is {self.limit}. Retry shortly."
            )
        self.length += num_sequences
        return AdmissionTicket(self, set(range(num_sequences)))


@dataclass(slots=True)
class AdmissionTicket:
    """One request's places in the `AdmissionQueue`. Releasing a place twice is harmless."""

    queue: AdmissionQueue
    queued_choices: set[int]

    def release(self, choice: int) -> None:
        if choice in self.queued_choices:
            self.queued_choices.remove(choice)
            self.queue.length -= 1

    def release_all(self) -> None:
        self.queue.length -= len(self.queued_choices)
        self.queued_choices.clear()


class QueueEntry(Protocol):
    """A sequence that can wait in a `WaitQueue`."""

    def fail(self, error: DynError) -> None:
        """End with an error. The entry must remove itself from the queue."""


Entry = TypeVar("Entry", bound=QueueEntry)


class WaitQueue(Generic[Entry]):
    """One model's sequences that wait for a worker, each for up to `--dyn-wait-timeout`."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._deadlines: dict[Entry, asyncio.TimerHandle] = {}
        self._closed_error: ServiceUnavailable | None = None

    def __len__(self) -> int:
        return len(self._deadlines)

    def __iter__(self) -> Iterator[Entry]:
        """Yield the entries, oldest first. The queue may change during the iteration."""
        return (entry for entry in list(self._deadlines) if entry in self._deadlines)

    def add(self, entry: Entry) -> None:
        """Make `entry` wait. An entry that already waits keeps its position and its deadline."""
        if self._closed_error:
            entry.fail(self._closed_error)
        elif entry not in self._deadlines:
            error = ServiceUnavailable(
                f"No worker could take this request within {self._timeout_s:g} s "
                "(--dyn-wait-timeout). /dyn/status shows the workers' states."
            )
            loop = asyncio.get_running_loop()
            self._deadlines[entry] = loop.call_later(self._timeout_s, entry.fail, error)

    def discard(self, entry: Entry) -> None:
        deadline = self._deadlines.pop(entry, None)
        if deadline:
            deadline.cancel()

    def close(self, reason: str) -> None:
        """Make every later `add` fail its entry with `reason`."""
        self._closed_error = ServiceUnavailable(reason)
