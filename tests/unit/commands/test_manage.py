import pytest

from dyn_cli.commands.manage.address import ServerAddress, format_http_error
from dyn_cli.commands.manage.selector import ServerSelector
from dyn_cli.commands.manage.servers import find_address
from dyn_cli.commands.manage.status import print_status
from dyn_cli.core.errors import ConfigError
from dyn_cli.ipc.admin import ServerInfo
from dyn_cli.ipc.control import WorkerUpdate


def test_clients_accept_the_environment_of_dyn_serve(tmp_path):
    environ = {"DYN_API_KEY": "a,b", "DYN_NAME": "p", "DYN_STATE_DIR": str(tmp_path)}
    address = find_address(
        ServerSelector.resolve("p", None, "http://127.0.0.1:1", environ), None, environ
    )
    assert address == ServerAddress.parse("http://127.0.0.1:1", "a")


@pytest.mark.parametrize("url", ["ftp://a", "http://", "a:0", "a:99999", "me@a", "a/b?c", "é"])
def test_an_invalid_url_is_rejected(url):
    with pytest.raises(ConfigError, match="not a valid server URL"):
        ServerAddress.parse(url)


@pytest.mark.parametrize(
    "body",
    [b'{"error": {"message": "a\\n b"}}', b'{"error": "a b"}', b'{"message": "a b"}', b"a b"],
)
def test_any_error_body_becomes_one_line(body):
    assert format_http_error(500, body) == "HTTP 500: a b"


def test_an_error_body_cannot_send_escape_sequences():
    assert "\x1b" not in format_http_error(500, b"\x1b[2J")


def test_status_explains_a_parked_worker(capsys):
    worker = WorkerUpdate(
        id="worker-0", model="m", pool="p", address="", state="parked", restarts=5
    )
    info = ServerInfo(
        name="a",
        pid=1,
        url="u",
        state="ready",
        log=None,
        frontends=[],
        api_key=None,
        workers=[worker],
    )
    print_status(info, None, as_json=False)
    _, row, _, note = capsys.readouterr().out.splitlines()
    assert row.split() == ["worker-0", "parked", "-", "5", "restarts", "m"]
    assert "--dyn-parked-retry" in note
