"""Bounds the answers that have been asked for and have not begun."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dyn_cli.core.errors import ServerOverloaded


@dataclass(slots=True)
class AdmissionQueue:
    limit: int
    length: int = 0

    @contextmanager
    def places(self, count: int) -> Iterator["Places"]:
        """An empty queue takes any request, or a large one could never be served."""
        if self.length and self.length + count > self.limit:
            raise ServerOverloaded(
                f"The server is overloaded: {self.length} answers are waiting, and "
                f"--dyn-max-queue is {self.limit}. Try again shortly."
            )
        self.length += count
        places = Places(self, set(range(count)))
        try:
            yield places
        finally:
            self.length -= len(places.held)


@dataclass(slots=True)
class Places:
    queue: AdmissionQueue
    held: set[int]

    def give_up(self, choice: int) -> None:
        if choice in self.held:
            self.held.remove(choice)
            self.queue.length -= 1
