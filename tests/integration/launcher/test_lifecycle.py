import json
import os
import signal
import sys

import httpx
import psutil
import pytest

from dyn_cli.launcher.supervisor import backoff_s
from tests.support.server import HELLO, free_port, is_running, text_of, wait_until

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
def python_that(tmp_path):
    """An interpreter that first runs a shell command, when it is a worker."""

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
def with_daemon(python_that):
    return python_that("(setsid sleep 600 &)")


def tree_with_daemon(server):
    processes = server.descendants()
    assert ["sleep", "600"] in [process.cmdline() for process in processes]
    return processes


def leftovers(server):
    return {path.name for path in server.folder.iterdir()} - {"log"}


def breaks_off(events):
    """Killed together, the frontend may outlive its worker for long enough to send an error."""
    try:
        *_, last, _ = events
    except httpx.TransportError:
        return True
    return "error" in last


@pytest.mark.slow
class TestNothingSurvives:
    def test_kill_9_with_a_frozen_worker_and_a_daemon(self, start_sim, with_daemon):
        port = free_port()
        with start_sim(*with_daemon, port=port) as server:
            os.kill(server.ready().workers()[0]["pid"], signal.SIGSTOP)
            processes = tree_with_daemon(server)
            server.process.kill()
            wait_until(lambda: not any(map(is_running, processes)))
            assert leftovers(server) == set()
        with start_sim(port=port) as again:
            assert again.ready().chat(max_tokens=1).status_code == 200

    def test_ctrl_c_while_loading(self, start_sim, with_daemon):
        with start_sim(*with_daemon, "--startup-s", 600) as server:
            server.wait_for_log("[worker-0] loading")
            processes = tree_with_daemon(server)
            server.press_ctrl_c()
            assert server.exit_status() == 0
            assert not any(map(is_running, processes))
            assert leftovers(server) == set()
            assert "Traceback" not in server.log


@pytest.mark.slow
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

    def test_two_launchers_at_once_need_no_ports_picked(self, start_sim):
        fleet = ("--dyn-workers", 2, "--data-parallel-size", 2)
        with start_sim(*fleet) as first, start_sim(*fleet) as second:
            for server in (first.ready(), second.ready()):
                for salt in "abcd":
                    server.complete([5] * 17, max_tokens=1, cache_salt=salt)
                ranks = [rank for worker in server.workers() for rank in worker["ranks"]]
                assert [rank["cached_blocks"] for rank in ranks] == [1] * 4

    def test_a_worker_that_dies_gives_its_cause_and_last_lines(self, start_sim, python_that):
        with start_sim(*python_that("echo CUDA out of memory; exit 7")) as server:
            assert server.exit_status() == 1
            assert server.log.endswith(
                "dyn: error: worker-0 exited with status 7 while starting. Its last lines:\n"
                "  | CUDA out of memory\n"
            )

    def test_a_worker_that_hangs_meets_the_deadline(self, start_sim):
        with start_sim("--startup-s", 600, "--dyn-startup-timeout", 0.1) as server:
            assert server.exit_status() == 1
            assert "worker-0 did not start within 0.1 s" in server.log

    def test_workers_share_the_cores(self, sim):
        cores = os.sched_getaffinity(0)
        first, second = (os.sched_getaffinity(worker["pid"]) for worker in sim.workers())
        assert first | second == cores
        assert len(cores) == 1 or not first & second


@pytest.mark.slow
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
                assert (len(text_of(tokens).split()), done) == (95, "[DONE]")
            assert server.exit_status() == 0
            assert leftovers(server) == set()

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
                assert breaks_off(events)
            assert server.exit_status() == 0
            assert not any(map(is_running, processes))


@pytest.mark.slow
class TestHealing:
    def test_nothing_of_a_dead_worker_is_left_when_its_successor_starts(
        self, start_sim, with_daemon
    ):
        with start_sim(*with_daemon) as server:
            worker = psutil.Process(server.ready().workers()[0]["pid"])
            remains = worker.parent().children(recursive=True)
            assert len(remains) == 2
            worker.kill()
            wait_until(lambda: server.workers()[0]["restarts"] == 1)
            assert not any(map(is_running, remains))
            assert server.chat(max_tokens=1).status_code == 200
            assert "worker-0 was killed by SIGKILL" in server.log
            assert (
                'dyn_worker_restarts_total{worker="worker-0"} 1' in server.http.get("/metrics").text
            )
            assert server.stop() == 0

    def test_a_crash_loop_parks_a_worker_and_the_last_ends_the_launch(
        self, start_sim, python_that, tmp_path
    ):
        broken = python_that(f"[ -e {tmp_path}/broken ] && echo GPU is lost && exit 7")
        with start_sim(*broken, "--dyn-workers", 2, "--dyn-max-restarts", 2) as server:
            first, second = (worker["pid"] for worker in server.ready().workers())
            (tmp_path / "broken").touch()
            os.kill(first, signal.SIGKILL)
            wait_until(lambda: server.states() == ["parked", "ready"])
            assert "status 7 while starting. Restarting it in 1 s." in server.log
            assert server.workers()[0]["restarts"] == 2
            assert server.chat(dyn={"worker": "worker-0"}).status_code == 503
            with server.stream(**ENDLESS, after=2) as events:
                os.kill(second, signal.SIGKILL)
                *_, error, _ = events
            assert error["error"]["code"] == "service_unavailable"
            assert server.exit_status() == 1
            assert "dyn: error: No worker is left: worker-1 exited with status 7" in server.log
            assert server.log.endswith("  | GPU is lost\n")

    def test_the_backoff_doubles_up_to_half_a_minute(self):
        assert list(map(backoff_s, range(9))) == [0, 0, 1, 2, 4, 8, 16, 30, 30]

    @pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
    def test_a_frontend_is_replaced_and_no_connection_refused(self, start_sim, number):
        with start_sim("--dyn-stall-timeout", 1) as server:
            server.ready().complete([5] * 17, max_tokens=1)
            (old,) = server.http.get("/dyn/status").json()["frontends"]
            process = psutil.Process(old["pid"])
            process.send_signal(number)
            wait_until(lambda: not is_running(process))
            with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as fresh:
                answer = fresh.post("/v1/completions", json={"prompt": [5] * 17})
            assert answer.headers["x-dyn-expected-cached-tokens"] == "16"
            assert server.stop() == 0

    def test_a_long_prefill_is_no_stall(self, start_sim):
        with start_sim("--dyn-stall-timeout", 1, "--prefill-tokens-per-s", 100) as server:
            assert server.ready().complete([5] * 250, max_tokens=1).status_code == 200
            assert server.workers()[0]["restarts"] == 0

    def test_a_busy_process_gets_longer_than_a_frozen_one(self, start_sim, tmp_path):
        (tmp_path / "slow.py").write_text(BUSY_POSTPROCESSOR)
        flags = ("--dyn-postprocessor", f"{tmp_path}/slow.py:Slow", "--dyn-stall-timeout", 1)
        with start_sim(*flags) as server:
            assert server.ready().chat(max_tokens=1).status_code == 200
            assert "it was silent for 1 s" in server.log
            assert server.workers()[0]["restarts"] == 0

    def test_an_engine_with_a_stopped_process_is_replaced(self, start_sim, python_that):
        flags = (*python_that("sleep 600 & :"), "--dyn-stall-timeout", 1, "--step-ms", 600_000)
        with start_sim(*flags) as server, server.ready().unanswered(messages=HELLO):
            (part,) = psutil.Process(server.workers()[0]["pid"]).children()
            part.suspend()
            server.wait_for_log(f"its engine's process {part.pid} is stopped. Restarting it.")
