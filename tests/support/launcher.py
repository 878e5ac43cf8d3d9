"""Runs parts of the launcher inside the test process, where a whole server would add nothing."""

from contextlib import asynccontextmanager

from dyn_cli.config.resolution import resolve_settings
from dyn_cli.launcher.admin.run_dir import open_run_dir
from dyn_cli.launcher.console.plain import SilentConsole
from dyn_cli.launcher.context import open_launch_context
from dyn_cli.launcher.devices.machine import inspect_machine
from dyn_cli.launcher.main import create_executor
from dyn_cli.launcher.planning.pools import plan_pools
from dyn_cli.launcher.planning.preflight import Preflight
from tests.support.server import environment


class RecordingConsole(SilentConsole):
    """A console that keeps each message, with its source, instead of printing it."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def _print(self, source, message):
        self.messages.append((source, message.level, message.text))


@asynccontextmanager
async def open_context(*args, env=None):
    """Yield the context that `dyn serve` would have with these arguments."""
    environ = environment(**env or {})
    settings, machine = resolve_settings(list(map(str, args)), environ), inspect_machine(environ)
    with open_run_dir(None) as run_dir:
        console = RecordingConsole()
        async with open_launch_context(settings, environ, machine, console, run_dir) as context:
            yield context


async def run_preflight(*args, env=None):
    """Run all checks that precede the download of weights, and return the prepared pools."""
    async with open_context(*args, env=env) as context:
        executor = create_executor(context)
        pools = plan_pools(context.settings, context.machine, context.environ)
        prepared = await Preflight(context, executor).check(pools)
        executor.check_capacity({pool: pool.state.limits.low for pool in prepared})
        return prepared
