"""The child that stands in for a worker, or a probe, on a Ray cluster. It never starts one."""

import asyncio
import os
import socket
import sys
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.admin import LogLine
from dyn_cli.ipc.control import ProcessFailed, StartupPhase
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.launcher.executors.ray.actor import Ended, News, RayWorkerActor
from dyn_cli.launcher.executors.ray.job import RayJob
from dyn_cli.worker.jobs import ProbeJob

_CONNECT_S = 10


def main(job: RayJob, parent: ParentConnection) -> None:
    ray = _join(job.address)
    group = None
    try:
        if isinstance(job.work, ProbeJob):
            node = max(_nodes(ray), key=lambda node: node["Resources"].get("GPU", 0))
            gpus = int(node["Resources"].get("GPU", 0))
            job = replace(job, work=replace(job.work, visible_gpus=gpus))
            where = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                node["NodeID"], False
            )
            options = {"num_cpus": 0, "scheduling_strategy": where}
        else:
            parent.report(StartupPhase("waiting for room on the cluster"))
            group, node = _reserve(ray, job)
            where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
            options = {"num_cpus": 1, "num_gpus": job.gpus, "scheduling_strategy": where}
        address = node["NodeManagerAddress"]
        parent.report(StartupPhase(f"placed on {address}, node {node['NodeID'][:8]}"))
        host = ray.remote(RayWorkerActor).options(**options).remote()
        asyncio.run(_relay(host, host.run.remote(msgspec.msgpack.encode(job), address), parent))
    except ray.exceptions.RayError as error:
        if "No module named 'dyn_cli" in str(error):  # Ray passes only the text on
            raise ConfigError("A node lacks dyn. Install it beside Ray on every node.") from error
        raise LaunchError(f"its node or actor was lost ({type(error).__name__})") from error
    finally:
        if group:  # Ray would too, and a successor would have to wait for that
            ray.util.remove_placement_group(group)


def _join(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
        import ray.util.scheduling_strategies
    except ImportError as error:
        raise ConfigError(f"--dyn-ray needs Ray: `{sys.executable} -m pip install ray`.") from error
    try:
        if address != "auto":  # Ray itself would try for many minutes
            url = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), _CONNECT_S).close()
        ray.init(address, log_to_driver=False, logging_level="error")
    except (OSError, RuntimeError, ValueError) as error:
        raise LaunchError(
            f"cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Start one with "
            "`ray start`, and run dyn on one of its nodes"
        ) from error
    return ray


def _nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _reserve(ray: Any, job: RayJob) -> tuple[Any, dict[str, Any]]:
    """A placement group on one node, and that node."""
    needs = {"CPU": 1, "GPU": job.gpus} if job.gpus else {"CPU": 1}
    group = ray.util.placement_group([needs], strategy="STRICT_PACK")
    if group.wait(job.placement_timeout_s):
        node_id = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
        return group, next(node for node in ray.nodes() if node["NodeID"] == node_id)
    ray.util.remove_placement_group(group)
    free, nodes = ray.available_resources(), [node["Resources"] for node in _nodes(ray)]
    has = "; ".join(
        f"{free.get(kind, 0):g} of {sum(node.get(kind, 0) for node in nodes):g} {kind}s are free, "
        f"and the largest node has {max(node.get(kind, 0) for node in nodes):g}"
        for kind in needs
    )
    raise ConfigError(
        f"The Ray cluster has no room for a worker, which needs "
        f"{' and '.join(f'{count} {kind}' for kind, count in needs.items())} on one node: {has}. "
        "Add nodes or lower --dyn-workers; if it scales by itself, raise --dyn-placement-timeout."
    )


async def _relay(host: Any, running: Any, parent: ParentConnection) -> None:
    async def pass_on() -> None:
        while True:
            for news in msgspec.msgpack.decode(await host.news.remote(), type=list[News]):
                match news:
                    case LogLine(_, text):
                        print(text, flush=True)
                    case ProcessFailed(failure):
                        raise failure.error()
                    case Ended():
                        return
                    case report:
                        parent.report(report)

    async def surface_a_crash() -> None:
        await running
        await asyncio.Future()  # its last news is still to be passed on

    await wait_first(
        pass_on(), surface_a_crash(), parent.follow(lambda _drain: host.drain.remote())
    )


if __name__ == "__main__":
    run_child(RayJob, main)
