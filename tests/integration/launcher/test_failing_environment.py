"""The launcher goes on healing when its files, its log's reader or its children let it down."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import yaml

from benchmarks.chaos.faults import LogReader
from tests.support.models import copy_model
from tests.support.server import Server, run_dyn, wait_until

pytestmark = pytest.mark.slow


def kill_and_wait_for_restart(server, number=0):
    worker = server.workers()[number]
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: server.workers()[number]["restarts"] > worker["restarts"])
    server.wait_until_all_ready()


def test_everything_in_a_deleted_run_directory_comes_back(start_sim, tmp_path):
    env = {"DYN_STATE_DIR": tmp_path / "state"}
    with start_sim("--dyn-workers", 2, env=env) as server:
        stored = server.ready().http.post("/v1/responses", json={"input": "Hi"}).json()
        (run_dir,) = server.folder.glob("dyn-*")
        for directory in (run_dir, tmp_path / "state"):  # dyn may write there during the deletion.
            shutil.rmtree(directory.rename(directory.with_name("deleted")))
        kill_and_wait_for_restart(server)
        wait_until(lambda: run_dyn("status", env=env).returncode == 0)
        # A new frontend has to find the other worker and the response store by their sockets.
        os.kill(server.http.get("/dyn/status").json()["frontends"][0]["pid"], signal.SIGKILL)
        server.wait_for_log("frontend was killed")
        server.wait_until_all_ready()
        assert server.http.get(f"/v1/responses/{stored['id']}").status_code == 200
        assert server.stop() == 0
        assert not run_dir.exists()


def test_a_run_directory_that_cannot_be_made_is_a_failed_start(start_sim):
    with start_sim("--dyn-max-restarts", 2) as server:
        (run_dir,) = server.ready().folder.glob("dyn-*")
        shutil.rmtree(run_dir / "python")
        (run_dir / "python").touch()
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        assert server.exit_status() == 1
        assert f"No worker is left: worker-0 failed while starting: Cannot write to {run_dir}" in (
            server.log
        )


def test_a_log_that_nobody_reads_loses_lines_and_stops_nothing(start_sim, tmp_path):
    log = LogReader(tmp_path)
    flags = ("--enable-log-outputs", "--dyn-log-format", "json", "--step-ms", 0)
    with start_sim(*flags, prefix=log.prefix) as server:
        server.ready()
        log.is_reading.clear()
        reply = {"sim": {"reply": ("-" * 80 + " ") * 50, "tokens_per_step": 16}}
        for _ in range(10):
            assert server.complete("a", n=128, max_tokens=4000, dyn=reply).is_success
        kill_and_wait_for_restart(server)
        assert server.command("status").returncode == 0
        log.is_reading.set()
        wait_until(lambda: b"lines of this log were dropped" in log.text)
        assert all(json.loads(line)["level"] for line in log.text.splitlines()[:-1])
        log.is_reading.clear()
        server.complete("a", n=16, max_tokens=4000, dyn=reply)
        assert server.stop() == 0


@pytest.mark.parametrize("module", ["dyn_cli.frontend", "dyn_cli.worker"])
@pytest.mark.parametrize("position", [0, 1], ids=["reaper", "child"])
def test_a_process_that_is_stopped_as_it_starts_ends_the_launch(start_sim, module, position):
    def find_process():
        with suppress(psutil.Error):
            return [p for p in server.descendants() if module in p.cmdline()][position:]

    with start_sim("--dyn-stall-timeout", 1, "--startup-s", 60) as server:
        process = wait_until(find_process)[0]
        process.suspend()
        if (module, position) == ("dyn_cli.frontend", 0):  # its child may be past its start by now
            for child in process.children():
                child.suspend()
        assert server.exit_status() == 1
        assert "was frozen for over 1 s (--dyn-stall-timeout)" in server.log


def test_a_parked_model_shows_in_status_and_health_until_it_is_back(model, tmp_path):
    fragile, config = copy_model(tmp_path / "fragile"), tmp_path / "dyn.yaml"
    pools = [
        {"name": name, "model": str(path), "served-model-name": name}
        for name, path in (("red", model), ("blue", fragile))
    ]
    config.write_text(yaml.safe_dump({"backend": "sim", "pools": pools}))
    with Server("--config", config, "--dyn-max-restarts", 1, "--dyn-parked-retry", 0.2) as server:
        pid = next(w["pid"] for w in server.ready().workers() if w["model"] == "blue")
        fragile.rename(tmp_path / "gone")
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: "parked" in server.states())
        health = server.http.get("/health").json()
        assert health == {"status": "ready", "models": {"red": "ready", "blue": "unavailable"}}
        statuses = [server.http.get(f"/health?model={m}").status_code for m in ("red", "blue", "x")]
        assert statuses == [200, 503, 404]
        result = server.command("status")
        assert result.returncode == 1
        assert ": degraded at" in result.stdout
        assert "model blue: unavailable" in result.stdout
        (tmp_path / "gone").rename(fragile)
        server.wait_until_all_ready()
        assert server.chat(model="blue").is_success
        assert server.command("status").returncode == 0


def test_a_reload_of_a_file_that_lost_its_content_changes_nothing(model, tmp_path):
    config = tmp_path / "dyn.yaml"
    config.write_text(f"model: {model}\n")
    with Server("--config", config, "--backend", "sim") as server:
        before = server.ready().workers()
        for text, cause in [
            ("", "is empty"),
            ("# rendered today\n---\n", "has no settings"),
            ("step-ms: 1\n", "no longer names a model"),
        ]:
            config.write_text(text)
            result = server.command("reload")
            assert (result.returncode, cause in result.stderr) == (2, True)
        assert server.workers() == before


def test_the_worker_that_is_left_after_scaling_down_gets_all_cores(start_sim):
    with start_sim("--dyn-workers", 2) as server:
        assert server.ready().command("scale", 1).returncode == 0
        (worker,) = server.workers()
        assert os.sched_getaffinity(worker["pid"]) == os.sched_getaffinity(0)


def test_as_a_containers_first_process_the_launcher_reaps_orphans(start_sim):
    prefix = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--map-root-user")
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not allow a pid namespace")
    with start_sim(prefix=prefix) as server:
        reaper, worker = (
            p for p in server.ready().descendants() if "dyn_cli.worker" in p.cmdline()
        )
        reaper.kill()
        wait_until(lambda: not psutil.pid_exists(worker.pid))


def test_the_reaper_kills_a_child_that_is_stopped_before_its_exec():
    script = (
        "import os, runpy, signal\n"
        "os.register_at_fork(after_in_child=lambda: signal.raise_signal(signal.SIGSTOP))\n"
        "runpy.run_module('dyn_cli.process.reaper', run_name='__main__')"
    )
    spec = json.dumps({"fds": [], "cores": [], "cleanup": []})
    command = [sys.executable, "-c", script, "0", spec, "true"]
    with psutil.Popen(command, stdin=subprocess.PIPE) as process:
        (child,) = wait_until(process.children)
        wait_until(lambda: child.status() == psutil.STATUS_STOPPED)
        process.communicate(b"k", timeout=60)
    assert (process.returncode, child.is_running()) == (128 + signal.SIGKILL, False)
