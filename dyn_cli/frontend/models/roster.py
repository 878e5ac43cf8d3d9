"""The views of a model's workers that every request needs, which must not cost a pass each time."""

from collections.abc import Iterable
from functools import cached_property

from dyn_cli.core.engine import EngineInfo
from dyn_cli.core.routing import RouteTarget
from dyn_cli.frontend.models.worker_client import WorkerClient


class WorkerRoster:
    """A model's workers, between two changes of their states or engines. Do not change its lists.

    The lists of engines have one entry for each distinct configuration, so they are short.
    """

    def __init__(self, workers: Iterable[WorkerClient]) -> None:
        self._workers = list(workers)

    @cached_property
    def generating(self) -> list[WorkerClient]:
        """The workers to which requests are routed: all but the prefill workers."""
        return [worker for worker in self._workers if worker.role != "prefill"]

    @cached_property
    def prefilling(self) -> list[WorkerClient]:
        return [worker for worker in self._workers if worker.role == "prefill"]

    @cached_property
    def usable(self) -> list[WorkerClient]:
        """The generating workers that serve now, or that have served and are being restarted."""
        return [worker for worker in self.generating if worker.engine and worker.state != "parked"]

    @cached_property
    def ready_targets(self) -> list[RouteTarget]:
        return [target for w in self.usable if w.state == "ready" for target in w.targets]

    @cached_property
    def serving_engines(self) -> list[EngineInfo]:
        """The engines of the usable workers and of their prefill workers."""
        return _list_engines(self.usable + self.prefilling) if self.usable else []

    @cached_property
    def known_engines(self) -> list[EngineInfo]:
        """The engines of all workers, even of parked ones."""
        return _list_engines(self._workers)

    @cached_property
    def first_release_worker(self) -> WorkerClient | None:
        """Any worker that runs dyn 0.1.0."""
        return next((worker for worker in self._workers if worker.is_first_release), None)


def _list_engines(workers: Iterable[WorkerClient]) -> list[EngineInfo]:
    return list({worker.engine_key: worker.engine for worker in workers if worker.engine}.values())
