"""`--dyn-ray`, on a real Ray cluster of three local nodes, two of which have made-up GPUs."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.support.engines import VLLM, ForkServer
from tests.support.load import under_load
from tests.support.lora import make_adapter
from tests.support.network import assert_isolated, require
from tests.support.server import Server, environment, is_running, run_dyn, wait_until
from tests.support.tiers import complete_greedily, make_prompt, wait_for_tier_stat
from tests.support.tiny_models import FOR_ENGINES, greedy, make_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

ADDRESS = "127.0.0.1:6379"
# `ray start` adds no node to a cluster that keeps to loopback.
CLUSTER_SCRIPT = """
import pathlib, signal, sys
from ray.cluster_utils import Cluster
cluster, local = Cluster(), {"node_ip_address": "127.0.0.1", "include_dashboard": False}
cluster.add_node(num_cpus=0, gcs_server_port=6379, **local)
nodes = [cluster.add_node(num_cpus=2, num_gpus=4, **local) for _ in range(2)]
pids = (node.all_processes["raylet"][0].process.pid for node in nodes)
pathlib.Path(sys.argv[1]).write_text(" ".join(map(str, pids)))
while True:
    signal.pause()
"""
NOISY_POSTPROCESSOR = """
import logging
from dyn_cli import api

def create(card):
    logging.getLogger("dyn_cli.test").warning("A record.")
    print("ERROR in raw output")
    return api.default_postprocessor(card)
"""
FAILS_ONCE_POSTPROCESSOR = """
import pathlib
from dyn_cli import api

def create(card):
    order = pathlib.Path(__file__).with_name("fail")
    if order.exists():
        order.unlink()
        raise RuntimeError("This start fails.")
    return api.default_postprocessor(card)
"""
LEFTOVERS_SCRIPT = f"""
import ray
ray.init("{ADDRESS}", logging_level="error")
groups = [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]
print(len(groups), ray.available_resources() == ray.cluster_resources())
"""


@pytest.fixture(scope="module")
def env():
    """The environment for Ray, whose head node asks cloud metadata services without its config."""
    require(shutil.which("ip"), "iproute2")
    assert_isolated()
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as home:  # short, for Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
            "RAY_AUTH_MODE": "token",  # the cluster puts one into that HOME
            "RAY_health_check_period_ms": 500,  # by default, noticing a lost node takes 15 s
            "CUDA_VISIBLE_DEVICES": None,
        }


def kill_process_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.fixture(scope="module")
def nodes(env):
    """The raylet processes of the two nodes that have GPUs."""
    pids = Path(env["HOME"], "raylets")
    cluster = psutil.Popen([sys.executable, "-c", CLUSTER_SCRIPT, pids], env=environment(**env))
    try:
        wait_until(lambda: cluster.poll() is not None or (pids.exists() and pids.read_text()), 300)
        yield [psutil.Process(int(pid)) for pid in pids.read_text().split()]
    finally:
        kill_process_tree(cluster)
        cluster.wait()


@pytest.fixture
def serve(model, env, nodes):
    """Return a function that serves on Ray, and check afterwards that nothing is left there."""
    defaults = (
        "--backend",
        "sim",
        "--served-model-name",
        "red",
        "--step-ms",
        5,
        "--dyn-ray",
        ADDRESS,
    )
    yield lambda *flags: Server(model, *defaults, *flags, env=env)

    def is_clear():
        left = subprocess.run(
            [sys.executable, "-c", LEFTOVERS_SCRIPT], env=environment(**env), capture_output=True
        )
        return left.stdout.split()[-2:] == [b"0", b"True"]

    wait_until(lambda: not any(map(list_workers_on, nodes)))
    wait_until(is_clear, 120)


def list_workers_on(node):
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in node.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.cmdline()[3:5] == ["-m", "dyn_cli.worker"]:
                    found.append(process)
    return found


def test_doctor_asks_the_cluster_instead_of_checking_this_machine(model, env, nodes):
    flags = ("--backend", "sim", "--dyn-ray", ADDRESS, "--port", 0, "--json")
    beyond_this_machine = ("-tp", 4, "--dyn-kv-host-size", "100000GiB")
    one_gpu = env | {"CUDA_VISIBLE_DEVICES": "0"}
    result = run_dyn("doctor", model, *flags, *beyond_this_machine, env=one_gpu)
    findings = {row["check"]: row for row in json.loads(result.stdout)["checks"]}
    assert result.returncode == 0, findings
    assert list(findings) == ["GPUs", "memory", "open files", "port", "model", "launch"]
    assert "run on the Ray cluster" in findings["GPUs"]["detail"]


def test_a_cluster_that_is_too_small_says_what_is_missing(serve):
    with serve("-tp", 5, "--dyn-placement-timeout", 1) as server:
        assert server.exit_status() == 2
        assert "needs 1 CPU and 5 GPU on one node" in server.log
        assert "8 of 8 GPUs are free, and the largest node has 4" in server.log


def test_workers_come_on_demand_and_one_that_ray_cannot_place_blocks_nothing(serve):
    scaling = ("--dyn-workers", "0..4", "--dyn-idle-timeout", 1, "--dyn-scale-down-delay", 1)
    with serve("-tp", 4, "--max-num-seqs", 1, *scaling) as server:
        assert server.ready().workers() == []
        with under_load(server):
            wait_until(lambda: server.states().count("ready") == 2 < len(server.states()), 300)
        wait_until(lambda: not server.workers(), 120)


def test_workers_get_their_gpus_scale_reload_and_die_with_the_launcher(serve, nodes, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY_POSTPROCESSOR)
    logging = ("--dyn-log-format", "json", "--dyn-postprocessor", f"{tmp_path}/noisy.py:create")
    with serve("-tp", 2, "-dp", 2, *logging) as server:
        with under_load(server.ready()):
            assert server.command("scale", 2).returncode == 0
            assert server.command("reload").returncode == 0
        assert [worker["id"] for worker in server.workers()] == ["worker-2", "worker-3"]
        visible = [[w.environ()["CUDA_VISIBLE_DEVICES"] for w in list_workers_on(n)] for n in nodes]
        assert [sorted(gpus.split(",")) for (gpus,) in visible] == [["0", "1", "2", "3"]] * 2
        entries = [json.loads(line) for line in server.log.splitlines()]
        levels = {e["message"]: e["level"] for e in entries if e["source"] == "worker-3"}
        assert (levels["loading"], levels["A record."]) == ("info", "warning")
        assert levels["ERROR in raw output"] == "error"


def test_a_rejected_adapter_leaves_the_worker_serving(serve, model, tmp_path):
    (tmp_path / "fragile.py").write_text(FAILS_ONCE_POSTPROCESSOR)
    adapter = make_adapter(tmp_path / "adapter", model)
    with serve("-tp", 4, "--dyn-postprocessor", f"{tmp_path}/fragile.py:create") as server:
        server.ready()
        (tmp_path / "fail").touch()
        assert server.command("load-lora", "odd", adapter).returncode != 0
        assert (server.states(), server.chat(model="odd").status_code) == (["ready"], 404)
        assert server.command("load-lora", "odd", adapter).returncode == 0
        assert server.chat(model="odd", max_tokens=2).is_success


def test_an_engine_spans_two_nodes_and_restarts_as_a_whole(serve, nodes):
    with serve("--nnodes", 2, "-tp", 8) as server, under_load(server.ready()):
        old = [worker for node in nodes for worker in list_workers_on(node)]
        assert [len(list_workers_on(node)) for node in nodes] == [1, 1]
        (follower,) = (worker for worker in old if worker.pid != server.workers()[0]["pid"])
        follower.kill()
        wait_until(lambda: not any(map(is_running, old)))
        wait_until(lambda: server.workers()[0]["restarts"] == 1)
        server.wait_until_all_ready()


def test_real_vllm_splits_prefill_from_decode_on_ray(env, nodes, tmp_path):
    reference, prompt = make_tiny_model(tmp_path, **FOR_ENGINES), make_prompt(0, 600)
    flags = ("--dyn-ray", ADDRESS, "--dyn-prefill-workers", 1, "--dyn-kv-host-size", "8MiB")
    with closing(ForkServer(VLLM, prefix=())) as forks:
        # Ray's nodes do not have the launcher's environment.
        python = tmp_path / "python"
        settings = " ".join(f"{name}={value}" for name, value in VLLM.env.items() if value)
        python.write_text(
            f'#!/bin/sh\nunset CUDA_VISIBLE_DEVICES\n{settings} exec {forks.python} "$@"'
        )
        python.chmod(0o755)
        engine = ("--backend", "vllm", "--dyn-python", python, *VLLM.flags)
        with Server(tmp_path, *engine, *flags, env=env) as server:
            assert complete_greedily(server.ready(), prompt) == (greedy(reference, prompt, 6), 0)
            wait_for_tier_stat(server, "host", "pulled_blocks", 600 // 32)
            assert server.stop() == 0


def test_a_lost_nodes_requests_migrate_and_its_workers_are_placed_again(serve, nodes):
    """This test comes last, because its node stays lost."""
    with serve("-tp", 2, "--dyn-workers", 2) as server:
        with under_load(server.ready()):
            lost = max(nodes, key=lambda node: len(list_workers_on(node)))
            gone = list_workers_on(lost)
            kill_process_tree(lost)
            wait_until(lambda: sum(worker["restarts"] for worker in server.workers()))
            server.wait_until_all_ready()
        assert not any(map(is_running, gone))
        assert sorted(len(list_workers_on(node)) for node in nodes) == [0, 2]
        assert server.stop() == 0
        assert "did not exit cleanly" not in server.log
