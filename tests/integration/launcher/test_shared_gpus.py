"""Whole servers whose `sim` workers share made-up GPUs."""

import json
import re

import psutil
import pytest

from tests.support.server import Server, run_dyn, wait_until

pytestmark = pytest.mark.slow

GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}
POOLS = """
backend: sim
tensor-parallel-size: 1
gpu-memory-utilization: 0.3
pools:
  - {name: red, served-model-name: red, dyn-gpus: 1, dyn-workers: 2}
  - {name: blue, served-model-name: blue, dyn-gpus: [1]}
  - {name: alone, served-model-name: alone}
"""


def test_two_models_and_two_workers_share_a_gpu_and_start_in_turn(model, tmp_path):
    config = tmp_path / "pools.yaml"
    config.write_text(POOLS)
    with Server(model, "--config", config, env=GPUS) as server:
        workers = sorted(server.ready().workers(), key=lambda worker: worker["id"])
        seen = [psutil.Process(w["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for w in workers]
        assert seen == ["1", "1", "1", "0"]
        assert all(server.chat(model=name, max_tokens=2).is_success for name in ("red", "blue"))
        # Workers that started together would all be spawned before the first began to load.
        steps = re.findall(r"\[worker-([012])\] (starting on GPU 1|loading)", server.log)
        order = dict(steps)
        assert sorted(order) == ["0", "1", "2"]
        assert steps == [(n, step) for n in order for step in ("starting on GPU 1", "loading")]
        assert server.log.count("waiting for another worker to start or stop on GPU 1") == 2

        too_many = server.command("scale", 3, "--pool", "red")
        assert "4 workers share GPU 1" in too_many.stderr
        assert "Set --gpu-memory-utilization" in too_many.stderr

        psutil.Process(workers[0]["pid"]).kill()
        wait_until(lambda: any(worker["restarts"] for worker in server.workers()))
        server.wait_until_all_ready()
        assert server.command("reload").returncode == 0
        seen = [
            psutil.Process(w["pid"]).environ()["CUDA_VISIBLE_DEVICES"] for w in server.workers()
        ]
        assert sorted(seen) == ["0", "1", "1", "1"]


def test_a_failed_start_on_a_shared_gpu_names_the_memory_flag(model):
    flags = ("--backend", "sim", "-tp", 1, "--dyn-gpus", 0, "--dyn-workers", 2, "--port", 0)
    result = run_dyn(
        "serve", model, *flags, "--startup-s", 60, "--dyn-startup-timeout", 1, env=GPUS
    )
    assert result.returncode == 1
    assert "If it ran out of GPU memory, lower --gpu-memory-utilization" in result.stderr


def test_a_reload_stops_early_only_the_workers_on_the_gpu_that_it_needs(model, tmp_path):
    def write(*gpus_and_shares):
        pools = [
            {"name": name, "served-model-name": name, "dyn-gpus": gpu, "gpu-memory-utilization": n}
            for name, (gpu, n) in zip("abc", gpus_and_shares, strict=True)
        ]
        config.write_text(json.dumps({"backend": "sim", "tensor-parallel-size": 1, "pools": pools}))

    config = tmp_path / "pools.yaml"
    write((0, 0.9), (1, 0.9), (2, 0.9))
    with Server(model, "--config", config, env={"CUDA_VISIBLE_DEVICES": "0,1,2"}) as server:
        server.ready()
        write((2, 0.4), (1, 0.9), (2, 0.4))
        assert server.command("reload").returncode == 0
        events = re.findall(r"\[worker-(\d)\] (draining|ready)", server.log)[3:]
    assert events[:3] == [("2", "draining"), ("3", "ready"), ("0", "draining")]
