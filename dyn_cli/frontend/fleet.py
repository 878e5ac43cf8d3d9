"""The models that a frontend serves, each with its preprocessor, router and workers."""

import time
from dataclasses import dataclass, field

from dyn_cli.core.card import ModelCard
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import Unavailable, UnknownModel
from dyn_cli.frontend.preprocessing import Preprocessing
from dyn_cli.frontend.worker_link import WorkerLink
from dyn_cli.link.control import ServeModel
from dyn_cli.router.router import Router


@dataclass(slots=True)
class ServedModel:
    plan: ServeModel
    preprocessing: Preprocessing
    router: Router
    workers: dict[str, WorkerLink] = field(default_factory=dict)
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def card(self) -> ModelCard:
        return self.plan.card

    @property
    def ready_workers(self) -> list[WorkerLink]:
        return [worker for worker in self.workers.values() if worker.state == "ready"]

    @property
    def engines(self) -> list[EngineInfo]:
        """Of the workers that can serve. There is at least one, or this raises."""
        if engines := [worker.engine for worker in self.ready_workers if worker.engine]:
            return engines
        states = ", ".join(f"{worker.id} is {worker.state}" for worker in self.workers.values())
        raise Unavailable(f"No worker can serve {self.card.name}: {states or 'none has started'}.")

    @property
    def adapters(self) -> list[str]:
        """Also those of workers that are down, so that a client gets a 503 and not a 404."""
        engines = filter(None, (worker.engine for worker in self.workers.values()))
        return list(dict.fromkeys(name for engine in engines for name in engine.adapters))

    @property
    def names(self) -> list[str]:
        return [*self.card.names, *self.adapters]

    @property
    def context_length(self) -> int:
        return min(engine.context_length for engine in self.engines)

    @property
    def vocab_size(self) -> int:
        return min(engine.vocab_size for engine in self.engines)


@dataclass(slots=True)
class Fleet:
    models: list[ServedModel] = field(default_factory=list)
    draining: bool = False

    @property
    def workers(self) -> list[WorkerLink]:
        return [worker for model in self.models for worker in model.workers.values()]

    def servable(self) -> list[ServedModel]:
        """The models that a request would get an answer from. Raises if there is none."""
        if self.draining:
            raise Unavailable("The server is shutting down.")
        if models := [model for model in self.models if model.ready_workers]:
            return models
        if all(worker.state == "starting" for worker in self.workers):
            raise Unavailable(
                "The server is still starting. /health answers 200 once it can serve."
            )
        raise Unavailable("No worker can serve. /dyn/status shows their states.")

    def find(self, name: str | None) -> ServedModel:
        """A request that names no model gets the first."""
        servable = self.servable()
        if not name:
            return servable[0]
        for model in self.models:
            if name in model.card.names or name in model.adapters:
                return model
        served = ", ".join(known for model in self.models for known in model.names)
        raise UnknownModel(f"The model {name!r} is not served here. Use one of: {served}.", "model")
