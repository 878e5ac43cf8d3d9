"""Carries out the launcher's commands to a serving worker, one at a time."""

import asyncio
from dataclasses import dataclass

from dyn_cli.core.errors import ConfigError, ErrorInfo
from dyn_cli.core.revision import ModelRevision
from dyn_cli.ipc.control import (
    ApplyRevision,
    Asleep,
    ControlCommand,
    Drain,
    RevisionApplied,
    Sleep,
    Wake,
    WorkerListening,
)
from dyn_cli.ipc.parent import ParentConnection
from dyn_cli.process.tuning import freeze_startup_memory
from dyn_cli.worker.handles import EngineHandle
from dyn_cli.worker.revisions import RevisionLoader
from dyn_cli.worker.server import LinkServer

# A response cannot go on under other weights, so an update waits longer for it than a drain does.
_MIN_UPDATE_WAIT_S = 600


@dataclass(frozen=True, slots=True)
class CommandHandler:
    """Announces the worker, and then follows commands until one of them is `Drain`."""

    parent: ParentConnection
    engine: EngineHandle
    server: LinkServer
    revisions: RevisionLoader
    listening: WorkerListening
    drain_timeout_s: float

    async def run(self, revision: ModelRevision, commands: asyncio.Queue[ControlCommand]) -> None:
        await self._serve(revision)
        freeze_startup_memory()
        self.parent.report(self.listening)
        while not isinstance(command := await commands.get(), Drain):
            match command:
                case ApplyRevision(revision):
                    self.parent.report(await self._try_to_change(revision))
                case Sleep():
                    assert self.engine.sleeper
                    await self.server.close_links(self.drain_timeout_s)
                    await self.engine.sleeper.sleep()
                    self.parent.report(Asleep())
                case Wake(revision):
                    assert self.engine.sleeper
                    await self.engine.sleeper.wake()
                    await self._serve(revision)
                    self.parent.report(self.listening)
        await self.server.drain(self.drain_timeout_s)

    async def _try_to_change(self, revision: ModelRevision) -> RevisionApplied:
        try:
            await self.revisions.check(revision)
            if revision.weights != self.revisions.revision.weights:
                await self.server.close_links(max(self.drain_timeout_s, _MIN_UPDATE_WAIT_S))
            await self._serve(revision)
        except ConfigError as error:
            await self._serve(self.revisions.revision)
            return RevisionApplied(ErrorInfo.from_error(error))
        return RevisionApplied()

    async def _serve(self, revision: ModelRevision) -> None:
        await self.revisions.check(revision)
        await self.revisions.apply(revision)
        self.server.accept_links(revision.describe(self.listening.engine))
