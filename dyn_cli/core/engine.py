"""The narrow protocol between the worker and a running engine."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol

from msgspec import Struct

from dyn_cli.core.blocks import CacheEvent
from dyn_cli.core.request import EngineOutput, Request

PublishEvents = Callable[[int, list[CacheEvent]], None]
"""Takes a data-parallel rank and what just happened to its cache."""


class EngineInfo(Struct, frozen=True, kw_only=True):
    """What the engine really runs with, which may differ from what it was asked for."""

    backend: str
    version: str
    dp_size: int
    block_size: int
    blocks_per_rank: int
    context_length: int
    vocab_size: int
    takes_backend_options: bool = False


class RankLoad(Struct, frozen=True):
    """A rank's requests, as the engine itself counts them."""

    running: int = 0
    waiting: int = 0


class Engine(Protocol):
    """Every method but `close` is called on the worker's event loop and must not block it."""

    @property
    def info(self) -> EngineInfo: ...

    def generate(self, request: Request) -> AsyncGenerator[EngineOutput, None]:
        """Yields until an output has `finish`. Closing or cancelling it aborts the request.

        A `RequestError` reaches the client as it is.
        """

    async def run(self, publish: PublishEvents) -> None:
        """Does the engine's background work until cancelled. Raises if the engine dies."""

    def load(self) -> list[RankLoad]: ...

    def close(self) -> None: ...
