"""The models that a frontend serves, each with its preprocessor, router and workers."""

import time
from collections import Counter
from dataclasses import dataclass, field

from dyn_cli.config.limits import FaultToleranceSettings
from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import ServiceUnavailable, UnknownModel
from dyn_cli.core.model_card import ModelCard
from dyn_cli.frontend.models.preprocessing import Preprocessing
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.frontend.serving.admission import AdmissionQueue
from dyn_cli.frontend.serving.poison import PoisonRequestDetector
from dyn_cli.frontend.serving.waiting import WaitingRoom
from dyn_cli.ipc.control import ModelSpec
from dyn_cli.router.router import KvRouter


@dataclass(slots=True, eq=False)
class ServedModel:
    plan: ModelSpec
    preprocessing: Preprocessing
    router: KvRouter
    fault_tolerance: FaultToleranceSettings
    waiting: WaitingRoom
    suspects: PoisonRequestDetector
    moves: Counter[str] = field(default_factory=lambda: Counter(crash=0, drain=0))
    workers: dict[str, WorkerClient] = field(default_factory=dict)
    is_abandoned: bool = False
    """It had workers, and the last one has gone for good."""
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def card(self) -> ModelCard:
        return self.plan.card

    @property
    def able_workers(self) -> list[WorkerClient]:
        """Those that serve, or that have served and will be back."""
        return [w for w in self.workers.values() if w.engine and w.state != "parked"]

    @property
    def engines(self) -> list[EngineInfo]:
        """Of the able workers. There is at least one, or this raises."""
        if engines := [worker.engine for worker in self.able_workers if worker.engine]:
            return engines
        states = ", ".join(f"{worker.id} is {worker.state}" for worker in self.workers.values())
        raise ServiceUnavailable(
            f"No worker can serve {self.card.name}: {states or 'none has started'}."
        )

    def reconsider(self) -> None:
        """Call when a worker has come, or gone for good."""
        self.waiting.call_all()
        for worker in self.workers.values():
            worker.evacuate()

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
    def max_prompt_tokens(self) -> int:
        limits = filter(None, (engine.max_prompt_tokens for engine in self.engines))
        return min([self.context_length - 1, *limits])

    @property
    def vocab_size(self) -> int:
        return min(engine.vocab_size for engine in self.engines)


@dataclass(slots=True)
class ModelRegistry:
    queue: AdmissionQueue
    models: list[ServedModel] = field(default_factory=list)
    draining: bool = False

    @property
    def workers(self) -> list[WorkerClient]:
        return [worker for model in self.models for worker in model.workers.values()]

    def servable(self) -> list[ServedModel]:
        """The models that would answer, perhaps after a restart. Raises if there is none."""
        if self.draining:
            raise ServiceUnavailable("The server is shutting down.")
        if models := [model for model in self.models if model.able_workers]:
            return models
        if all(worker.state == "starting" for worker in self.workers):
            raise ServiceUnavailable(
                "The server is still starting, or has no worker; its log says which. /health "
                "answers 200 once it can serve."
            )
        raise ServiceUnavailable("No worker can serve. /dyn/status shows their states.")

    def check_health(self) -> None:
        self.servable()
        if not any(worker.state == "ready" for worker in self.workers):
            raise ServiceUnavailable("Every worker is restarting, and requests wait for them.")

    def find(self, name: str | None) -> ServedModel:
        """A request that names no model gets the first."""
        self.servable()
        models = [model for model in self.models if not model.is_abandoned]
        if not name:  # and never another in its place, while it is down
            return models[0]
        for model in models:
            if name in model.card.names or name in model.adapters:
                return model
        served = ", ".join(known for model in models for known in model.names)
        raise UnknownModel(f"The model {name!r} is not served here. Use one of: {served}.", "model")
