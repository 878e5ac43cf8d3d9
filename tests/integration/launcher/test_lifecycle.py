"""Starting, stopping and restarting a server's processes, and leaving none of them behind."""

import json
import os
import signal
import sys

import httpx
import psutil
import pytest

from tests.support.server import HELLO, free_port, is_running, join_text, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"ignore_eos": True, "max_tokens": 8000}
BUSY_POSTPROCESSOR = """
import time
from dyn_cli import api

class Slow:
    def __init__(self, card):
        self._plain, self._work_s = api.default_postprocessor(card), [2.5]

    def begin(self, request):
        until = time.monotonic() + (self._work_s.pop() if self._work_s else 0)
        while time.monotonic() < until:
            pass
        return self._plain.begin(request)
"""


@pytest.fixture
def python_with_prelude(tmp_path):
    """Return a function that makes flags with which each worker first runs a shell command."""

    def make(command):
        script = tmp_path / "python"
        script.write_text(
            f'#!/bin/sh\ncase "$*" in *"-m dyn_cli.worker "*) {command};; esac\n'
            f'exec "{sys.executable}" "$@"\n'
        )
        script.chmod(0o755)
        return "--dyn-python", script

    return make


@pytest.fixture
def with_daemon(python_with_prelude):
    return python_with_prelude("(setsid sleep 600 &)")


def list_processes_with_daemon(server):
    processes = server.descendants()
    assert ["sleep", "600"] in [process.cmdline() for process in processes]
    return processes


def list_leftover_files(server):
    return {path.name for path in server.folder.iterdir()} - {"log"}


def is_cut_off(events):
    """Return whether a stream broke. A frontend may outlive its worker and still send an error."""
    try:
        *_, last, _ = events
    except httpx.TransportError:
        return True
    return "error" in last


class TestNothingSurvives:
    def test_killing_the_launcher_ends_a_frozen_worker_and_its_daemon(self, start_sim, with_daemon):
        port = free_port()
        with start_sim(*with_daemon, port=port) as server:
            os.kill(server.ready().workers()[0]["pid"], signal.SIGSTOP)
            processes = list_processes_with_daemon(server)
            server.process.kill()
            wait_until(lambda: not any(map(is_running, processes)))
            assert list_leftover_files(server) == set()
        with start_sim(port=port) as again:
            assert again.ready().chat(max_tokens=1).status_code == 200

    def test_ctrl_c_while_the_engine_loads_ends_everything(self, start_sim, with_daemon):
        with start_sim(*with_daemon, "--startup-s", 600) as server:
            server.wait_for_log("[worker-0] loading")
            processes = list_processes_with_daemon(server)
            server.press_ctrl_c()
            assert server.exit_status() == 0
            assert not any(map(is_running, processes))
            assert list_leftover_files(server) == set()
            assert "Traceback" not in server.log


class TestStarting:
    def test_nothing_says_ready_until_a_request_succeeds(self, start_sim):
        with start_sim("--startup-s", 2, port=free_port()) as server:
            server.wait_for_log("[frontend] starting")
            assert server.http.get("/live").status_code == 200
            early = [server.http.get("/health"), server.http.get("/v1/models"), server.chat()]
            assert [response.status_code for response in early] == [503] * 3
            assert not server.ready_file.exists()
            wait_until(lambda: server.health() == 200)
            assert server.chat(max_tokens=1).status_code == 200

            ready = json.loads(server.ready().ready_file.read_text())
            assert ready == {"url": server.url, "pid": server.process.pid}
            assert f"curl {server.url}/v1/chat/completions" in server.log
            assert "\x1b" not in server.log

    def test_two_launchers_can_start_at_once_without_port_conflicts(self, start_sim):
        flags = ("--dyn-workers", 2, "--data-parallel-size", 2)
        with start_sim(*flags) as first, start_sim(*flags) as second:
            for server in (first.ready(), second.ready()):
                for salt in "abcd":
                    server.complete([5] * 17, max_tokens=1, cache_salt=salt)
                ranks = [rank for worker in server.workers() for rank in worker["ranks"]]
                assert [rank["cached_blocks"] for rank in ranks] == [1] * 4

    def test_a_worker_that_dies_gives_its_cause_and_last_lines(
        self, start_sim, python_with_prelude
    ):
        with start_sim(*python_with_prelude("echo CUDA out of memory; exit 7")) as server:
            assert server.exit_status() == 1
            assert server.log.endswith(
                "dyn: error: worker-0 exited with status 7 while starting. Its last lines:\n"
                "  | CUDA out of memory\n"
            )

    def test_a_worker_that_hangs_is_killed_at_the_startup_timeout(self, start_sim):
        with start_sim("--startup-s", 600, "--dyn-startup-timeout", 0.1) as server:
            assert server.exit_status() == 1
            assert "worker-0 did not start within 0.1 s" in server.log

    def test_workers_share_the_cores(self, sim):
        cores = os.sched_getaffinity(0)
        first, second = (os.sched_getaffinity(worker["pid"]) for worker in sim.workers())
        assert first | second == cores
        assert len(cores) == 1 or not first & second


class TestStopping:
    def test_open_streams_finish_while_new_requests_get_503(self, start_sim):
        with start_sim("--dyn-drain-timeout", 600) as server:
            with server.ready().stream(**ENDLESS):
                with server.stream(ignore_eos=True, max_tokens=100, after=6) as events:
                    server.process.terminate()
                    wait_until(lambda: server.health() == 503)
                    assert server.chat().status_code == 503
                    assert not server.ready_file.exists()
                    *tokens, done = events
                assert (len(join_text(tokens).split()), done) == (95, "[DONE]")
            assert server.exit_status() == 0
            assert list_leftover_files(server) == set()

    def test_a_stream_past_the_grace_period_ends_with_an_error(self, start_sim):
        with start_sim("--dyn-drain-timeout", 0.1) as server:
            with server.ready().stream(**ENDLESS, after=2) as events:
                server.process.terminate()
                *_, error, done = events
            assert "shut down" in error["error"]["message"]
            assert (done, server.exit_status()) == ("[DONE]", 0)

    def test_the_first_ctrl_c_drains_and_the_second_kills(self, start_sim):
        with start_sim("--dyn-drain-timeout", 600) as server:
            processes = server.ready().descendants()
            with server.stream(**ENDLESS) as events:
                server.press_ctrl_c()
                wait_until(lambda: server.health() == 503)
                assert all(map(is_running, processes))
                server.press_ctrl_c()
                assert is_cut_off(events)
            assert server.exit_status() == 0
            assert not any(map(is_running, processes))


class TestRestarting:
    def test_nothing_of_a_dead_worker_is_left_when_its_successor_starts(
        self, start_sim, with_daemon
    ):
        with start_sim(*with_daemon, "--dyn-log-format", "json") as server:
            worker = psutil.Process(server.ready().workers()[0]["pid"])
            old_processes = worker.parent().children(recursive=True)
            assert len(old_processes) == 2
            worker.kill()
            wait_until(lambda: server.workers()[0]["restarts"] == 1)
            assert not any(map(is_running, old_processes))
            assert server.chat(max_tokens=1).status_code == 200
            entries = map(json.loads, server.log.splitlines())
            levels = [
                e["level"] for e in entries if "worker-0 was killed by SIGKILL" in e["message"]
            ]
            assert levels == ["warning"]
            assert (
                'dyn_worker_restarts_total{worker="worker-0"} 1' in server.http.get("/metrics").text
            )
            assert server.stop() == 0

    def test_a_crash_loop_parks_a_worker_and_parking_the_last_ends_the_server(
        self, start_sim, python_with_prelude, tmp_path
    ):
        broken = python_with_prelude(f"[ -e {tmp_path}/broken ] && echo GPU is lost && exit 7")
        with start_sim(*broken, "--dyn-workers", 2, "--dyn-max-restarts", 2) as server:
            first, second = (worker["pid"] for worker in server.ready().workers())
            (tmp_path / "broken").touch()
            os.kill(first, signal.SIGKILL)
            wait_until(lambda: server.states() == ["parked", "ready"])
            assert "status 7 while starting. Restarting it in 1 s." in server.log
            server.wait_for_log(
                "[dyn] Error: worker-0 exited with status 7 while starting. It is now parked"
            )
            assert server.workers()[0]["restarts"] == 2
            assert server.chat(dyn={"worker": "worker-0"}).status_code == 503
            with server.stream(**ENDLESS, after=2) as events:
                os.kill(second, signal.SIGKILL)
                *_, error, _ = events
            assert error["error"]["code"] == "service_unavailable"
            assert server.exit_status() == 1
            assert "dyn: error: No worker is left: worker-1 exited with status 7" in server.log
            assert server.log.endswith("  | GPU is lost\n")


class TestStallTimeout:
    @pytest.fixture(scope="class")
    @staticmethod
    def server(start_sim):
        with start_sim("--dyn-stall-timeout", 1, "--prefill-tokens-per-s", 100) as server:
            yield server.ready()
            assert server.stop() == 0

    def test_a_long_prefill_is_no_stall(self, server):
        assert server.complete([6] * 250, max_tokens=1).status_code == 200
        assert server.workers()[0]["restarts"] == 0

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
    def test_a_frontend_is_replaced_and_no_connection_is_refused(self, server, number):
        def send(method, route, **options):  # on a new connection each time
            return httpx.request(method, server.url + route, trust_env=False, timeout=60, **options)

        body = {"prompt": [100 + number] * 17, "max_tokens": 1}
        send("POST", "/v1/completions", json=body)
        (old,) = send("GET", "/dyn/status").json()["frontends"]
        process = psutil.Process(old["pid"])
        process.send_signal(number)
        wait_until(lambda: not is_running(process))
        response = send("POST", "/v1/completions", json=body)
        assert response.headers["x-dyn-expected-cached-tokens"] == "16"

    def test_a_busy_process_gets_longer_than_a_frozen_one(self, start_sim, tmp_path):
        (tmp_path / "slow.py").write_text(BUSY_POSTPROCESSOR)
        flags = ("--dyn-postprocessor", f"{tmp_path}/slow.py:Slow", "--dyn-stall-timeout", 1)
        with start_sim(*flags) as server:
            assert server.ready().chat(max_tokens=1).status_code == 200
            assert "it was silent for 1 s" in server.log
            assert server.workers()[0]["restarts"] == 0

    def test_an_engine_with_a_stopped_process_is_replaced(self, start_sim, python_with_prelude):
        flags = (
            *python_with_prelude("sleep 600 & :"),
            "--dyn-stall-timeout",
            1,
            "--step-ms",
            600_000,
        )
        with start_sim(*flags) as server, server.ready().unread_request(messages=HELLO):
            (subprocess,) = psutil.Process(server.workers()[0]["pid"]).children()
            subprocess.suspend()
            server.wait_for_log(f"its engine's process {subprocess.pid} is stopped. Restarting it.")
