"""The launcher's side of running workers on Ray."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path

from dyn_cli import __version__
from dyn_cli.core.backend import Probe
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.control import ProbeResult, StartupPhase
from dyn_cli.launcher.context import LaunchContext
from dyn_cli.launcher.devices.allocator import UNRESTRICTED
from dyn_cli.launcher.devices.gpu_request import GpuRequest, count_gpus_per_node
from dyn_cli.launcher.executors.base import WorkerSlot, count_host_tier_parts
from dyn_cli.launcher.executors.ray.job import RayJob
from dyn_cli.launcher.models.source import build_download_job, find_local_directory
from dyn_cli.launcher.models.weight_files import DownloadJob
from dyn_cli.launcher.planning.interpreter import Interpreter
from dyn_cli.launcher.planning.pools import DesiredReplicas, PoolPlan, PreparedPool
from dyn_cli.process.child import ChildProcess
from dyn_cli.worker.jobs import ProbeJob, WorkerJob

_DRIVER_MODULE = "dyn_cli.launcher.executors.ray.driver"


class RayExecutor:
    """An `Executor` that lets Ray choose each worker's node and GPUs."""

    is_local = False
    takes_commands = False

    def __init__(self, context: LaunchContext, address: str, placement_timeout_s: float) -> None:
        self._context = context
        self._address = address
        self._placement_timeout_s = placement_timeout_s
        self._slots: list[WorkerSlot] = []

    async def check_host(self) -> None:
        """Check nothing, because Ray chooses each worker's host only when the worker starts."""

    def find_interpreter(self, pool: PoolPlan) -> Interpreter:
        """Fall back on dyn's own interpreter, since `--dyn-python` may exist only on the nodes.

        On this machine, the interpreter runs at most a preprocessor.
        """
        try:
            return Interpreter.find(pool.settings.python)
        except ConfigError:
            return Interpreter.find(None)

    async def start_early(self, pools: Sequence[PoolPlan], pythons: Sequence[Interpreter]) -> None:
        """Do nothing, since Ray needs the probe's result to place a worker."""

    async def probe(self, pool: PoolPlan, python: Interpreter) -> tuple[Probe, GpuRequest]:
        # The driver fills in `visible_gpus` from the node that it picks.
        work = ProbeJob(backend=pool.backend.name, engine_args=pool.user_args, visible_gpus=0)
        job = self._build_job(pool, work, gpus=0, downloads={})
        result = await self._context.processes.run_job("ray", _DRIVER_MODULE, job, ProbeResult)
        if result.probe.devices:
            raise ConfigError(
                f"{result.probe.devices_flag} cannot be combined with --dyn-ray, because Ray "
                "chooses each worker's GPUs. Remove one of them."
            )
        count_gpus_per_node(pool.settings, result.probe)
        return result.probe, GpuRequest(pool.settings.name, 0)

    def check_capacity(self, desired: DesiredReplicas) -> None:
        """Accept any number of workers, because the cluster may grow while they wait for room."""

    async def fetch_weights(self, pool: PreparedPool) -> None:
        """Download nothing here, because each node downloads the weights for its own worker."""

    def find_blocker(
        self, pool: PreparedPool, desired: DesiredReplicas, surplus: Sequence[WorkerSlot]
    ) -> WorkerSlot | None:
        """Never run more workers than desired, since the cluster may have no spare GPUs."""
        return None if len(self._slots) < sum(desired.values()) else surplus[0]

    def has_room(self, pool: PreparedPool, current: DesiredReplicas) -> bool:
        """Always ask Ray, because a worker that waits for a GPU is what makes it add a node."""
        return True

    def is_in_the_way(self, slot: WorkerSlot, pool: PreparedPool, current: DesiredReplicas) -> bool:
        return False

    async def keep_spares(self, pools: Sequence[PreparedPool], current: DesiredReplicas) -> None:
        """Do nothing, since a worker's node is not known in advance."""

    def list_oversized(self, desired: DesiredReplicas) -> list[WorkerSlot]:
        return []

    def list_undersized(self, desired: DesiredReplicas) -> list[WorkerSlot]:
        return []

    def reserve(
        self, pool: PreparedPool, desired: DesiredReplicas, replaces: WorkerSlot | None
    ) -> WorkerSlot:
        slot = WorkerSlot(pool, UNRESTRICTED, count_host_tier_parts(desired, self._slots))
        self._slots.append(slot)
        return slot

    @asynccontextmanager
    async def start_worker(self, slot: WorkerSlot, job: WorkerJob) -> AsyncIterator[ChildProcess]:
        pool = slot.pool
        self._context.console.show_phase(job.id, StartupPhase("starting"))
        gpus = count_gpus_per_node(pool.plan.settings, pool.probe)
        ray_job = self._build_job(pool.plan, job, gpus, _list_downloads(pool))
        yield await self._context.processes.spawn(job.id, _DRIVER_MODULE, ray_job)

    def lock_gpus(self, slot: WorkerSlot, name: str) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # Workers on Ray share no GPU.

    def release(self, slot: WorkerSlot, *, is_asleep: bool = False) -> None:
        self._slots.remove(slot)

    def begin_shutdown(self) -> None:
        pass

    def _build_job(
        self,
        pool: PoolPlan,
        work: ProbeJob | WorkerJob,
        gpus: int,
        downloads: dict[str, DownloadJob],
    ) -> RayJob:
        return RayJob(
            address=self._address,
            version=__version__,
            placement_timeout_s=self._placement_timeout_s,
            gpus=gpus,
            num_nodes=pool.settings.nodes.count,
            python=pool.settings.python,
            work=work,
            downloads=downloads,
        )


def _list_downloads(pool: PreparedPool) -> dict[str, DownloadJob]:
    """Return the downloads that give a node the same commits as this machine has."""
    settings, downloads = pool.plan.settings, {}
    # The model comes last, so that its weights are downloaded if both share a directory.
    for directory, name, weights in (
        (pool.card.tokenizer_dir, settings.tokenizer or settings.model, ()),
        (pool.card.model_dir, settings.model, pool.probe.weights),
    ):
        if not find_local_directory(name):
            commit = Path(directory).name
            downloads[directory] = build_download_job(settings, name, commit, weights)
    return downloads
