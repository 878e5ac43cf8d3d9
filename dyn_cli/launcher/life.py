"""A launcher's life on its event loop: start, announce, heal, and stop when asked."""

import asyncio
import json
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from typing import TYPE_CHECKING

from msgspec.structs import replace

from dyn_cli.config.http import UNIX_SCHEME
from dyn_cli.config.settings import Settings
from dyn_cli.core.card import ModelCard
from dyn_cli.core.tasks import Background, race
from dyn_cli.launcher.children import Children, children_of
from dyn_cli.launcher.desk import AnyTree, Desk
from dyn_cli.launcher.display import write
from dyn_cli.launcher.frontends import Frontends
from dyn_cli.launcher.guest import run_guest
from dyn_cli.launcher.plan import Pool
from dyn_cli.launcher.surroundings import Surroundings
from dyn_cli.launcher.tree import Tree
from dyn_cli.launcher.workers import Site
from dyn_cli.link.admin import Description

if TYPE_CHECKING:
    from dyn_cli.discovery.etcd import Etcd


class Life:
    def __init__(
        self,
        settings: Settings,
        read_settings: Callable[[], Settings],
        around: Surroundings,
        about: Description,
        guest: str | None,
        report: Callable[[str], None] | None,
    ) -> None:
        """`guest` is the command of `dyn run`, and `report` reaches the one that detached."""
        self._settings = settings
        self._read_settings = read_settings
        self._around = around
        self._display = around.display
        self._about = about
        self._guest = guest
        self._report = report
        self._stops = asyncio.Semaphore(0)
        self._status = 0

    async def run(
        self, pools: Sequence[Pool], listener: socket.socket | None, orders: socket.socket
    ) -> int:
        self._take_signals()
        settings, around, display = self._settings, self._around, self._display
        async with (
            self._etcd() as etcd,
            children_of(around.files, display, around.environ) as children,
            Background() as tasks,
        ):
            frontends = Frontends(settings, listener, around, children, tasks) if listener else None
            tree = self._tree(frontends, etcd, children, tasks)
            about = replace(self._about, frontends=frontends.addresses if frontends else [])
            desk = Desk(tree, about, display, self._read_settings, self._stop)
            async with desk.open(orders):
                try:
                    await race(self._serve(tree, pools, desk), self._stops.acquire())
                finally:
                    await desk.close_for_changes()
                display.settle()
                around.files.retract()
                if listener:
                    listener.close()  # once the frontends have gone too, connections are refused
                grace_s = settings.patience.drain_timeout_s
                display.say(f"Stopping. Open requests get {grace_s:g} s; Ctrl-C again stops now.")
                await race(tree.drain(), self._stops.acquire())
        display.say("Stopped.")
        return self._status

    def _etcd(self) -> "AbstractAsyncContextManager[Etcd | None]":
        if not ((fleet := self._settings.fleet) and fleet.etcd):
            return nullcontext()
        from dyn_cli.discovery.etcd import Etcd  # httpx would slow every launch down

        return aclosing(Etcd(fleet.etcd))

    def _tree(
        self,
        frontends: Frontends | None,
        etcd: "Etcd | None",
        children: Children,
        tasks: Background,
    ) -> AnyTree:
        settings, around, say = self._settings, self._around, self._display.say
        if etcd is None:
            assert frontends
            return Tree(Site(settings, frontends, children, around), tasks)
        from dyn_cli.discovery.listings import Follower, Publisher
        from dyn_cli.launcher.lookout import Lookout
        from dyn_cli.launcher.registrar import Registrar

        if frontends:
            return Lookout(settings, frontends, Follower(etcd, say), around, tasks)
        return Tree(Site(settings, Registrar(Publisher(etcd, say), tasks), children, around), tasks)

    async def _serve(self, tree: AnyTree, pools: Sequence[Pool], desk: Desk) -> None:
        await tree.start(pools)
        self._display.settle()
        desk.about = replace(desk.about, state="ready")
        self._announce(desk.about, tree.cards)
        await (race(tree.heal(), self._host(self._guest)) if self._guest else tree.heal())

    async def _host(self, guest: str) -> None:
        status = await run_guest(guest, self._about, self._around.environ)
        self._status = self._status or status

    def _announce(self, about: Description, cards: Sequence[ModelCard]) -> None:
        settings = self._settings
        serving = (
            f"Serving {', '.join(card.name for card in cards) or 'no model yet'} at {about.url}"
        )
        if self._guest or self._report or settings.log_format != "text" or settings.role != "serve":
            self._display.say(serving)
        else:
            write(sys.stdout, f"\n{serving}\nTry it:\n{_example(about, cards[0])}\n")
        self._around.files.announce(about.url)
        if self._report:
            self._report(json.dumps(about.facts()) if settings.json else about.url)

    def _take_signals(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)

    def _stop(self, number: int = signal.SIGTERM) -> None:
        if self._guest:  # a script must not take a command that was cut short for a success
            self._status = self._status or 128 + number
        self._stops.release()


def _example(about: Description, card: ModelCard) -> str:
    route, body = (
        ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]})
        if card.chat_templates
        else ("completions", {"prompt": "Once upon a time"})
    )
    key = ' -H "Authorization: Bearer YOUR_KEY"' if about.api_key else ""
    target = about.url
    if target.startswith(UNIX_SCHEME):
        target = f"--unix-socket {shlex.quote(target.removeprefix(UNIX_SCHEME))} http://localhost"
    return f"  curl {target}/v1/{route}{key} \\\n    -d {shlex.quote(json.dumps(body))}"
