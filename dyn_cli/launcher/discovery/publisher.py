"""The audience of `dyn worker`: it lists the workers in etcd."""

import asyncio
import hashlib
from typing import NoReturn

import msgspec

from dyn_cli.core.tasks import TaskSet
from dyn_cli.etcd.registrations import RegistrationPublisher, WorkerRegistration
from dyn_cli.ipc.control import ModelSpec, WorkerUpdate
from dyn_cli.launcher.planning.compatibility import shared_facts


class EtcdPublisher:
    """A worker stays listed while it restarts, so that requests can wait for it."""

    def __init__(self, publisher: RegistrationPublisher, tasks: TaskSet) -> None:
        self.models: dict[str, ModelSpec] = {}
        self._publisher = publisher
        self._tasks = tasks
        self.workers: dict[str, WorkerUpdate] = {}

    @property
    def is_informed(self) -> bool:
        return self._publisher.is_current

    async def start(self) -> None:
        self._publishing = self._tasks.start(self._publisher.run())

    async def keep(self) -> NoReturn:
        await asyncio.shield(self._publishing)
        raise AssertionError("it runs for ever")

    first_death = keep

    async def stop(self, timeout_s: float) -> None:
        """Frontends hear on their links that a worker drains."""

    async def serve_model(self, plan: ModelSpec) -> None:
        self.models[plan.card.name] = plan
        for update in list(self.workers.values()):
            self.announce(update)

    def drop_model(self, name: str) -> None:
        del self.models[name]

    def put_first(self, name: str) -> None:
        """A fleet's frontends order its models as they find them."""

    def announce(self, update: WorkerUpdate) -> None:
        self.workers[update.id] = update
        if update.state == "removed":
            del self.workers[update.id]
            self._publisher.withdraw(update.id)
        else:
            model = self.models[update.model]
            facts = msgspec.json.encode(shared_facts(model), order="deterministic")
            digests = model.card.tokenizer_digest, hashlib.sha256(facts).hexdigest()
            self._publisher.publish(WorkerRegistration(update, *digests))

    async def linked(self, worker_id: str) -> None:
        await self._publisher.tried()  # and no longer, since there may be no frontend yet
