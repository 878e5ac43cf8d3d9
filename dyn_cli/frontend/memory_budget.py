"""The memory that all of a frontend's requests may hold together."""

from dataclasses import dataclass

from dyn_cli.core.errors import ServerOverloaded
from dyn_cli.core.sizes import format_size

SMALL_REQUEST_BYTES = 2**16
"""The size up to which a request is served even if large ones have used up the budget."""


@dataclass(slots=True)
class MemoryBudget:
    """Counts the bytes of request bodies, and of the logprobs that wait for a response's end."""

    limit: int
    used: int = 0


@dataclass(slots=True)
class MemoryReservation:
    """One request's part of a `MemoryBudget`."""

    budget: MemoryBudget
    size: int = 0

    def check_room(self, num_bytes: int) -> None:
        """Raise `ServerOverloaded` unless there is room. A request that is alone always has it."""
        budget = self.budget
        is_exempt = self.size + num_bytes <= SMALL_REQUEST_BYTES or budget.used == self.size
        if budget.used + num_bytes > budget.limit and not is_exempt:
            raise ServerOverloaded(
                "The server is overloaded: its open requests need over "
                f"{format_size(budget.limit)} of memory (--dyn-max-request-memory). Retry shortly."
            )

    def grow(self, num_bytes: int) -> None:
        self.check_room(num_bytes)
        self.size += num_bytes
        self.budget.used += num_bytes

    def release(self) -> None:
        self.budget.used -= self.size
        self.size = 0
