import json
import os
import signal
import sys

import httpx
import psutil
import pytest

from tests.support.server import free_port, is_running, text_of, wait_until

ENDLESS = {"ignore_eos": True, "max_tokens": 8000}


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
                with pytest.raises(httpx.TransportError):
                    list(events)
            assert server.exit_status() == 0
            assert not any(map(is_running, processes))


@pytest.mark.slow
class TestDeaths:
    def test_a_stop_after_the_only_worker_died_is_no_success(self, start_sim):
        with start_sim() as server:
            os.kill(server.ready().workers()[0]["pid"], signal.SIGKILL)
            assert server.stop() == 1
            assert "No worker is left: worker-0 was killed by SIGKILL" in server.log

    def test_the_others_serve_on_until_the_last_has_gone(self, start_sim):
        with start_sim("--dyn-workers", 3) as server:
            first, second, third = (worker["pid"] for worker in server.ready().workers())
            with server.stream(**ENDLESS, dyn={"worker": "worker-0"}) as events:
                os.kill(first, signal.SIGKILL)
                *_, error, _ = events
            assert "worker-0 was lost" in error["error"]["message"]

            with server.stream(dyn={"worker": "worker-1"}) as events:
                os.kill(second, signal.SIGTERM)
                assert len(text_of(events).split()) == 64
            wait_until(lambda: [w["state"] for w in server.workers()] == ["dead", "dead", "ready"])
            assert server.chat(max_tokens=1).headers["x-dyn-worker"] == "worker-2"

            os.kill(third, signal.SIGKILL)
            assert server.exit_status() == 1

    def test_a_frozen_worker_counts_as_dead_until_it_thaws(self, start_sim):
        with start_sim("--dyn-stall-timeout", 1) as server:
            worker = psutil.Process(server.ready().workers()[0]["pid"])
            with server.stream(**ENDLESS) as events:
                worker.suspend()
                *_, error, _ = events
            assert (error["error"]["code"], server.health()) == ("service_unavailable", 503)
            worker.resume()
            wait_until(lambda: server.health() == 200)
            assert server.total("cached_blocks") > 0
            server.wait_until_idle()

    def test_the_frontends_death_ends_the_launch(self, start_sim):
        with start_sim() as server:
            (frontend,) = server.ready().http.get("/dyn/status").json()["frontends"]
            processes = server.descendants()
            os.kill(frontend["pid"], signal.SIGKILL)
            assert server.exit_status() == 1
            assert "frontend was killed by SIGKILL" in server.log
            assert not any(map(is_running, processes))
