"""Mistakes that end a launch before it starts any process."""

import json
import socket

import pytest

from dyn_cli.core.errors import ConfigError
from dyn_cli.launcher.main import launch
from tests.support.server import environment


@pytest.fixture
def launch_sim(model):
    def run(*args, **options):
        words = [model, "--backend", "sim", "--port", 0, *args]
        return launch(list(map(str, words)), environment(), **options)

    return run


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--dyn-routre", "kv"], "Did you mean --dyn-router?"),
        (["--dyn-preprocessor", "a:b", "--dyn-backend-preprocessor"], "Remove one of them"),
        (["--config", "a", "--config", "b"], "given twice"),
        (["--uds", "/no/such/directory/s"], "No such file or directory"),
        (["--json"], "works only with --dry-run"),
        (["--ssl-certfile", "missing.pem"], "Cannot load the certificate"),
        (["--dyn-ready-file", "/proc/ready"], "cannot write /proc/ready"),
    ],
)
def test_a_bad_flag_is_rejected(launch_sim, args, message):
    with pytest.raises(ConfigError) as error:
        launch_sim(*args)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("args", "message"), [(["--uds", "s"], "cannot use --uds"), (["--dyn-detach"], "cannot detach")]
)
def test_dyn_run_rejects_options_that_its_command_could_not_work_with(launch_sim, args, message):
    with pytest.raises(ConfigError, match=message):
        launch_sim(*args, exec_command="true")


def test_a_taken_port_is_reported_with_a_fix(launch_sim):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(ConfigError, match=r"Address already in use.*--port 0"),
    ):
        launch_sim("--port", taken.getsockname()[1])


def test_the_ready_file_never_replaces_a_users_file(launch_sim, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("precious")
    with pytest.raises(ConfigError, match="not a ready file"):
        launch_sim("--dyn-ready-file", notes)
    assert notes.read_text() == "precious"


def test_a_json_log_ends_with_the_error_as_an_entry(launch_sim, capsys):
    assert launch_sim("--dyn-log-format", "json", "--dyn-ready-file", "/proc/ready") == 2
    entry = json.loads(capsys.readouterr().err)
    assert entry["level"] == "error"
    assert entry["message"].startswith("--dyn-ready-file: cannot write")
