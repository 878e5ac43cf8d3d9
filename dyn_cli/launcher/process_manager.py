"""All children of one launch. None outlives the `async with` block that made them."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from dyn_cli.config.engine_aliases import VLLM_API_KEY
from dyn_cli.config.options import OPTIONS
from dyn_cli.core.tasks import task_group, wait_all
from dyn_cli.ipc.control import StartupPhase
from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.devices.allocator import Placement
from dyn_cli.process.child import ChildProcess, ChildSpec

Answer = TypeVar("Answer")

_ANYWHERE = Placement("")


class ProcessManager:
    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        files: RunDir,
        console: Console,
        environ: Mapping[str, str],
        indirect: bool,
    ) -> None:
        self._indirect = indirect
        self._tasks = tasks
        self._files = files
        self._console = console
        import_path = [str(files.import_path), *filter(None, [environ.get("PYTHONPATH")])]
        secrets = {option.variable for option in OPTIONS.values() if option.secret} | {VLLM_API_KEY}
        self._env = {name: value for name, value in environ.items() if name not in secrets}
        self._env["PYTHONPATH"] = os.pathsep.join(import_path)
        self._spawning: dict[asyncio.Task[ChildProcess], str] = {}

    async def spawn(
        self,
        name: str,
        module: str,
        job: object,
        *,
        python: str = sys.executable,
        placement: Placement = _ANYWHERE,
        fds: Sequence[int] = (),
        echo: bool = True,
    ) -> ChildProcess:
        """Without `echo`, the child's output shows only if it crashes."""
        spec = ChildSpec(
            name=name,
            python=python,
            module=module,
            job=job,
            env={**self._env, **placement.env},
            cleanup_paths=self._files.leftovers,
            fds=fds,
            cores=placement.cores,
            as_grandchild=self._indirect,
        )
        # Shielded: a spawn that is cancelled halfway would leave a process that nobody owns.
        task = self._tasks.create_task(self._spawn(spec, echo))
        self._spawning[task] = name
        return await asyncio.shield(task)

    async def ask(
        self,
        name: str,
        module: str,
        job: object,
        answer: type[Answer],
        python: str = sys.executable,
    ) -> Answer:
        """Runs a short child for its one report."""
        child = await self.spawn(name, module, job, python=python, echo=False)
        try:
            return await child.expect(answer)
        finally:
            child.kill()

    async def kill(self, name: str | None = None) -> None:
        """Those of that name, or all. Returns once they are gone."""
        named = (task for task, its in self._spawning.items() if name in (None, its))
        children = await wait_all(*map(asyncio.shield, list(named)))
        for child in children:
            child.kill()
        await wait_all(*(child.gone() for child in children))

    async def _spawn(self, spec: ChildSpec, echo: bool) -> ChildProcess:
        def show_phase(phase: StartupPhase) -> None:
            self._console.show_phase(spec.name, phase)

        child = await ChildProcess.spawn(spec)
        show_line = partial(self._console.log, source=spec.name) if echo else lambda _: None
        attending = self._tasks.create_task(child.monitor(show_line, show_phase))
        spawning = asyncio.current_task()
        assert spawning
        attending.add_done_callback(lambda _: self._spawning.pop(spawning))
        return child


@asynccontextmanager
async def open_process_manager(
    files: RunDir, console: Console, environ: Mapping[str, str], *, indirect: bool = False
) -> AsyncIterator[ProcessManager]:
    async with task_group() as tasks:
        children = ProcessManager(tasks, files, console, environ, indirect)
        try:
            yield children
        finally:
            await children.kill()
