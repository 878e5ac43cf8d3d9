"""Workers' entries in etcd: kept there by their launcher, and followed by frontends'."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import NoReturn

import msgspec
from msgspec import Struct

from dyn_cli.etcd.client import Changes, EtcdClient, EtcdError
from dyn_cli.ipc.control import WorkerUpdate

LEASE_S = 10
_RETRY_S = 0.5


class WorkerRegistration(Struct, frozen=True):
    worker: WorkerUpdate
    tokenizer_digest: str
    model_digest: str
    """Of all else that a frontend takes from its workers."""


class _Outages:
    """Says when one begins and when it ends."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.is_down = False

    async def note(self, error: EtcdError) -> None:
        if not self.is_down:
            self._say(f"Warning: {str(error).rstrip('.')}. Links stay up, and dyn keeps trying.")
        self.is_down = True
        await asyncio.sleep(_RETRY_S)

    def clear(self) -> None:
        if self.is_down:
            self._say("etcd answers again.")
        self.is_down = False


class RegistrationPublisher:
    def __init__(self, etcd: EtcdClient, say: Callable[[str], None]) -> None:
        self._etcd = etcd
        self._outages = _Outages(say)
        self._wanted: dict[str, WorkerRegistration] = {}
        self._stored: dict[str, WorkerRegistration] = {}
        self._lease: str | None = None
        self._news = asyncio.Event()
        self._has_tried = asyncio.Event()

    @property
    def is_current(self) -> bool:
        return not self._outages.is_down and self._stored == self._wanted

    async def tried(self) -> None:
        """Returns once etcd has all that was published, or is found to be away."""
        while not (self.is_current or self._outages.is_down):
            self._has_tried.clear()
            await self._has_tried.wait()

    def publish(self, listing: WorkerRegistration) -> None:
        self._wanted[listing.worker.id] = listing
        self._news.set()

    def withdraw(self, worker_id: str) -> None:
        self._wanted.pop(worker_id, None)
        self._news.set()

    async def run(self) -> NoReturn:
        try:
            while True:
                self._news.clear()
                try:
                    await self._catch_up()
                except EtcdError as error:
                    await self._outages.note(error)
                    continue
                finally:
                    self._has_tried.set()
                self._outages.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._news.wait(), LEASE_S / 4)
        finally:
            with suppress(EtcdError):  # then it expires
                if self._lease:
                    await self._etcd.revoke(self._lease)

    async def _catch_up(self) -> None:
        if not (self._lease and await self._etcd.renew(self._lease)):
            self._lease, self._stored = await self._etcd.grant(LEASE_S), {}
        for key, listing in list(self._wanted.items()):
            if self._stored.get(key) != listing:
                await self._etcd.put(key, msgspec.json.encode(listing), self._lease)
                self._stored[key] = listing
        for key in self._stored.keys() - self._wanted.keys():
            await self._etcd.delete(key)
            del self._stored[key]


class RegistrationWatcher:
    def __init__(self, etcd: EtcdClient, say: Callable[[str], None]) -> None:
        self.listings: dict[str, WorkerRegistration] = {}
        """The last that was seen, however long etcd has been away."""
        self.news = asyncio.Event()
        self._etcd = etcd
        self._say = say
        self._outages = _Outages(say)
        self._unreadable: set[str] = set()

    async def run(self) -> NoReturn:
        while True:
            try:
                entries, revision = await self._etcd.list()
                self._outages.clear()
                self._apply(dict.fromkeys(self.listings) | entries)
                async with aclosing(self._etcd.watch(revision)) as watch:
                    async for changes in watch:
                        self._apply(changes)
                await asyncio.sleep(_RETRY_S)
            except EtcdError as error:
                await self._outages.note(error)

    def _apply(self, changes: Changes) -> None:
        for key, value in changes.items():
            self.listings.pop(key, None)
            try:
                if value is not None:
                    self.listings[key] = msgspec.json.decode(value, type=WorkerRegistration)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if key not in self._unreadable:
                    self._say(f"Warning: etcd's entry {key!r} is no worker of this dyn: {error}.")
                self._unreadable.add(key)
        self.news.set()
