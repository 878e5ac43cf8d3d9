"""--port and --url, for a server of the user's own and for one that only HTTP reaches."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli import invoke_dyn
from tests.support.server import free_port, run_dyn, wait_until

KEY = "a key of this test"


@pytest.fixture(scope="module")
def keyed(start_sim):
    with start_sim("--step-ms", 0, "--dyn-name", "keyed", env={"DYN_API_KEY": KEY}) as server:
        server.port = server.ready().url.rpartition(":")[2]
        yield server


@pytest.fixture
def as_stranger(tmp_path):
    """Run a command as a user who has no record of any server, as on another machine."""
    return lambda *args: invoke_dyn(*args, env={"DYN_STATE_DIR": tmp_path})


def test_the_port_finds_a_named_server_and_its_key(keyed):
    assert invoke_dyn("status", "--port", keyed.port).stdout.startswith("keyed: ready")
    assert "worker-0" in invoke_dyn("top", "--once", "--port", keyed.port).stdout
    scaled = invoke_dyn("scale", 1, "--json", "--url", f"localhost:{keyed.port}/v1")
    assert json.loads(scaled.stdout)["pid"] == keyed.process.pid


def test_status_and_wait_reach_another_users_server_over_http(keyed, as_stranger):
    assert as_stranger("wait", "--port", keyed.port).stdout == f"{keyed.url}\n"
    assert "Pass --api-key" in as_stranger("status", "--port", keyed.port).stderr
    shown = as_stranger("status", "--url", keyed.url, "--api-key", KEY)
    assert shown.returncode == 0
    assert f"ready at {keyed.url}\n  worker-0  ready" in shown.stdout

    own = json.loads(invoke_dyn("status", "--json", "--port", keyed.port).stdout)
    remote = as_stranger("status", "--json", "--port", keyed.port, "--api-key", KEY)
    assert json.loads(remote.stdout).keys() == own.keys()


def test_a_command_that_needs_the_launcher_says_so(keyed, as_stranger):
    stopped = as_stranger("stop", "--port", keyed.port)
    assert stopped.returncode == 1
    assert "only the servers that you started on this machine" in stopped.stderr
    assert invoke_dyn("stop", "--port", free_port()).returncode == 1
    assert keyed.health() == 200


def test_an_unused_port_is_an_error(as_stranger):
    for command in (["status"], ["wait", "--timeout", 0]):
        result = as_stranger(*command, "--port", free_port())
        assert result.returncode == 1
        assert "Cannot reach a server" in result.stderr
    assert "No server at etcd" in as_stranger("status", "--url", "etcd://127.0.0.1:1/a").stderr


def test_a_server_is_followed_by_port_from_its_start_to_its_last_log(model, tmp_path, as_stranger):
    port, env = free_port(), {"DYN_STATE_DIR": tmp_path / "own"}
    flags = ("--backend", "sim", "--port", port, "--dyn-detach")
    with ThreadPoolExecutor(1) as threads:
        launch = threads.submit(run_dyn, "serve", model, *flags, env=env)
        try:
            assert as_stranger("wait", "--port", port, "--timeout", 120).returncode == 0
            wait_until(launch.done)
        finally:
            stopped = run_dyn("stop", "--port", port, env=env)
    assert stopped.returncode == 0
    (tmp_path / "own/later.log").write_text("the log of another server")
    assert "Stopped." in run_dyn("logs", "--port", port, env=env).stdout
