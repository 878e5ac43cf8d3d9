"""The Ray driver: a child of the launcher that stands in for a worker or probe on the cluster.

The driver joins an existing cluster, and never starts one.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from dyn_cli.core.errors import ConfigError, LaunchError
from dyn_cli.core.nodes import EngineNode
from dyn_cli.core.tasks import wait_first
from dyn_cli.ipc.control import ChildReport, LogMessage, ProcessFailed, StartupPhase
from dyn_cli.ipc.parent import ParentConnection, run_child
from dyn_cli.launcher.executors.ray.actor import RayWorkerActor
from dyn_cli.launcher.executors.ray.job import ActorEvent, ActorFinished, RayJob
from dyn_cli.worker.jobs import ProbeJob

_CONNECT_TIMEOUT_S = 10


def main(job: RayJob, parent: ParentConnection) -> None:
    """Place an actor on each node of the job, and relay between them and the launcher."""
    ray = _join_cluster(job.address)
    strategies, group = ray.util.scheduling_strategies, None
    try:
        if isinstance(job.work, ProbeJob):
            node = max(_list_live_nodes(ray), key=lambda node: node["Resources"].get("GPU", 0))
            gpus = int(node["Resources"].get("GPU", 0))
            job = replace(job, work=replace(job.work, visible_gpus=gpus))
            strategy = strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            nodes, options = [node], [{"num_cpus": 0, "scheduling_strategy": strategy}]
        else:
            parent.report(StartupPhase("waiting for room on the cluster"))
            group, nodes = _reserve_placement_group(ray, job)
            options = [
                {
                    "num_cpus": 1,
                    "num_gpus": job.gpus,
                    "scheduling_strategy": strategies.PlacementGroupSchedulingStrategy(group, rank),
                }
                for rank in range(len(nodes))
            ]
        places = (f"{node['NodeManagerAddress']}, node {node['NodeID'][:8]}" for node in nodes)
        parent.report(StartupPhase(f"placed on {' and '.join(places)}"))
        actors = [ray.remote(RayWorkerActor).options(**each).remote() for each in options]
        asyncio.run(_run_actors(actors, [n["NodeManagerAddress"] for n in nodes], job, parent))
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


def _reserve_placement_group(ray: Any, job: RayJob) -> tuple[Any, list[dict[str, Any]]]:
    """Reserve a worker's resources, and return the placement group and its nodes by rank."""
    needs = {"CPU": 1, "GPU": job.gpus} if job.gpus else {"CPU": 1}
    group = ray.util.placement_group([needs] * job.num_nodes, strategy="STRICT_SPREAD")
    if group.wait(job.placement_timeout_s):
        node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
        nodes_by_id = {node["NodeID"]: node for node in ray.nodes()}
        return group, [nodes_by_id[node_ids[rank]] for rank in range(job.num_nodes)]
    ray.util.remove_placement_group(group)
    free, nodes = ray.available_resources(), [node["Resources"] for node in _list_live_nodes(ray)]
    needed = " and ".join(f"{count} {kind}" for kind, count in needs.items())
    available = "; ".join(
        f"{free.get(kind, 0):g} of {sum(node.get(kind, 0) for node in nodes):g} {kind}s are free, "
        f"and the largest node has {max(node.get(kind, 0) for node in nodes):g}"
        for kind in needs
    )
    where = "one node" if job.num_nodes == 1 else f"each of {job.num_nodes} nodes"
    raise ConfigError(
        f"The Ray cluster has no room for a worker, which needs {needed} on {where}: {available}. "
        "Add nodes or lower --dyn-workers. If the cluster autoscales, raise "
        "--dyn-placement-timeout."
    )


async def _run_actors(
    actors: Sequence[Any], addresses: Sequence[str], job: RayJob, parent: ParentConnection
) -> None:
    """Run the job on each of its nodes, until the leader ends or a follower fails."""
    jobs, is_draining = [job], False
    if len(actors) > 1:
        port = await actors[0].find_rendezvous_port.remote()
        nodes = (
            EngineNode(
                num_nodes=len(actors),
                rank=rank,
                leader_host=addresses[0],
                leader_port=port,
                own_host=address,
            )
            for rank, address in enumerate(addresses)
        )
        jobs = [replace(job, work=replace(job.work, node=node)) for node in nodes]

    def drain(_command: object) -> None:
        nonlocal is_draining
        is_draining = True
        actors[0].drain.remote()

    async def run_follower(rank: int) -> None:
        def report_log(report: ChildReport) -> None:
            if isinstance(report, LogMessage):
                parent.report(replace(report, text=f"node {rank}: {report.text}"))

        try:
            await _relay(actors[rank], jobs[rank], addresses[rank], report_log)
        except LaunchError:
            if not is_draining:  # A leader that shuts down ends its followers first.
                raise
        await asyncio.Future()

    await wait_first(
        _relay(actors[0], jobs[0], addresses[0], parent.report),
        *map(run_follower, range(1, len(actors))),
        parent.receive_commands(drain),
    )


async def _relay(
    actor: Any, job: RayJob, address: str, report: Callable[[ChildReport], None]
) -> None:
    """Run a job in an actor, and pass on its events."""

    async def forward_events() -> None:
        while True:
            encoded = await actor.poll_events.remote()
            for event in msgspec.msgpack.decode(encoded, type=list[ActorEvent]):
                match event:
                    case ProcessFailed(failure):
                        raise failure.to_error()
                    case ActorFinished():
                        return
                    case _:
                        report(event)

    async def raise_if_actor_crashes() -> None:
        await actor.run.remote(msgspec.msgpack.encode(job), address)
        await asyncio.Future()  # `forward_events` still has the last events to pass on

    await wait_first(forward_events(), raise_if_actor_crashes())


if __name__ == "__main__":
    run_child(RayJob, main)
