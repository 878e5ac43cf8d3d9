"""The limit on sequences that wait for their first token, and the queue for a worker that is down.

`AdmissionQueue` holds no sequence itself. It only counts those that a frontend has accepted and
that have no output yet, wherever they wait. `WaitQueue` does hold sequences: the ones that no
worker can take at the moment.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from dyn_cli.core.errors import DynError, ServerOverloaded, ServiceUnavailable


@dataclass(slots=True)
class AdmissionQueue:
    """Counts the sequences that have no output yet, and rejects requests beyond the limit."""

    limit: int
    lengths: Counter[int] = field(default_factory=Counter)
    """The number of sequences of each API key."""

    @property
    def length(self) -> int:
        return self.lengths.total()

    def admit(self, num_sequences: int, api_key_index: int = 0) -> "AdmissionTicket":
        """Add a request's sequences, or raise `ServerOverloaded`.

        An empty queue admits any request, or one larger than the limit could never be served. A
        full queue still admits an API key up to an equal share, so that none locks out the rest.
        """
        if (
            self.length
            and self.length + num_sequences > self.limit
            and self._exceeds_share(num_sequences, api_key_index)
        ):
            raise ServerOverloaded(
                f"The server is overloaded: {self.length} sequences are waiting, and "
                f"--dyn-max-queue is {self.limit}. Retry shortly."
            )
        self.lengths[api_key_index] += num_sequences
        return AdmissionTicket(self, api_key_index, set(range(num_sequences)))

    def _exceeds_share(self, num_sequences: int, api_key_index: int) -> bool:
        num_keys = len({api_key_index, *+self.lengths})
        return self.lengths[api_key_index] + num_sequences > self.limit // num_keys


@dataclass(slots=True)
class AdmissionTicket:
    """One request's places in the `AdmissionQueue`. Releasing a place twice is harmless."""

    queue: AdmissionQueue
    api_key_index: int
    queued_choices: set[int]

    def release(self, choice: int) -> None:
        if choice in self.queued_choices:
            self.queued_choices.remove(choice)
            self.queue.lengths[self.api_key_index] -= 1

    def release_all(self) -> None:
        self.queue.lengths[self.api_key_index] -= len(self.queued_choices)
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
        """Yield the entries, oldest first."""
        return iter(self._deadlines)

    def add(self, entry: Entry, extra_s: float = 0) -> None:
        """Make `entry` wait. An entry that already waits keeps its position and its deadline."""
        if self._closed_error:
            entry.fail(self._closed_error)
        elif entry not in self._deadlines:
            timeout_s = self._timeout_s + extra_s
            error = ServiceUnavailable(
                f"No worker could take this request within {timeout_s:g} s "
                "(--dyn-wait-timeout). /dyn/status shows the workers' states."
            )
            loop = asyncio.get_running_loop()
            self._deadlines[entry] = loop.call_later(timeout_s, entry.fail, error)

    def discard(self, entry: Entry) -> None:
        deadline = self._deadlines.pop(entry, None)
        if deadline:
            deadline.cancel()

    def close(self, reason: str) -> None:
        """Make every later `add` fail its entry with `reason`."""
        self._closed_error = ServiceUnavailable(reason)
