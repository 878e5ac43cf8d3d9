"""The `dyn worker` side of discovery through etcd."""

import hashlib
from collections.abc import Sequence

import msgspec

from dyn_cli.etcd.registrations import RegistrationPublisher, WorkerRegistration
from dyn_cli.ipc.control import ModelSpec, WorkerUpdate
from dyn_cli.launcher.planning.compatibility import list_shared_properties


class EtcdPublisher:
    """A `WorkerDirectory` that registers the workers in etcd.

    This class decides what each registration says, and `RegistrationPublisher` writes it to etcd.
    A worker stays registered while it restarts, so that frontends can hold requests for it.
    """

    def __init__(self, registrations: RegistrationPublisher) -> None:
        self.models: dict[str, ModelSpec] = {}
        self.workers: dict[str, WorkerUpdate] = {}
        self._registrations = registrations

    async def register_model(self, model: ModelSpec) -> None:
        """Record the model, and republish the workers, whose entries hold its digests."""
        self.models[model.card.name] = model
        for update in list(self.workers.values()):
            self.announce(update)

    def retain_models(self, names: Sequence[str]) -> None:
        """Forget the other models. Each `dyn frontend` picks its default model by itself."""
        self.models = {name: self.models[name] for name in names}

    def announce(self, update: WorkerUpdate) -> None:
        self.workers[update.id] = update
        if update.state == "removed":
            del self.workers[update.id]
            self._registrations.withdraw(update.id)
            return
        model = self.models[update.model]
        properties = msgspec.json.encode(list_shared_properties(model), order="deterministic")
        model_digest = hashlib.sha256(properties).hexdigest()
        self._registrations.publish(
            WorkerRegistration(update, model.card.tokenizer_digest, model_digest)
        )

    async def wait_until_routable(self, worker_id: str) -> None:
        """Wait only for etcd, because the cluster may have no frontend yet."""
        await self._registrations.flush()
