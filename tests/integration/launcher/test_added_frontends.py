"""A server without --dyn-frontends, whose launcher finds demand whenever a file appears."""

import http.client
import os
import signal
import sys

import httpx
import pytest

from tests.support.server import wait_until

LAUNCHER = """\
#!{python}
import asyncio, pathlib
from dyn_cli.__main__ import main
from dyn_cli.launcher import frontend_group

async def wait_for_demand(*_):
    while not (demand := pathlib.Path({demand!r})).exists():
        await asyncio.sleep(0.02)
    demand.unlink()

frontend_group.wait_for_demand = wait_for_demand
main()
"""

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture
def dyn(tmp_path):
    script = tmp_path / "dyn"
    script.write_text(LAUNCHER.format(python=sys.executable, demand=str(tmp_path / "demand")))
    script.chmod(0o755)
    return script


def list_frontends(server):
    return {entry["pid"] for entry in server.http.get("/dyn/status").json()["frontends"]}


def is_closed_after_a_response(connection):
    connection.request("GET", "/live")
    with connection.getresponse() as response:
        response.read()
        return response.will_close


def test_an_added_frontend_gets_clients_knows_the_caches_and_is_supervised(start_sim, dyn):
    with start_sim("--dyn-workers", 2, "--step-ms", 0, dyn=dyn) as server:
        body = {"prompt": [5] * 100, "max_tokens": 1}
        server.ready().http.post("/v1/completions", json=body)
        (first,) = list_frontends(server)
        kept = [http.client.HTTPConnection(server.url.removeprefix("http://")) for _ in range(9)]
        assert not any(map(is_closed_after_a_response, kept))

        dyn.with_name("demand").touch()
        (added,) = wait_until(lambda: list_frontends(server) - {first})
        assert sum(map(is_closed_after_a_response, kept)) in (4, 5)  # of 10, with `server.http`
        for connection in kept:
            connection.close()

        os.kill(first, signal.SIGSTOP)
        with httpx.Client(base_url=server.url, trust_env=False) as client:
            response = client.post("/v1/completions", json=body)
        os.kill(first, signal.SIGCONT)
        assert response.headers["x-dyn-expected-cached-tokens"] == "96"
        assert server.total("requests") == 2

        os.kill(added, signal.SIGKILL)
        wait_until(lambda: "frontend-1 was killed" in server.log)
        assert "Adding frontend-1, because the frontends are busy" in server.log


def test_a_given_number_of_frontends_is_kept(start_sim, dyn):
    dyn.with_name("demand").touch()
    with start_sim("--dyn-frontends", 1, dyn=dyn) as server:
        server.ready().chat()
        assert dyn.with_name("demand").exists()


def test_a_reload_cannot_set_the_number_of_frontends(start_sim, tmp_path):
    config = tmp_path / "dyn.yaml"
    config.write_text("dyn-workers: 1")
    with start_sim("--config", config) as server:
        server.ready()
        config.write_text("dyn-frontends: 1")
        result = server.command("reload")
        assert result.returncode == 2
        assert "dyn-frontends cannot change while the server is running" in result.stderr
