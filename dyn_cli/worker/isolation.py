"""Starts the sequences that may have crashed an engine apart from each other.

Frontends mark such sequences as suspects. The worker starts them in up to eight groups, each a few
steps after the one before, and holds all other new sequences back meanwhile. If the engine crashes
again, only one group is left under suspicion. So the delay does not depend on the number of
suspects, and each crash leaves an eighth of them.
"""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NoReturn

from dyn_cli.core.errors import EngineDied
from dyn_cli.core.request import EngineOutput
from dyn_cli.core.tasks import wait_all
from dyn_cli.ipc.link import IsolationState

_MAX_GROUPS = 8
_OUTPUTS_PER_GROUP = 3  # the prefill and two decode steps
_FLUSH_S = 0.001  # uvloop sends a report later, which a crash of this process would prevent
_GATHER_S = 0.25  # for every frontend to send its suspects


@dataclass(slots=True)
class _Suspect:
    """A sequence that waits for its group's turn, or is having it."""

    may_start: asyncio.Event = field(default_factory=asyncio.Event)
    has_passed: asyncio.Event = field(default_factory=asyncio.Event)
    is_alone: bool = False


class SuspectIsolator:
    """The gate through which all of a worker's sequences reach its engine."""

    def __init__(self) -> None:
        self._waiting: list[_Suspect] = []
        self._has_suspects = asyncio.Event()
        self._is_open = asyncio.Event()
        self._is_open.set()

    @property
    def is_open(self) -> bool:
        """Whether a sequence that is not a suspect may start at once."""
        return self._is_open.is_set()

    async def wait_until_open(self, report: Callable[[IsolationState], None]) -> None:
        report("waiting")
        await self._is_open.wait()
        report("started")
        await asyncio.sleep(_FLUSH_S)

    async def isolate(
        self,
        generate: Callable[[], AsyncGenerator[EngineOutput, None]],
        report: Callable[[IsolationState], None],
        has_room: Callable[[], bool],
    ) -> AsyncGenerator[EngineOutput, None]:
        """Yield a suspect's outputs from `generate`, beginning when its group has its turn."""
        suspect, num_outputs = _Suspect(), 0
        self._waiting.append(suspect)
        self._has_suspects.set()
        self._is_open.clear()
        report("waiting")
        has_died = False
        try:
            await suspect.may_start.wait()
            # A sequence that the engine only queues cannot be the cause of a crash.
            report("isolated" if suspect.is_alone and has_room() else "started")
            await asyncio.sleep(_FLUSH_S)
            async with aclosing(generate()) as outputs:
                async for output in outputs:
                    num_outputs += 1
                    if num_outputs == _OUTPUTS_PER_GROUP:
                        suspect.has_passed.set()
                    yield output
        except EngineDied:
            has_died = True  # the next group must not start, or it would share the blame
            raise
        finally:
            if not has_died:
                suspect.has_passed.set()

    async def run(self) -> NoReturn:
        """Give each group of suspects its turn."""
        while True:
            await self._has_suspects.wait()
            await asyncio.sleep(_GATHER_S)
            self._has_suspects.clear()
            suspects, self._waiting = self._waiting, []
            random.shuffle(suspects)  # so that a coincidence does not recur
            for group in filter(None, (suspects[n::_MAX_GROUPS] for n in range(_MAX_GROUPS))):
                for suspect in group:
                    suspect.is_alone = len(group) == 1
                    suspect.may_start.set()
                await wait_all(*(suspect.has_passed.wait() for suspect in group))
            if not self._waiting:
                self._is_open.set()
