"""The `dyn frontend` side of discovery through etcd."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NoReturn

from msgspec.structs import replace

from dyn_cli.core.errors import DynError
from dyn_cli.core.tasks import task_group, wait_first
from dyn_cli.etcd.registrations import RegistrationWatcher, WorkerRegistration
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.discovery.local import LocalDirectory
from dyn_cli.launcher.models.remote import SAFE_NAME, fetch_model_from_worker

_RETRY_S = 1
_ADDRESS = re.compile(r"(tcp|tls)://([\w.-]+|\[[\da-fA-F:]+\]):(\d{1,5})", re.ASCII)


class EtcdWatcher:
    """Announces the workers that a `RegistrationWatcher` sees in etcd to the local frontends.

    A `dyn frontend` has no model files, so this class fetches each model from one of its workers.
    """

    def __init__(
        self, context: LaunchContext, registrations: RegistrationWatcher, directory: LocalDirectory
    ) -> None:
        self.synced = asyncio.Event()
        """Set once each model that was in etcd at the start has been loaded, or has failed to."""
        self._context = context
        self._registrations = registrations
        self._directory = directory
        self._model_sources: dict[str, WorkerRegistration] = {}
        """For each model, the worker that it was fetched from."""
        self._loading_models: set[str] = set()
        self._failed_models: set[str] = set()
        self._warnings: set[str] = set()

    async def run(self) -> None:
        """Follow etcd until cancelled."""
        await wait_first(self._registrations.run(), self._apply_changes())

    async def _apply_changes(self) -> NoReturn:
        changed = self._registrations.changed
        async with task_group() as tasks:
            while True:
                await changed.wait()
                changed.clear()
                entries = list(filter(self._validate, self._registrations.entries.values()))
                # Models load in tasks of their own, so that a silent worker delays no other model.
                for name, candidates in _find_outdated_models(self._model_sources, entries).items():
                    if name not in self._loading_models:
                        self._loading_models.add(name)
                        tasks.create_task(self._load_from_any(name, candidates))
                self._announce_workers(entries)
                if self._loading_models <= self._failed_models:
                    self.synced.set()

    def _announce_workers(self, entries: Sequence[WorkerRegistration]) -> None:
        usable = {}
        for entry in entries:
            source = self._model_sources.get(entry.worker.model)
            if source is None:
                continue
            if source.tokenizer_digest == entry.tokenizer_digest:
                usable[entry.worker.id] = entry.worker
            elif entry.worker.model not in self._loading_models:
                self._warn(entry, "its tokenizer differs from that of the model's other workers")
        directory = self._directory
        for update in usable.values():
            if directory.workers.get(update.id) != update:
                directory.announce(update)
        for update in list(directory.workers.values()):
            if update.id not in usable:
                directory.announce(replace(update, state="unlisted"))

    async def _load_from_any(self, name: str, candidates: Sequence[WorkerRegistration]) -> None:
        for entry in candidates:
            try:
                await self._load_model(entry)
                break
            except (DynError, OSError) as error:
                self._warn(entry, str(error) or "it does not respond")
        else:
            self._failed_models.add(name)
            await asyncio.sleep(_RETRY_S)
        self._loading_models.remove(name)
        self._registrations.changed.set()

    async def _load_model(self, entry: WorkerRegistration) -> None:
        context, name = self._context, entry.worker.model
        model = await fetch_model_from_worker(entry.worker, context.settings, context.run_dir)
        previous = self._model_sources.get(name)
        if previous and previous.tokenizer_digest != entry.tokenizer_digest:
            del self._model_sources[name]
            self._directory.remove_model(name)
        await self._directory.register_model(model)
        self._model_sources[name] = entry
        context.console.info(
            f"Serving {name!r}, with the tokenizer and settings of {entry.worker.id}."
        )

    def _validate(self, entry: WorkerRegistration) -> bool:
        """Return whether an entry is safe to use. A worker's id goes into headers and logs."""
        worker = entry.worker
        if not SAFE_NAME.fullmatch(worker.id):
            return False
        address = _ADDRESS.fullmatch(worker.address)
        if worker.state == "listening" and not (address and int(address[3]) < 2**16):
            self._warn(entry, f"its address {worker.address!r} is not valid")
            return False
        return True

    def _warn(self, entry: WorkerRegistration, reason: str) -> None:
        text = f"The worker {entry.worker.id} cannot be used: {reason.rstrip('.')}."
        if text not in self._warnings:
            self._warnings.add(text)
            self._context.console.warning(text)


def _find_outdated_models(
    sources: Mapping[str, WorkerRegistration], entries: Sequence[WorkerRegistration]
) -> dict[str, list[WorkerRegistration]]:
    """Return the models that must be fetched, each with the listening workers that have it.

    A loaded model stays as it is while any worker still has that version, so a rolling update
    switches over only once.
    """
    versions = set(map(_get_model_version, entries))
    current = {name for name, source in sources.items() if _get_model_version(source) in versions}
    candidates = defaultdict(list)
    for entry in entries:
        if entry.worker.state == "listening" and entry.worker.model not in current:
            candidates[entry.worker.model].append(entry)
    return candidates


def _get_model_version(entry: WorkerRegistration) -> tuple[str, str, str]:
    return entry.worker.model, entry.tokenizer_digest, entry.model_digest
