"""Ownership of a launcher's child processes."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

from dyn_cli.config.engine_aliases import VLLM_API_KEY
from dyn_cli.config.options import OPTIONS
from dyn_cli.core.errors import LaunchError
from dyn_cli.core.tasks import run_in_thread, task_group, wait_all
from dyn_cli.ipc.control import LogMessage, StartupPhase
from dyn_cli.launcher.admin.run_dir import RunDir
from dyn_cli.launcher.console.plain import Console
from dyn_cli.launcher.devices.allocator import UNRESTRICTED, Placement
from dyn_cli.process.child import ChildProcess, ChildSpec

Result = TypeVar("Result")
_Spawning = asyncio.Task[ChildProcess | OSError]

WORKER_MODULE = "dyn_cli.worker"
PROBE_MODULE = "dyn_cli.worker.subprocesses.probe"
_MAX_UNSHOWN = 100


class _ChildOutput:
    """Passes a child's log and phases to the console. A quiet child's last messages are kept."""

    def __init__(self, console: Console, name: str, *, echo: bool) -> None:
        self._console = console
        self._name = name
        self._unshown: deque[LogMessage] | None = None if echo else deque(maxlen=_MAX_UNSHOWN)

    def log(self, message: LogMessage) -> None:
        if self._unshown is None:
            self._console.log(message, source=self._name)
        else:
            self._unshown.append(message)

    def show_phase(self, phase: StartupPhase) -> None:
        self._console.show_phase(self._name, phase)

    def echo_as(self, name: str) -> None:
        """Show the kept messages, and all later ones, under this name."""
        unshown, self._name, self._unshown = self._unshown, name, None
        for message in unshown or ():
            self.log(message)


class ProcessManager:
    """The owner of all child processes, which also connects their logs to the console.

    Children get the launcher's environment without its secrets.
    """

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        run_dir: RunDir,
        console: Console,
        environ: Mapping[str, str],
        as_grandchildren: bool,
        stall_timeout_s: float,
    ) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._tasks = tasks
        self._run_dir = run_dir
        self._console = console
        self._as_grandchildren = as_grandchildren
        import_path = [str(run_dir.import_path), *filter(None, [environ.get("PYTHONPATH")])]
        secrets = {option.env_var for option in OPTIONS.values() if option.secret} | {VLLM_API_KEY}
        self._env = {name: value for name, value in environ.items() if name not in secrets}
        self._env["PYTHONPATH"] = os.pathsep.join(import_path)
        self._names: dict[_Spawning, str] = {}
        """The name of each living child, by the task that spawns it or has spawned it."""
        self._running: dict[ChildProcess, tuple[_Spawning, _ChildOutput]] = {}

    async def spawn(
        self,
        name: str,
        module: str,
        job: object,
        *,
        python: str = sys.executable,
        placement: Placement = UNRESTRICTED,
        fds: Sequence[int] = (),
        echo: bool = True,
    ) -> ChildProcess:
        """Start `module` as a child. Without `echo`, its log shows only in its error."""
        spec = ChildSpec(
            name=name,
            python=python,
            module=module,
            job=job,
            env={**self._env, **placement.env},
            cleanup_paths=self._run_dir.cleanup_paths,
            fds=fds,
            cores=placement.cores,
            as_grandchild=self._as_grandchildren,
        )
        await run_in_thread(self._run_dir.restore)
        task = self._tasks.create_task(self._spawn(spec, echo))
        self._names[task] = name
        # A spawn that is cancelled halfway would leave a process that nobody owns.
        child = await asyncio.shield(task)
        if isinstance(child, OSError):
            raise LaunchError(f"The system refused to start {name}: {child.strerror}.") from child
        return child

    async def run_job(
        self,
        name: str,
        module: str,
        job: object,
        result_type: type[Result],
        python: str = sys.executable,
    ) -> Result:
        """Run a short-lived, quiet child, and return the result that it reports."""
        child = await self.spawn(name, module, job, python=python, echo=False)
        try:
            return await child.expect_unless_stopped(result_type, self._stall_timeout_s)
        finally:
            child.kill()

    def rename(self, child: ChildProcess, name: str) -> None:
        """Give a living, quiet child another name, and show its log from now on."""
        spawning, output = self._running[child]
        self._names[spawning] = child.name = name
        output.echo_as(name)

    async def kill(self, name: str | None = None) -> None:
        """Kill the children called `name`, or all children, and wait until they are gone."""
        spawns = [task for task, child_name in self._names.items() if name in (None, child_name)]
        results = await wait_all(*map(asyncio.shield, spawns))
        children = [child for child in results if isinstance(child, ChildProcess)]
        for child in children:
            child.kill()
        await wait_all(*(child.wait() for child in children))

    async def _spawn(self, spec: ChildSpec, echo: bool) -> ChildProcess | OSError:
        """Start a child. An error is returned, since raising it would end all other children."""
        spawning = asyncio.current_task()
        assert spawning
        try:
            child = await ChildProcess.spawn(spec)
        except OSError as error:
            del self._names[spawning]
            return error
        output = _ChildOutput(self._console, spec.name, echo=echo)
        self._running[child] = spawning, output
        monitoring = self._tasks.create_task(child.monitor(output.log, output.show_phase))
        monitoring.add_done_callback(lambda _: self._names.pop(self._running.pop(child)[0]))
        return child


@asynccontextmanager
async def open_process_manager(
    run_dir: RunDir,
    console: Console,
    environ: Mapping[str, str],
    *,
    as_grandchildren: bool = False,
    stall_timeout_s: float = OPTIONS["dyn-stall-timeout"].default,
) -> AsyncIterator[ProcessManager]:
    """Yield a process manager. None of its children outlives the block."""
    async with task_group() as tasks:
        processes = ProcessManager(
            tasks, run_dir, console, environ, as_grandchildren, stall_timeout_s
        )
        try:
            yield processes
        finally:
            await processes.kill()
