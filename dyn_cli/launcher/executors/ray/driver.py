"""The Ray driver: a child of the launcher that stands in for a worker or probe on the cluster.

The driver joins an existing cluster, and never starts one.
"""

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
from dyn_cli.ipc.control import ProcessFailed, StartupPhase
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.launcher.executors.ray.actor import RayWorkerActor
from dyn_cli.launcher.executors.ray.job import ActorEvent, ActorFinished, RayJob
from dyn_cli.worker.jobs import ProbeJob

_CONNECT_TIMEOUT_S = 10


def main(job: RayJob, parent: ParentConnection) -> None:
    """Place an actor, and relay between it and the launcher until its work ends."""
    ray = _join_cluster(job.address)
    strategies, group = ray.util.scheduling_strategies, None
    try:
        if isinstance(job.work, ProbeJob):
            node = max(_list_live_nodes(ray), key=lambda node: node["Resources"].get("GPU", 0))
            gpus = int(node["Resources"].get("GPU", 0))
            job = replace(job, work=replace(job.work, visible_gpus=gpus))
            strategy = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            options = {"num_cpus": 0, "scheduling_strategy": strategy}
        else:
            parent.report(StartupPhase("waiting for room on the cluster"))
            group, node = _reserve_placement_group(ray, job)
            strategy = strategies.PlacementGroupSchedulingStrategy(group)
            options = {"num_cpus": 1, "num_gpus": job.gpus, "scheduling_strategy": strategy}
        address = node["NodeManagerAddress"]
        parent.report(StartupPhase(f"placed on {address}, node {node['NodeID'][:8]}"))
        actor = ray.remote(RayWorkerActor).options(**options).remote()
        asyncio.run(_relay(actor, actor.run.remote(msgspec.msgpack.encode(job), address), parent))
    except ray.exceptions.RayError as error:
        if "No module named 'dyn_cli" in str(error):  # Ray passes on only the error's text
            raise ConfigError(
                "dyn is not installed on a node of the Ray cluster. Install it in Ray's "
                "environment on every node."
            ) from error
        raise LaunchError(f"its Ray node or actor was lost ({type(error).__name__})") from error
    finally:
        if group:  # Ray would remove it too, but later, and a restarted worker would have to wait
            ray.util.remove_placement_group(group)


def _join_cluster(address: str) -> Any:
    """Connect to the cluster, and return the `ray` module."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
        import ray.util.scheduling_strategies
    except ImportError as error:
        raise ConfigError(
            f"--dyn-ray needs Ray. Run `{sys.executable} -m pip install ray`."
        ) from error
    try:
        if address != "auto":  # Ray itself would retry a wrong address for many minutes
            url = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((url.hostname, url.port or 0), _CONNECT_TIMEOUT_S).close()
        ray.init(address, log_to_driver=False, logging_level="error")
    except (OSError, RuntimeError, ValueError) as error:
        raise LaunchError(
            f"cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Start one with "
            "`ray start`, and run dyn on one of its nodes"
        ) from error
    return ray


def _list_live_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _reserve_placement_group(ray: Any, job: RayJob) -> tuple[Any, dict[str, Any]]:
    """Reserve a worker's resources on one node, and return the placement group and the node."""
    needs = {"CPU": 1, "GPU": job.gpus} if job.gpus else {"CPU": 1}
    group = ray.util.placement_group([needs], strategy="STRICT_PACK")
    if group.wait(job.placement_timeout_s):
        node_id = ray.util.placement_group_table(group)["bundles_to_node_id"][0]
        return group, next(node for node in ray.nodes() if node["NodeID"] == node_id)
    ray.util.remove_placement_group(group)
    free, nodes = ray.available_resources(), [node["Resources"] for node in _list_live_nodes(ray)]
    needed = " and ".join(f"{count} {kind}" for kind, count in needs.items())
    available = "; ".join(
        f"{free.get(kind, 0):g} of {sum(node.get(kind, 0) for node in nodes):g} {kind}s are free, "
        f"and the largest node has {max(node.get(kind, 0) for node in nodes):g}"
        for kind in needs
    )
    raise ConfigError(
        f"The Ray cluster has no room for a worker, which needs {needed} on one node: {available}. "
        "Add nodes or lower --dyn-workers. If the cluster autoscales, raise "
        "--dyn-placement-timeout."
    )


async def _relay(actor: Any, run_result: Any, parent: ParentConnection) -> None:
    """Pass the actor's events to the launcher, and the launcher's `Drain` to the actor."""

    async def forward_events() -> None:
        while True:
            encoded = await actor.poll_events.remote()
            for event in msgspec.msgpack.decode(encoded, type=list[ActorEvent]):
                match event:
                    case ProcessFailed(failure):
                        raise failure.to_error()
                    case ActorFinished():
                        return
                    case report:
                        parent.report(report)

    async def raise_if_actor_crashes() -> None:
        await run_result
        await asyncio.Future()  # `forward_events` still has the last events to pass on

    await wait_first(
        forward_events(),
        raise_if_actor_crashes(),
        parent.receive_commands(lambda _drain: actor.drain.remote()),
    )


if __name__ == "__main__":
    run_child(RayJob, main)
