"""The models that a frontend serves, and the look-up of a model by name."""

import asyncio
import time
from dataclasses import dataclass, field

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.errors import InvalidRequest, ServiceUnavailable, UnknownModel
from dyn_cli.core.model_card import ModelCard
from dyn_cli.core.model_tasks import ModelTask
from dyn_cli.frontend.models.preprocessing import AsyncPreprocessor
from dyn_cli.frontend.models.roster import WorkerRoster
from dyn_cli.frontend.models.worker_client import WorkerClient
from dyn_cli.ipc.control import ModelOnDemand, ModelSpec
from dyn_cli.ipc.status import ModelState, compute_model_state
from dyn_cli.router.router import KvRouter

_USES_BY_TASK: dict[ModelTask, str] = {
    "generate": "a text generation model. Use /v1/chat/completions or /v1/completions",
    "embed": "an embedding model. Use /v1/embeddings",
    "classify": "a classifier or reranker. Use /v1/rerank, /score or /classify",
    "transcribe": "a speech recognition model. Use /v1/audio/transcriptions",
}


@dataclass(slots=True, eq=False)
class ServedModel:
    """One model with its preprocessor, its router and its workers."""

    spec: ModelSpec
    preprocessor: AsyncPreprocessor
    router: KvRouter
    workers: dict[str, WorkerClient] = field(default_factory=dict)
    has_lost_workers: bool = False
    """Whether the model had workers, and the last of them has been removed."""
    on_demand: ModelOnDemand | None = None
    """Set for a model that the launcher loads when a request waits for it."""
    resumed: asyncio.Event | None = None
    """Set while new requests must wait before they are tokenized. They wait for this event."""
    created: int = field(default_factory=lambda: int(time.time()))
    _roster: WorkerRoster | None = None

    @property
    def card(self) -> ModelCard:
        return self.spec.card

    @property
    def is_abandoned(self) -> bool:
        return self.has_lost_workers and not self.on_demand

    @property
    def is_loadable(self) -> bool:
        """Whether a request may wait for the launcher to start a worker."""
        return bool(self.on_demand) and all(w.state != "parked" for w in self.roster.generating)

    @property
    def roster(self) -> WorkerRoster:
        self._roster = self._roster or WorkerRoster(self.workers.values())
        return self._roster

    def discard_roster(self) -> None:
        """Note that a worker has been added, removed or changed."""
        self._roster = None

    @property
    def state(self) -> ModelState:
        workers = self.roster.generating
        if self.on_demand and not workers:
            return "unavailable" if self.on_demand.failure else "asleep"
        state = _summarize_states(workers)
        prefill_state = _summarize_states(self.roster.prefilling)
        if state == "ready" and all(w.engine and w.engine.needs_handoff for w in workers):
            return "asleep" if self.on_demand and not self.roster.prefilling else prefill_state
        is_parked = any(worker.state == "parked" for worker in self.roster.prefilling)
        return "degraded" if state == "ready" and is_parked else state

    @property
    def engines(self) -> list[EngineInfo]:
        """The usable workers' distinct engines. Raises `ServiceUnavailable` if there is none."""
        if self.roster.serving_engines:
            return self.roster.serving_engines
        if self.on_demand and self.on_demand.engine and self.is_loadable:
            return [self.on_demand.engine]
        states = ", ".join(f"{worker.id} is {worker.state}" for worker in self.workers.values())
        raise ServiceUnavailable(
            f"No worker can serve {self.card.name}: {states or 'none has started'}."
        )

    @property
    def task(self) -> ModelTask:
        """The job that the model's engines do. It is the card's until one has started."""
        return next((engine.task for engine in self._list_known_engines()), self.card.task)

    @property
    def adapters(self) -> list[str]:
        """The LoRA adapters' names. Workers that are down count, so clients get 503 and not 404."""
        engines = self._list_known_engines()
        return list(dict.fromkeys(name for engine in engines for name in engine.adapters))

    @property
    def names(self) -> list[str]:
        """Every name that selects this model in a request."""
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

    def _list_known_engines(self) -> list[EngineInfo]:
        standby = self.on_demand and self.on_demand.engine
        return self.roster.known_engines or ([standby] if standby else [])


def _summarize_states(workers: list[WorkerClient]) -> ModelState:
    return compute_model_state([(worker.state, bool(worker.engine)) for worker in workers])


@dataclass(slots=True)
class ModelRegistry:
    """All of a frontend's models. `ModelManager` changes it, and everything else reads it."""

    models: list[ServedModel] = field(default_factory=list)
    """The first is the default model."""
    is_draining: bool = False

    @property
    def workers(self) -> list[WorkerClient]:
        return [worker for model in self.models for worker in model.workers.values()]

    def list_servable(self) -> list[ServedModel]:
        """Return the models that have a usable worker, or raise `ServiceUnavailable` if none do."""
        if self.is_draining:
            raise ServiceUnavailable("The server is shutting down.")
        models = [model for model in self.models if model.roster.usable or model.is_loadable]
        if models:
            return models
        if all(worker.state == "starting" for worker in self.workers):
            raise ServiceUnavailable(
                "The server is still starting, or has no worker; its log says which. /health "
                "returns 200 once it can serve."
            )
        raise ServiceUnavailable("No worker can serve. /dyn/status shows the workers' states.")

    def check_health(self) -> None:
        """Raise `ServiceUnavailable` unless some worker could start a request now."""
        if any(model.is_loadable for model in self.list_servable()):
            return
        if not any(model.state in ("ready", "degraded") for model in self.models):
            raise ServiceUnavailable("Every worker is restarting. Requests wait until one is back.")

    def find(self, name: str | None) -> ServedModel:
        """Return the model that has this name or LoRA adapter. No name gives the default model."""
        self.list_servable()
        models = [model for model in self.models if not model.is_abandoned]
        if not name:  # even while the default model is down: another must not respond in its place
            return models[0]
        for model in models:
            if name in model.card.names or name in model.adapters:
                return model
        served = ", ".join(known for model in models for known in model.names)
        raise UnknownModel(f"The model {name!r} is not served here. Use one of: {served}.", "model")

    def find_for(self, tasks: ModelTask | tuple[ModelTask, ...], name: str | None) -> ServedModel:
        """Do as `find` does, for a route that needs one of `tasks`. The first is preferred.

        No name gives the first model that suits the route.
        """
        tasks = (tasks,) if isinstance(tasks, str) else tasks
        model = self.find(name)
        if not name and model.task != tasks[0]:
            models = [each for each in self.models if not each.is_abandoned]
            model = next((each for task in tasks for each in models if each.task == task), model)
        if model.task not in tasks:
            raise InvalidRequest(
                f"{name or model.card.name} is {_USES_BY_TASK[model.task]} for it.", "model"
            )
        return model
