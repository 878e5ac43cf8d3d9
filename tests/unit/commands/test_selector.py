"""How --dyn-name, --port, --url and the environment choose a server."""

import pytest
import typer.main

from dyn_cli.cli.main import app
from dyn_cli.commands.manage.selector import ServerSelector
from tests.support.cli import invoke_dyn


def test_every_command_that_takes_a_servers_name_takes_its_port_and_url():
    commands = typer.main.get_command(app).commands
    flags = {name: {f for p in c.params for f in p.opts} for name, c in commands.items()}
    addressing = {name for name in flags if "--dyn-name" in flags[name]}
    assert {"status", "stop", "load-lora", "bench"} <= addressing
    assert {name for name in addressing if not {"--port", "--url"} <= flags[name]} == set()


@pytest.mark.parametrize(
    ("choice", "server_url", "matches"),
    [
        ({"port": 8099}, "http://127.0.0.1:8099", True),
        ({"port": 8099}, "https://10.0.0.5:8099", True),
        ({"port": 8099}, "http://127.0.0.1:809", False),
        ({"port": 2379}, "etcd://127.0.0.1:2379/prod", False),
        ({"port": 80}, "unix:///run/dyn.sock", False),
        ({"url": "localhost:8099/v1/"}, "http://127.0.0.1:8099", True),
        ({"url": "http://localhost"}, "http://[::1]:80", True),
        ({"url": "unix:///run/dyn.sock"}, "unix:///run/dyn.sock", True),
        ({"url": "http://gpu-7:8099"}, "http://127.0.0.1:8099", False),
        ({"url": "http://127.0.0.2:8099"}, "http://127.0.0.1:8099", False),
        ({"url": "http://localhost:8099/team"}, "http://127.0.0.1:8099", False),
    ],
)
def test_a_port_or_a_url_selects_only_that_server(choice, server_url, matches):
    assert ServerSelector(**choice).matches_url(server_url) == matches


def test_a_flag_overrides_the_environment():
    environ = {"DYN_NAME": "usual", "DYN_URL": "http://127.0.0.1:1"}
    assert ServerSelector.resolve("usual", 8099, None, environ) == ServerSelector(port=8099)
    assert ServerSelector.resolve("usual", None, None, environ) == ServerSelector(name="usual")
    assert ServerSelector.resolve(None, None, None, environ).url == "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stop --port 1 --dyn-name a", "--port and --dyn-name both choose the server"),
        ("status --port 1 --url localhost:1", "A URL and --port both choose the server"),
        ("bench localhost:1 --url localhost:1", "both choose the server"),
        ("stop --port 0", "from 1 to 65535"),
        ("top --port 65536", "from 1 to 65535"),
        ("wait --url ftp://localhost", "not a valid server URL"),
        ("stop --url ftp://localhost", "not a valid server URL"),
        ("stop --url=", "not a valid server URL"),
    ],
)
def test_an_invalid_choice_is_rejected(command, message):
    result = invoke_dyn(*command.split())
    assert result.returncode == 2
    assert message in result.stderr
