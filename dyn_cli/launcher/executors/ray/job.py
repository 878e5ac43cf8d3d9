"""What a driver is asked to have run on the cluster."""

from pathlib import Path

from msgspec import Struct

from dyn_cli import __version__
from dyn_cli.config.settings import ServerSettings
from dyn_cli.core.backend import Probe
from dyn_cli.launcher.models.download_job import FetchJob
from dyn_cli.launcher.models.source import local_folder
from dyn_cli.launcher.planning.pools import PoolPlan
from dyn_cli.worker.jobs import ProbeJob, WorkerJob

RAY_MODULE = "dyn_cli.launcher.executors.ray.driver"


class RayJob(Struct, frozen=True, kw_only=True):
    address: str
    version: str
    placement_timeout_s: float
    gpus: int
    python: str | None
    work: ProbeJob | WorkerJob
    downloads: dict[str, FetchJob]
    """By the folder that it has on the launcher's host. Other folders must be on every node."""


def ray_job(
    settings: ServerSettings, pool: PoolPlan, work: ProbeJob | WorkerJob, probe: Probe
) -> RayJob:
    assert settings.cluster
    assert settings.ray
    own, downloads = pool.settings, {}
    if isinstance(work, WorkerJob):
        for folder, name, weights in (
            (work.card.tokenizer_dir, own.tokenizer or own.model, ()),
            (work.card.model_dir, own.model, probe.weights),
        ):
            if not local_folder(name):
                downloads[folder] = FetchJob(
                    repo=name,
                    revision=Path(folder).name,  # the commit
                    cache_dir=own.download_dir,
                    with_code=own.trust_remote_code,
                    weights=weights,
                    token=own.hf_token,
                )
    return RayJob(
        address=settings.ray,
        version=__version__,
        placement_timeout_s=settings.cluster.placement_timeout_s,
        gpus=probe.gpus_per_worker,
        python=own.python,
        work=work,
        downloads=downloads,
    )
