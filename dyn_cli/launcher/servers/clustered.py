"""The servers of `dyn frontend` and `dyn worker`, which find each other through etcd.

The launcher imports this module only for those commands, because httpx is slow to import.
"""

import asyncio
import ipaddress
import re
import secrets
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from dyn_cli.core.errors import ConfigError
from dyn_cli.core.tasks import wait_first
from dyn_cli.etcd.client import EtcdClient
from dyn_cli.etcd.registrations import RegistrationPublisher, RegistrationWatcher
from dyn_cli.ipc.admin import ServerHealth
from dyn_cli.ipc.transport import LinkSettings, bind, load_worker_tls
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.deployment import Deployment
from dyn_cli.launcher.discovery.publisher import EtcdPublisher
from dyn_cli.launcher.discovery.watcher import EtcdWatcher
from dyn_cli.launcher.executors.base import Executor
from dyn_cli.launcher.frontend_group import FrontendGroup
from dyn_cli.launcher.planning.pools import PoolPlan
from dyn_cli.launcher.supervisor import EXIT_TIMEOUT_S

_FIRST_SYNC_TIMEOUT_S = 5


class FrontendOnlyServer:
    """A `ManagedServer` whose frontends route to the workers that etcd lists."""

    deployment = None

    def __init__(self, context: LaunchContext, frontends: FrontendGroup, etcd: EtcdClient) -> None:
        self.directory = frontends.directory
        self.frontend_addresses = frontends.addresses
        self._tasks = context.tasks
        self._frontends = frontends
        registrations = RegistrationWatcher(etcd, context.console.log)
        self._watcher = EtcdWatcher(context, registrations, self.directory)

    @property
    def health(self) -> ServerHealth:
        has_workers = all(frontend.linked_workers for frontend in self.directory.frontends)
        return "ready" if has_workers else "waiting"

    async def start(self) -> None:
        """Accept connections once the existing workers are known, or if etcd is slow to respond."""
        self._watching = self._tasks.start(self._watcher.run())
        await self._frontends.start()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._watcher.synced.wait(), _FIRST_SYNC_TIMEOUT_S)
        self._frontends.start_accepting()

    async def supervise(self) -> None:
        # The watcher is shielded because draining requests still need to hear of new workers.
        await wait_first(self._frontends.supervise(), asyncio.shield(self._watching))

    async def drain(self) -> None:
        await self._frontends.drain()


class WorkerOnlyServer:
    """A `ManagedServer` whose workers are registered in etcd, for frontends on other hosts."""

    def __init__(
        self,
        context: LaunchContext,
        executor: Executor,
        etcd: EtcdClient,
        pools: Sequence[PoolPlan],
    ) -> None:
        self._context = context
        self._pools = pools
        self._registrations = RegistrationPublisher(etcd, context.console.log)
        self.directory = EtcdPublisher(self._registrations)
        self.deployment = Deployment(context, executor, self.directory, _generate_name_prefix())
        self.frontend_addresses: list[str] = []

    @property
    def health(self) -> ServerHealth:
        if not self.deployment.is_healthy:
            return "healing"
        return "ready" if self._registrations.is_up_to_date else "waiting"

    async def start(self) -> None:
        # The publisher is shielded below because the lease must be renewed until the very end.
        self._publishing = self._context.tasks.start(self._registrations.run())
        await wait_first(asyncio.shield(self._publishing), self.deployment.start(self._pools))

    async def supervise(self) -> None:
        await wait_first(asyncio.shield(self._publishing), self.deployment.raise_when_all_parked())

    async def drain(self) -> None:
        """Drain the workers. Each one tells the frontends on its links that it is leaving."""
        await self.deployment.stop_supervising()
        drain_timeout_s = self._context.settings.fault_tolerance.drain_timeout_s
        await self.deployment.drain(drain_timeout_s + EXIT_TIMEOUT_S)


def watch_leaders(
    context: LaunchContext, etcd: EtcdClient, plan: PoolPlan
) -> Callable[[], list[str]]:
    """Return a function that lists the addresses of the leaders of a follower's model and role."""
    registrations = RegistrationWatcher(etcd, context.console.log)
    context.tasks.start(registrations.run())

    def list_leaders() -> list[str]:
        workers = (entry.worker for entry in registrations.entries.values())
        wanted = plan.settings.names[0], plan.role
        return [
            w.leader_address for w in workers if w.leader_address and (w.model, w.role) == wanted
        ]

    return list_leaders


def _generate_name_prefix() -> str:
    """Return a prefix for worker names that no other launcher, past or present, has used."""
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0]).strip("-")
    return f"{host or 'worker'}-{secrets.token_hex(3)}"


def resolve_worker_links(links: LinkSettings, etcd_endpoint: str) -> LinkSettings:
    """Check that workers can listen as configured, and fill in the address that they advertise."""
    load_worker_tls(links)
    with bind(links) as listener:
        host, family = listener.getsockname()[0], listener.family
    if ipaddress.ip_address(host).is_unspecified and not links.advertised_host:
        return replace(links, advertised_host=_find_own_address(etcd_endpoint, family))
    return links


def _find_own_address(etcd_endpoint: str, family: int) -> str:
    """Return the address of the network interface through which this host reaches etcd."""
    url = urlsplit(etcd_endpoint)
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((url.hostname, url.port))  # this picks a route, and sends nothing
        address: str = probe.getsockname()[0]
        if not ipaddress.ip_address(address).is_loopback:
            return address
    raise ConfigError(
        "dyn cannot work out this host's address from its route to etcd. Set --dyn-link-advertise "
        "to the address at which frontends can reach this host."
    )
