"""`dyn serve`, from settings to exit."""

import asyncio
import json
import shlex
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from dyn_cli import __version__
from dyn_cli.config.settings import Settings
from dyn_cli.core.card import ModelCard
from dyn_cli.core.errors import ConfigError
from dyn_cli.core.tasks import Background, race
from dyn_cli.launcher.children import children_of
from dyn_cli.launcher.display import open_display, write
from dyn_cli.launcher.dry_run import describe
from dyn_cli.launcher.frontends import Frontends
from dyn_cli.launcher.listener import is_loopback, listen, url_of
from dyn_cli.launcher.placement import inspect_machine
from dyn_cli.launcher.plan import Pool, plan
from dyn_cli.launcher.run_files import run_files
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.launcher.tree import Tree


def launch(settings: Settings, environ: Mapping[str, str]) -> None:
    """Returns after a requested stop, and raises a `DynError` for any other end."""
    if settings.json and not settings.dry_run:
        raise ConfigError("--json works only with --dry-run.")
    display = open_display(environ)
    if not settings.dry_run:
        display.say(f"dyn {__version__}: serving {', '.join(p.model for p in settings.pools)}")
    machine = inspect_machine(environ)
    pools = plan(settings, machine, environ)
    for notice in (notice for pool in pools for notice in pool.notices):
        display.say(notice)
    if settings.dry_run:
        write(sys.stdout, describe(settings, pools))
        return
    with ExitStack() as stack:
        stack.callback(display.settle)
        listener = stack.enter_context(listen(settings.http))
        if not (is_loopback(listener) or settings.http.api_keys):
            display.say("Warning: anyone who can reach this port can use it. Consider --api-key.")
        if environ.get("VLLM_API_KEY") and not settings.http.api_keys:
            display.say("Warning: VLLM_API_KEY does not guard dyn. Set DYN_API_KEY.")
        files = stack.enter_context(run_files(settings.ready_file))
        around = Surroundings(files=files, display=display, machine=machine, environ=environ)
        asyncio.run(_serve(settings, pools, listener, around))


async def _serve(
    settings: Settings, pools: Sequence[Pool], listener: socket.socket, around: Surroundings
) -> None:
    display, stops = around.display, _stop_requests()
    async with (
        children_of(around.files, display, around.environ) as children,
        Background() as tasks,
    ):
        frontends = Frontends(settings, children, listener, tasks)
        tree = Tree(settings.patience, frontends, children, around)

        async def run() -> None:
            cards = await tree.start(pools)
            display.settle()
            url = url_of(listener, settings.http)
            write(sys.stdout, _greeting(url, cards[0], bool(settings.http.api_keys)))
            around.files.announce(url)
            await tree.heal()

        await race(run(), stops.acquire())
        display.settle()
        around.files.retract()
        listener.close()  # once the frontend has gone too, connections are refused and not held
        grace_s = settings.patience.drain_timeout_s
        display.say(f"Stopping. Open requests get {grace_s:g} s; Ctrl-C again stops now.")
        await race(tree.drain(), stops.acquire())
    display.say("Stopped.")


def _stop_requests() -> asyncio.Semaphore:
    """Released once for each signal."""
    stops = asyncio.Semaphore(0)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, stops.release)
    return stops


def _greeting(url: str, card: ModelCard, needs_key: bool) -> str:
    route, body = (
        ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]})
        if card.chat_templates
        else ("completions", {"prompt": "Once upon a time"})
    )
    key = ' -H "Authorization: Bearer YOUR_KEY"' if needs_key else ""
    return (
        f"\nServing {card.name} at {url}\nTry it:\n"
        f"  curl {url}/v1/{route}{key} \\\n    -d {shlex.quote(json.dumps(body))}\n"
    )
