"""`dyn run`, and a detached server with the commands that find it again."""

import json
import os
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.engines import ROOT
from tests.support.server import DYN, environment, is_running, run_dyn, wait_until

pytestmark = pytest.mark.slow


def list_marked_processes(mark):
    """Return the processes that have this MARK in their environment, whoever started them."""
    processes = psutil.process_iter(["environ"])
    return [
        p for p in processes if (p.info["environ"] or {}).get("MARK") == str(mark) and is_running(p)
    ]


@pytest.fixture
def env(tmp_path):
    """An environment that marks its processes. None of them, and no temporary file, may be left."""
    temp = tmp_path / "t"
    temp.mkdir()
    path = f"{Path(DYN).parent}{os.pathsep}{os.environ['PATH']}"
    yield {"MARK": tmp_path, "DYN_STATE_DIR": tmp_path / "state", "TMPDIR": temp, "PATH": path}
    left = list_marked_processes(tmp_path)
    for process in left:
        process.kill()
    assert (left, list(temp.iterdir())) == ([], [])


class TestRun:
    def test_the_command_gets_the_streams_and_address_and_sets_the_exit_status(self, model, env):
        command = (
            'setsid sleep 600 & cat; echo "$OPENAI_API_KEY"; dyn chat Hi --max-tokens 3; exit 7'
        )
        flags = ("--backend", "sim", "--api-key", "k", "--exec", command)
        result = run_dyn("run", model, *flags, env=env, stdin="piped\n")
        piped, key, response = result.stdout.splitlines()
        assert (result.returncode, piped, key, len(response.split())) == (7, "piped", "k", 3)

    def test_the_example_script_works(self, model, env):
        script = ["sh", ROOT / "examples/smoke-test.sh", model]
        result = subprocess.run(script, env=environment(**env), capture_output=True, text=True)
        assert (result.returncode, result.stdout.split("\n")[0]) == (0, "It works."), result.stderr

    def test_a_server_that_cannot_start_runs_nothing(self, model, env):
        result = run_dyn("run", model, "--backend=sim", "--nonsense", "--exec", "echo ran", env=env)
        assert (result.returncode, result.stdout) == (2, "")

    @pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
    def test_a_signal_is_no_success_and_leaves_nothing(self, model, env, number, status):
        command = [DYN, "run", model, "--backend", "sim", "--exec", "echo up; sleep 600"]
        with subprocess.Popen(command, env=environment(**env), stdout=subprocess.PIPE) as run:
            assert run.stdout.readline() == b"up\n"
            run.send_signal(number)
        assert run.returncode == status
        wait_until(lambda: not list_marked_processes(env["MARK"]))


class TestDetached:
    @pytest.fixture
    def detach(self, model, env):
        flags = ("--backend", "sim", "--port", 0, "--dyn-detach")
        return lambda *more: run_dyn("serve", model, *flags, *more, env=env)

    def test_two_servers_are_found_again_by_name(self, detach, env):
        url = detach("--dyn-name", "a").stdout.strip()
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 200
        assert "a server named a is already running" in detach("--dyn-name", "a").stderr
        other = json.loads(detach("--json", "--dyn-log-format", "json").stdout)["name"]

        assert run_dyn("status", env=env).stdout.count("worker-0  ready") == 2
        assert "--dyn-name" in run_dyn("stop", env=env).stderr
        assert run_dyn("wait", "--dyn-name", "a", env=env).stdout.strip() == url
        follow = [DYN, "logs", "-f", "--dyn-name", other]
        with subprocess.Popen(follow, env=environment(**env), stdout=subprocess.PIPE) as log:
            first = log.stdout.readline()
            assert run_dyn("stop", "--dyn-name", other, env=env).returncode == 0
            entries = list(map(json.loads, [first, *log.stdout]))
        assert (entries[-1]["source"], entries[-1]["message"]) == ("dyn", "Stopped.")

        status = json.loads(run_dyn("status", "--json", env=env).stdout)
        assert (status["name"], status["workers"][0]["state"]) == ("a", "ready")
        assert run_dyn("stop", env=env).returncode == 0
        assert run_dyn("status", env=env).returncode == 1
        assert run_dyn("logs", env=env).stdout.endswith("[dyn] Stopped.\n")

    def test_a_failure_comes_back_with_its_cause(self, detach):
        result = detach("--step-sm", 1)
        assert (result.returncode, result.stdout) == (2, "")
        assert result.stderr.endswith("Did you mean --step-ms?\n")

    def test_a_stale_record_stops_nothing_and_frees_its_name(self, detach, env):
        os.kill(json.loads(detach("--dyn-name", "a", "--json").stdout)["pid"], signal.SIGKILL)
        wait_until(lambda: not list_marked_processes(env["MARK"]))
        assert "No server is running" in run_dyn("stop", env=env).stderr
        assert detach("--dyn-name", "a").returncode == 0
        assert run_dyn("stop", "--force", env=env).returncode == 0
