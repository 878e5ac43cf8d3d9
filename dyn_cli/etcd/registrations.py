"""Workers' entries in etcd, which `dyn worker` publishes and `dyn frontend` watches."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import NoReturn

import msgspec
from msgspec import Struct

from dyn_cli.etcd.client import EtcdClient, EtcdError, KeyChanges
from dyn_cli.ipc.control import LogMessage, WorkerUpdate

_LEASE_S = 10
_RETRY_S = 0.5


class WorkerRegistration(Struct, frozen=True):
    """One worker's entry in etcd, stored as JSON under the worker's id."""

    worker: WorkerUpdate
    tokenizer_digest: str
    model_digest: str
    """A digest of everything besides the tokenizer that a frontend fetches from the worker."""


class _OutageTracker:
    """The availability of etcd. An outage is logged once when it begins and once when it ends."""

    def __init__(self, log: Callable[[LogMessage], None]) -> None:
        self._log = log
        self.is_down = False

    def record_failure(self, error: EtcdError) -> None:
        if not self.is_down:
            text = f"{str(error).rstrip('.')}. Connected workers keep serving while dyn retries."
            self._log(LogMessage(text, "warning"))
        self.is_down = True

    def record_success(self) -> None:
        if self.is_down:
            self._log(LogMessage("etcd is reachable again.", "info"))
        self.is_down = False


class RegistrationPublisher:
    """The registrations that `run` keeps in etcd, under a lease that ends with this process."""

    def __init__(self, etcd: EtcdClient, log: Callable[[LogMessage], None]) -> None:
        self._etcd = etcd
        self._outage = _OutageTracker(log)
        self._desired: dict[str, WorkerRegistration] = {}
        self._stored: dict[str, WorkerRegistration] = {}
        self._lease: str | None = None
        self._changed = asyncio.Event()
        self._sync_attempted = asyncio.Condition()

    @property
    def is_up_to_date(self) -> bool:
        """Whether etcd is reachable and holds exactly the published registrations."""
        return not self._outage.is_down and self._stored == self._desired

    def publish(self, registration: WorkerRegistration) -> None:
        """Add or update a registration. `run` writes it to etcd soon afterwards."""
        self._desired[registration.worker.id] = registration
        self._changed.set()

    def withdraw(self, worker_id: str) -> None:
        """Remove a registration. `run` deletes it from etcd soon afterwards."""
        self._desired.pop(worker_id, None)
        self._changed.set()

    async def flush(self) -> None:
        """Wait until etcd is up to date, or has turned out to be unreachable."""
        async with self._sync_attempted:
            await self._sync_attempted.wait_for(lambda: self.is_up_to_date or self._outage.is_down)

    async def run(self) -> NoReturn:
        """Write changes and renew the lease until cancelled, and then revoke the lease."""
        try:
            while True:
                self._changed.clear()
                try:
                    await self._sync()
                    self._outage.record_success()
                except EtcdError as error:
                    self._outage.record_failure(error)
                async with self._sync_attempted:
                    self._sync_attempted.notify_all()
                if self._outage.is_down:
                    await asyncio.sleep(_RETRY_S)
                else:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), _LEASE_S / 4)
        finally:
            with suppress(EtcdError):  # the lease then expires by itself
                if self._lease:
                    await self._etcd.revoke(self._lease)

    async def _sync(self) -> None:
        if not (self._lease and await self._etcd.renew(self._lease)):
            # An expired lease has taken all entries with it.
            self._lease, self._stored = await self._etcd.grant(_LEASE_S), {}
        for key, registration in list(self._desired.items()):
            if self._stored.get(key) != registration:
                await self._etcd.put(key, msgspec.json.encode(registration), self._lease)
                self._stored[key] = registration
        for key in self._stored.keys() - self._desired.keys():
            await self._etcd.delete(key)
            del self._stored[key]


class RegistrationWatcher:
    """A local copy of the registrations in etcd, which `run` keeps current."""

    def __init__(self, etcd: EtcdClient, log: Callable[[LogMessage], None]) -> None:
        self.entries: dict[str, WorkerRegistration] = {}
        """The registrations as last seen. They are kept for as long as etcd is unreachable."""
        self.changed = asyncio.Event()
        """Set after every update of `entries`. The reader clears it."""
        self._etcd = etcd
        self._log = log
        self._outage = _OutageTracker(log)
        self._invalid_keys: set[str] = set()

    async def run(self) -> NoReturn:
        """List and watch the registrations until cancelled, starting over after any gap."""
        while True:
            try:
                values, revision = await self._etcd.list()
                self._outage.record_success()
                self._apply(dict.fromkeys(self.entries) | values)
                async with aclosing(self._etcd.watch(revision)) as watch:
                    async for changes in watch:
                        self._apply(changes)
            except EtcdError as error:
                self._outage.record_failure(error)
            await asyncio.sleep(_RETRY_S)

    def _apply(self, changes: KeyChanges) -> None:
        for key, value in changes.items():
            self.entries.pop(key, None)
            if value is None:
                continue
            try:
                self.entries[key] = msgspec.json.decode(value, type=WorkerRegistration)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if key not in self._invalid_keys:
                    self._invalid_keys.add(key)
                    text = f"Ignoring the etcd entry {key!r}, which is not a valid worker: {error}."
                    self._log(LogMessage(text, "warning"))
        self.changed.set()
